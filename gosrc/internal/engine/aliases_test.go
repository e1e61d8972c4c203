package engine_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/cpu"
	"goptim/gosrc/internal/engine"
)

func TestAParameterListedTwiceTakesTwoSteps(t *testing.T) {
	for _, m := range everyPath {
		s := newSample(m, 1, wild, 1<<15+1)
		want, got, other := s.place(placement{}), s.place(placement{}), s.place(placement{})
		step(t, oneThread, want)
		once := want.read(t)
		step(t, oneThread, want)
		step(t, cpu.Threads{Count: 3}, got, other, got)
		requireSame(t, want.read(t), got.read(t), m)
		requireSame(t, once, other.read(t), m)
	}
}

// Each parameter takes its weight or its gradient from a window of one shared array.
func TestParametersThatShareMemoryUpdateInOrder(t *testing.T) {
	const arena = 40_000
	initial := newSample(plain, 2, tame, arena).contents[batch.Weight]
	lengths := thinned([]int64{100, 1, 1500, 33_000}, 2)
	rapid.Check(t, func(t *rapid.T) {
		want, got := slices.Clone(initial), slices.Clone(initial)
		var alone, together []*param
		for i := range rapid.IntRange(2, 5).Draw(t, "parameters") {
			length := rapid.SampledFrom(lengths).Draw(t, "length")
			offset, stride := rapid.Int64Range(0, 200).Draw(t, "offset"), int64(1)
			if rapid.Bool().Draw(t, "reversed") {
				offset, stride = offset+length-1, -1
			}
			role, s := batch.Role(rapid.IntRange(0, 1).Draw(t, "role")), newSample(plain, uint64(i), tame, length)
			over := func(shared []byte) *param {
				p, window := s.place(placement{}), batch.Slice(shared, f32)
				window.Shape, window.Strides, window.Offset = s.shape, []int64{stride}, offset
				p.Tensors[role] = window
				return p
			}
			alone, together = append(alone, over(want)), append(together, over(got))
		}
		for _, p := range alone {
			step(t, oneThread, p)
		}
		step(t, cpu.Threads{Count: 3}, together...)
		require.True(t, slices.Equal(want, got))
		for i, p := range together {
			require.True(t, slices.Equal(alone[i].storages[firstSlot], p.storages[firstSlot]))
		}
	})
}

func TestAWeightMayBeItsOwnGradient(t *testing.T) {
	for _, m := range everyPath {
		s := newSample(m, 3, wild, 45, 47)
		s.contents[batch.Grad] = s.contents[batch.Weight]
		want := s.stepped(t, placement{}, oneThread)
		want[batch.Grad] = nil
		for _, order := range [][]int{{1, 0}, {0, 1}} {
			p := s.place(placement{layout: func(_ batch.Role, shape []int64) layout { return nested(shape, order, dense) }})
			p.Tensors[batch.Grad] = new(*p.Tensors[batch.Weight])
			step(t, oneThread, p)
			p.Tensors[batch.Grad] = nil
			requireSame(t, want, p.read(t), m)
		}
	}
}

func TestTheTensorsOfAParameterMayInterleaveOrAdjoin(t *testing.T) {
	const length = 1<<15 + 1
	s := newSample(plain, 4, wild, length)
	want := s.stepped(t, placement{}, oneThread)
	for _, spacing := range []struct{ roles, elements int64 }{{1, 4}, {length, 1}} {
		p, shared := s.place(placement{}), bytesOf(make([]float32, 4*length))
		for role := range thirdSlot {
			view := batch.Slice(shared, f32)
			view.Shape, view.Strides, view.Offset = s.shape, []int64{spacing.elements}, int64(role)*spacing.roles
			eachRun(view, func(at, index, n int) { copy(shared[at:at+n], s.contents[role][index:]) })
			p.Tensors[role] = view
		}
		step(t, cpu.Threads{Count: 3}, p)
		got := contents{batch.Counter: p.storages[batch.Counter][:8]}
		for role, view := range p.Tensors[:thirdSlot] {
			eachRun(view, func(at, _, n int) { got[role] = append(got[role], shared[at:at+n]...) })
		}
		requireSame(t, want, got, spacing)
	}
}

// Sliding windows have no one right result, but threads must not race over them.
func TestAWeightThatOverlapsItselfStaysOnOneThread(t *testing.T) {
	s := newSample(plain, 5, tame, 200, 200)
	p := s.place(placement{})
	p.Tensors[batch.Weight].Strides = []int64{100, 1}
	teams := 0
	threads := cpu.Threads{Count: 3, Team: func(_ int, work func(int)) { teams++; work(0) }}
	step(t, threads, p)
	assert.Zero(t, teams)
	step(t, threads, s.place(placement{}))
	assert.Equal(t, 1, teams, "a plain weight of that size is shared out")
}

func TestParametersThatShareOnlyAGradientRunTogether(t *testing.T) {
	s := newSample(plain, 6, tame, 1<<15)
	a, b := s.place(placement{}), s.place(placement{})
	b.Tensors[batch.Grad] = a.Tensors[batch.Grad]
	teams := 0
	step(t, cpu.Threads{Count: 2, Team: func(_ int, work func(int)) { teams++; work(0) }}, a, b)
	assert.Equal(t, 1, teams)
	requireSame(t, a.read(t), b.read(t))
}

func TestAnOverlapIsFoundWhateverEarlierCallsHeld(t *testing.T) {
	p := newSample(plain, 7, tame, 100).place(placement{})
	step(t, oneThread, p)
	step(t, oneThread, p)
	p.Tensors[secondSlot].Base = p.Tensors[firstSlot].Base
	for range 2 {
		assert.ErrorContains(t, engine.Engine{}.Step(batchOf(p)), "share memory")
	}
}
