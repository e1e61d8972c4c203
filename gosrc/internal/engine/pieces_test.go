package engine_test

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/engine"
	"goptim/gosrc/internal/format"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

// piece views elements [from, to) of a contiguous parameter.
func (p *param) piece(from, to int64) *param {
	part := *p
	part.First += from
	for role, whole := range p.Tensors[:batch.Counter] {
		if whole == nil {
			continue
		}
		t := *whole
		t.Offset, t.Shape = whole.Offset+from, []int64{to - from}
		if batch.Role(role) >= batch.Scale0 {
			t.Offset, t.Shape = whole.Offset+from/128, []int64{int64(blocksOf(int(to - from)))}
		} else if t.Type == i8 {
			t.Shape = append(t.Shape, 1)
		}
		part.Tensors[role] = &t
	}
	return &part
}

// inPieces cuts a parameter at some elements. Only the last piece advances the counter and the scalars.
func (p *param) inPieces(length int64, cuts ...int64) (pieces []*param) {
	from := int64(0)
	for _, to := range append(slices.Sorted(slices.Values(cuts)), length) {
		pieces = append(pieces, p.piece(from, to))
		pieces[len(pieces)-1].Hold, from = true, to
	}
	pieces[len(pieces)-1].Hold = false
	return pieces
}

// unit is what the cuts of a mix must be multiples of.
func (m mix) unit() int64 {
	if slices.Contains(m.types[:], i8) {
		return 128
	}
	return 1
}

func TestPiecesGiveTheBitsOfTheWholeInEveryMode(t *testing.T) {
	const length = 700
	for i, m := range thinned(declaredMixes(), 7) {
		s := newSample(m, uint64(i), wild, length)
		whole, cut := s.place(placement{}), s.place(placement{})
		// Every other tensor lies across 2^32, where the noise takes new keys.
		whole.First = int64(i%2) * (1<<32 - 300/m.unit()*m.unit())
		cut.First = whole.First
		step(t, oneThread, whole)
		for _, piece := range cut.inPieces(length, 133/m.unit()*m.unit(), 517/m.unit()*m.unit()) {
			step(t, oneThread, piece)
		}
		requireSame(t, whole.read(t), cut.read(t), m)
	}
}

func TestAnyPiecesInOneCallGiveTheBitsOfTheWhole(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := drawMix(t, rules.All())
		length := rapid.Int64Range(0, 5000).Draw(t, "length")
		s := newSample(m, 1, wild, length)
		whole, cut := s.place(placement{}), s.place(placement{})
		whole.First = rapid.Int64Range(0, 3).Draw(t, "wraps")<<32 + rapid.Int64Range(0, 40).Draw(t, "first")*m.unit()
		cut.First, whole.Fresh = whole.First, rapid.Bool().Draw(t, "fresh")
		cut.Fresh = whole.Fresh
		cuts := rapid.SliceOfN(rapid.Int64Range(0, length/m.unit()), 0, 4).Draw(t, "cuts")
		for i := range cuts {
			cuts[i] *= m.unit()
		}
		step(t, oneThread, whole)
		step(t, drawThreads(t), cut.inPieces(length, cuts...)...)
		requireSame(t, whole.read(t), cut.read(t), m)
	})
}

func TestAPieceHasTheSameNoiseInAnyLayoutAndOtherNoiseElsewhere(t *testing.T) {
	transposed := placement{layout: func(_ batch.Role, shape []int64) layout { return nested(shape, []int{0, 1}, dense) }}
	for _, m := range []mix{mixOf(rules.Adam, bf16, bf16, rule.Stochastic), everyRole} {
		s, seen := newSample(m, 2, wild, 64, 40), map[string]bool{}
		firsts := []int64{0, 128, 1<<32 - 2560, 1<<32 - 1280, 1 << 32}
		for _, first := range firsts {
			want, got := s.place(placement{}), s.place(transposed)
			want.First, got.First = first, first
			step(t, oneThread, want, got)
			requireSame(t, want.read(t), got.read(t), m, first)
			seen[string(got.read(t)[firstSlot])] = true
		}
		assert.Equal(t, len(firsts), len(seen), "%v", m) //nolint:testifylint // Len prints the map
	}
}

func TestAStepNumberTakesTheCountersPlace(t *testing.T) {
	for i, m := range thinned(declaredMixes(), 7) {
		s := newSample(m, uint64(i), wild, 40)
		want, p := s.stepped(t, placement{}, oneThread), s.place(placement{})
		want[batch.Counter], p.Tensors[batch.Counter] = nil, nil

		needed := m.hyper.Rule.Counter || format.NeedsNoise(&p.Param)
		if needed {
			require.ErrorContains(t, engine.Engine{}.Step(batchOf(p)), "step is missing", "%v", m)
			p.Step = stepsBefore + 1
		}
		step(t, oneThread, p)
		requireSame(t, want, p.read(t), m)
	}
}

