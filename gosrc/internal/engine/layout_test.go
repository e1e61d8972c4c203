package engine_test

import (
	"bytes"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/cpu"
	"goptim/gosrc/internal/kernel"
	"goptim/gosrc/internal/rules"
)

// nested lays dimensions out from the first of order outwards. Each steps over the ones inside it
// skip times, plus gap elements, and runs backwards if skip is negative.
func nested(shape []int64, order []int, spacing func(d int) (skip, gap int64)) layout {
	l := layout{strides: make([]int64, len(shape)), length: 1}
	for _, d := range order {
		skip, gap := spacing(d)
		stride, last := l.length*max(skip, -skip)+gap, max(shape[d]-1, 0)
		l.strides[d], l.length = stride, l.length+stride*last
		if skip < 0 {
			l.strides[d], l.offset = -stride, l.offset+stride*last
		}
	}
	return l
}

func dense(int) (skip, gap int64) { return 1, 0 }

func lastFirst(rank int) (order []int) {
	for d := range rank {
		order = append(order, rank-1-d)
	}
	return order
}

func drawLayout(t *rapid.T, shape []int64) layout {
	order, spacing := lastFirst(len(shape)), dense
	if rapid.Bool().Draw(t, "permuted") {
		order = rapid.Permutation(order).Draw(t, "order")
	}
	if rapid.Bool().Draw(t, "sliced") {
		wide := rapid.IntRange(0, len(shape)).Draw(t, "the dimension with gaps")
		spacing = func(d int) (skip, gap int64) {
			if skip = rapid.SampledFrom([]int64{1, 1, -1}).Draw(t, "direction"); d != wide {
				return skip, 0
			}
			return skip * rapid.Int64Range(1, 3).Draw(t, "skip"), rapid.Int64Range(0, 1).Draw(t, "gap")
		}
	}
	l := nested(shape, order, spacing)
	for d, size := range shape {
		if size == 1 { // any stride is as good
			l.strides[d] = rapid.Int64().Draw(t, "idle stride")
		}
	}
	margin := rapid.Int64Range(0, 3).Draw(t, "margin")
	l.offset, l.length = l.offset+margin, l.length+2*margin
	return l
}

// drawShape has at most limit elements. Its sizes fall around those of vectors, blocks and tiles.
func drawShape(t *rapid.T, limit int64) (shape []int64) {
	sizes := []int64{2, 3, 1, 5, 32, 7, 33, 64, 128, 130, 1024, 1100, 2048}
	for range rapid.IntRange(0, 7).Draw(t, "rank") {
		size := min(rapid.SampledFrom(sizes).Draw(t, "size"), limit)
		shape, limit = append(shape, size), limit/size
	}
	if len(shape) > 0 && rapid.IntRange(0, 30).Draw(t, "emptiness") == 17 {
		shape[0] = 0
	}
	return rapid.Permutation(shape).Draw(t, "shape")
}

func drawThreads(t *rapid.T) cpu.Threads {
	isa := kernel.Supported()[rapid.IntRange(0, len(kernel.Supported())-1).Draw(t, "instruction set")]
	return cpu.Threads{Count: rapid.IntRange(1, 4).Draw(t, "threads"), Kernels: isa.Set}
}

func TestAnyStridesGiveTheContiguousResult(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := newSample(drawMix(t, rules.All()), 1, wild, drawShape(t, 4500)...)
		want := s.stepped(t, placement{}, oneThread)

		own := placement{layout: func(_ batch.Role, shape []int64) layout { return drawLayout(t, shape) }}
		requireSame(t, want, s.stepped(t, own, drawThreads(t)), "a layout each")

		l := drawLayout(t, s.shape)
		shared := placement{layout: func(batch.Role, []int64) layout { return l }}
		requireSame(t, want, s.stepped(t, shared, drawThreads(t)), "one layout")
	})
}

func TestCommonLayoutsGiveTheContiguousResultOnManyThreads(t *testing.T) {
	shape := []int64{37, 9, 3, 35}
	layouts := []layout{
		nested(shape, []int{1, 3, 2, 0}, dense),                                              // channels last
		nested(shape, []int{0, 1, 2, 3}, dense),                                              // transposed
		nested(shape, lastFirst(4), func(d int) (int64, int64) { return 1, int64(3-d) / 3 }), // a slice of each row
		nested(shape, lastFirst(4), func(int) (int64, int64) { return -1, 0 }),               // reversed
		nested(shape, lastFirst(4), dense),
	}
	for _, m := range everyPath {
		s := newSample(m, 2, wild, shape...)
		want := s.stepped(t, placement{}, oneThread)
		// The first choices share a layout, and the rest give each role the next one.
		for _, choice := range thinned(rotation(2*int64(len(layouts)), 0), 8) {
			where := placement{layout: func(role batch.Role, _ []int64) layout {
				return layouts[(int(choice)+int(role)*(int(choice)/len(layouts)%2))%len(layouts)]
			}}
			requireSame(t, want, s.stepped(t, where, cpu.Threads{Count: 3}), m, choice)
		}
	}
}

func TestAGradientMayBeExpanded(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := newSample(drawMix(t, rules.All()), 3, wild, drawShape(t, 3000)...)
		expanded := s.place(placement{layout: func(role batch.Role, shape []int64) layout {
			l := drawLayout(t, shape)
			for d := range shape {
				if role == batch.Grad && rapid.Bool().Draw(t, "expanded") {
					l.strides[d] = 0
				}
			}
			return l
		}})
		s.contents = expanded.read(t)
		step(t, drawThreads(t), expanded)
		requireSame(t, s.stepped(t, placement{}, oneThread), expanded.read(t))
	})
}

func TestUnalignedStoragesGiveTheAlignedResult(t *testing.T) {
	unaligned := func(size int) []byte { return make([]byte, size+16)[size%8|1:][:size] }
	transposed := func(_ batch.Role, shape []int64) layout { return nested(shape, []int{0, 1}, dense) }
	for _, m := range everyPath {
		s := newSample(m, 5, wild, 33, 35)
		aligned := s.place(placement{})
		sum := sumSquares(t, oneThread, aligned.Tensors[batch.Grad])
		step(t, oneThread, aligned)
		for _, isa := range kernel.Supported() {
			threads := cpu.Threads{Kernels: isa.Set}
			p := s.place(placement{allocate: unaligned})
			require.Equal(t, sum, sumSquares(t, threads, p.Tensors[batch.Grad]), "%v %s", m, isa.Name)
			step(t, threads, p)
			requireSame(t, aligned.read(t), p.read(t), m, isa.Name)
			requireSame(t, aligned.read(t), s.stepped(t, placement{allocate: unaligned, layout: transposed}, threads), m, isa.Name)
		}
	}
}

func TestRank64GivesTheContiguousResult(t *testing.T) {
	shape := slices.Repeat([]int64{1, 1, 1, 2, 1, 1, 1, 1}, 8)
	firstFirst := lastFirst(64)
	slices.Reverse(firstFirst)
	for _, m := range everyPath {
		s := newSample(m, 4, wild, shape...)
		got := s.stepped(t, placement{layout: func(role batch.Role, shape []int64) layout {
			return nested(shape, [][]int{firstFirst, lastFirst(64)}[role%2], dense)
		}}, oneThread)
		requireSame(t, s.stepped(t, placement{}, oneThread), got, m)
		if bytes.Equal(got[batch.Weight], s.contents[batch.Weight]) {
			t.Errorf("%v took no step", m)
		}
	}
}
