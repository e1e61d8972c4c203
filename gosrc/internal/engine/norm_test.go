package engine_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/cpu"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/engine"
	"goptim/gosrc/internal/kernel"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

func sumSquares(t require.TestingT, threads cpu.Threads, tensors ...*batch.Tensor) float64 {
	sum, err := engine.Engine{Threads: threads}.SumSquares(tensors)
	require.NoError(t, err)
	return sum
}

// gradient places only a sample's gradient, and adds up its squares one by one.
func gradient(t require.TestingT, of dtype.Type, where placement, shape ...int64) (tensor *batch.Tensor, sum float64) {
	s := newSample(mixOf(rules.Adam, of, f32, rule.Nearest), 1, wild, shape...)
	s.contents = contents{batch.Grad: s.contents[batch.Grad]}
	p := s.place(where)
	placed := p.read(t)
	for i := range int(product(shape)) {
		x := s.value(&placed, batch.Grad, i)
		sum += x * x
	}
	return p.Tensors[batch.Grad], sum
}

func TestSumSquaresTakesAnyTypesAndStrides(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		where := placement{layout: func(_ batch.Role, shape []int64) layout {
			l := drawLayout(t, shape)
			if len(shape) > 0 && rapid.Bool().Draw(t, "expanded") {
				l.strides[0] = 0
			}
			return l
		}}
		var list []*batch.Tensor
		var want float64
		for range rapid.IntRange(0, 3).Draw(t, "tensors") {
			tensor, sum := gradient(t, rapid.SampledFrom(floatTypes).Draw(t, "type"), where, drawShape(t, 2500)...)
			list, want = append(list, tensor), want+sum
		}
		got := sumSquares(t, oneThread, list...)
		require.InDelta(t, want, got, want*1e-12)
		require.Equal(t, got, sumSquares(t, drawThreads(t), list...))
	})
}

func TestSumSquaresHasTheSameBitsOnEveryThreadCountAndInstructionSet(t *testing.T) {
	var list []*batch.Tensor
	var want float64
	for i, of := range floatTypes {
		for _, length := range []int64{manyElements + int64(i), 0, 33} {
			tensor, sum := gradient(t, of, placement{before: 1}, length)
			list, want = append(list, tensor), want+sum
		}
	}
	got := sumSquares(t, oneThread, list...)
	require.InEpsilon(t, want, got, 1e-11)
	for i, isa := range kernel.Supported() {
		assert.Equal(t, got, sumSquares(t, cpu.Threads{Count: 2 + i, Kernels: isa.Set}, list...), isa.Name)
	}
}

func TestSumSquaresHasTheSameBitsInAnyLayoutIfATensorIsFloat64(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		strided := placement{layout: func(_ batch.Role, shape []int64) layout { return drawLayout(t, shape) }}
		var want, got []*batch.Tensor
		for _, of := range []dtype.Type{f64, rapid.SampledFrom(floatTypes).Draw(t, "other type")} {
			shape := drawShape(t, 2500)
			contiguous, _ := gradient(t, of, placement{}, shape...)
			other, _ := gradient(t, of, strided, shape...)
			want, got = append(want, contiguous), append(got, other)
		}
		require.Equal(t, sumSquares(t, oneThread, want...), sumSquares(t, drawThreads(t), got...))
	})
}

func TestALongTensorsSumOfSquaresHasTheBitsOfAStridedOnes(t *testing.T) {
	const length = 1<<19 + 45 // long enough, in every type, to have its pages opened
	spaced := placement{layout: func(batch.Role, []int64) layout { return layout{strides: []int64{2}, length: 2 * length} }}
	for _, of := range floatTypes {
		contiguous, _ := gradient(t, of, placement{tight: true}, length)
		strided, _ := gradient(t, of, spaced, length)
		assert.Equal(t, sumSquares(t, oneThread, strided), sumSquares(t, cpu.Threads{Count: 2}, contiguous), of)
	}
}

func TestSumSquaresNeitherOverflowsNorUnderflowsAndKeepsNonFiniteValues(t *testing.T) {
	sumOf := func(x float64) float64 {
		elements := make([]float32, 100)
		elements[99] = float32(x)
		return sumSquares(t, oneThread, batch.Slice(elements, f32))
	}
	assert.Equal(t, 0x1p254, sumOf(0x1p127))
	inFloatMode(t, true, func() {
		assert.Equal(t, 0x1p-298, sumSquares(t, oneThread, batch.Slice([]uint32{1}, f32)))
	})
	assert.Equal(t, math.Inf(1), sumOf(math.Inf(-1)))
	assert.True(t, math.IsNaN(sumOf(math.NaN())))
}

func TestSumSquaresRefusesABadTensor(t *testing.T) {
	good, short := batch.Slice([]float32{1}, f32), batch.Slice([]float32{1}, f32)
	short.Bytes--
	for words, bad := range map[string]*batch.Tensor{
		"the gradient is int32": batch.Slice([]int32{1}, dtype.Int32), "the gradient spans bytes": short,
	} {
		_, err := engine.Engine{}.SumSquares([]*batch.Tensor{good, bad})
		assertBadTensor(t, err, words)
	}
}