func TestOnlyStochasticRoundingNeedsNoise(t *testing.T) {
	for m, want := range map[rule.Mix]bool{
		{Weights: f32, State: f64, Rounding: rule.Stochastic}:   false,
		{Weights: bf16, State: f16, Rounding: rule.Nearest}:     false,
		{Weights: bf16, State: f32, Rounding: rule.Compensated}: false,
		{Weights: bf16, State: f32, Rounding: rule.Stochastic}:  true,
		{Weights: f32, State: f16, Rounding: rule.Compensated}:  true,
		{Weights: f32, State: i8, Rounding: rule.Nearest}:       true,
	} {
		p := newSample(mixOf(rules.Adam, m.Weights, m.State, m.Rounding), 1, tame, 1).place(placement{})
		assert.Equal(t, want, format.NeedsNoise(&p.Param), "%v", m)
	}
}

func TestABadPieceIsRefused(t *testing.T) {
	assertBadTensor(t, refusal(t, everyRole, func(_ *batch.Batch, p *batch.Param) { p.First = 64 }),
		"exp_avg is 8-bit, so a piece must start at a multiple of 128, not at 64")
	assert.ErrorContains(t, refusal(t, plain, func(_ *batch.Batch, p *batch.Param) { p.First = -1 }), "first is -1")
	assert.ErrorContains(t, refusal(t, plain, func(_ *batch.Batch, p *batch.Param) { p.Step = -1 }), "step is -1")
}

func TestAFloat32CounterThatCannotAdvanceIsRefused(t *testing.T) {
	counter := []float32{1<<24 - 1}
	p := newSample(plain, 1, tame, 10).place(placement{})
	p.Tensors[batch.Counter] = batch.Slice(counter, f32)
	step(t, oneThread, p)
	assert.EqualValues(t, 1<<24, counter[0])
	assertBadTensor(t, refusal(t, plain, func(_ *batch.Batch, q *batch.Param) { q.Tensors[batch.Counter] = p.Tensors[batch.Counter] }),
		"step is 16777216, which float32 cannot advance")
}

// counting has the kernels of the bytes-only loop, and a scalar that each step adds its number to.
func counting() mix {
	r := *rules.Touch
	r.Counter, r.Scalars = true, []rule.Scalar{{Name: "total"}}
	r.Slots = []rule.Slot{r.Slots[0], {Name: "wide", Wide: true}}
	type none struct{}
	r.Formula = rule.NewFormula(
		func(s *rule.Step) none { s.Scalars[0] += s.Number; return none{} },
		func(*none) bool { return false },
		func(e rule.Element, _ *none) rule.Element { return e },
	)
	return mixOf(&r, f32, f32, rule.Nearest)
}

func TestScalarsAdvanceOnceWithTheirTensor(t *testing.T) {
	s := newSample(counting(), 1, tame, 100)
	copy(s.contents[batch.Scalar0], bytesOf([]float32{10}))
	a, b := s.place(placement{}), s.place(placement{})
	b.Hyper = a.Hyper
	step(t, oneThread, slices.Concat(a.inPieces(100, 50), []*param{b, b})...)
	assert.Equal(t, []float32{13}, elementsOf[float32](a.read(t)[batch.Scalar0]))
	assert.Equal(t, []float32{17}, elementsOf[float32](b.read(t)[batch.Scalar0]))

	a.Tensors[batch.Grad].Base = batch.Slice(pages(t, 4096, noAccess), f32).Base
	requireFault(t, engine.Engine{}.Step(batchOf(a)))
	assert.Equal(t, []float32{13}, elementsOf[float32](a.read(t)[batch.Scalar0]))
}

func TestStateThatTheDeclarationRulesOutIsRefused(t *testing.T) {
	for words, spoil := range map[string]func(t *tensors){
		"total is missing":                                 func(t *tensors) { t[batch.Scalar0] = nil },
		"scalars[1] was given":                             func(t *tensors) { t[batch.Scalar0+1] = t[batch.Scalar0] },
		"total has shape [2], but must hold one":           func(t *tensors) { t[batch.Scalar0].Shape = []int64{2} },
		"total is float16, but must be float32 or float64": func(t *tensors) { t[batch.Scalar0].Type = f16 },
		"total is NaN, but must be finite":                 func(t *tensors) { t[batch.Scalar0] = batch.Slice([]float64{math.NaN()}, f64) },
		"wide is bfloat16, but must be float32 or float64": func(t *tensors) { t[secondSlot].Type = bf16 },
		"exp_avg is int8, which this rule does not offer":  func(t *tensors) { t[firstSlot].Type = i8 },
	} {
		assertBadTensor(t, refusal(t, counting(), func(_ *batch.Batch, p *batch.Param) { spoil(&p.Tensors) }), words)
	}
}
