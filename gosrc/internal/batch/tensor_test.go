package batch

import (
	"errors"
	"math"
	"math/big"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

var storage = make([]float32, 120)

func view(offset int64, shape, strides []int64) *Tensor {
	t := Slice(storage, dtype.Float32)
	t.Offset, t.Shape, t.Strides = offset, shape, strides
	return t
}

// places lists where each element is, in row-major order.
func places(t *Tensor) []int64 {
	all := []int64{t.Offset}
	for d, size := range t.Shape {
		var next []int64
		for _, place := range all {
			for i := range size {
				next = append(next, place+i*t.Stride(d))
			}
		}
		all = next
	}
	return all
}

func consecutive(places []int64) bool {
	for i, place := range places {
		if place != places[0]+int64(i) {
			return false
		}
	}
	return true
}

func drawView(t *rapid.T, offset int64, shape []int64) *Tensor {
	if rapid.IntRange(0, 4).Draw(t, "kind") == 2 {
		return view(offset, shape, nil)
	}
	return view(offset, shape, rapid.SliceOfN(rapid.Int64Range(-6, 12), len(shape), len(shape)).Draw(t, "strides"))
}

func TestMeasureAgreesWithListingEveryElement(t *testing.T) {
	for range 20 {
		rapid.Check(t, func(t *rapid.T) {
			shape := rapid.SliceOfN(rapid.SampledFrom([]int64{2, 3, 1, 4, 0}), 0, 4).Draw(t, "shape")
			tensor := drawView(t, 30+rapid.Int64Range(-32, 92).Draw(t, "offset"), shape)
			err, all := tensor.Measure(), places(tensor)
			sorted := slices.Compact(slices.Sorted(slices.Values(all)))
			if len(all) > 0 && (sorted[0] < 0 || slices.Max(all) >= int64(len(storage))) {
				require.ErrorContains(t, err, "of a storage that holds 480")
				return
			}
			require.NoError(t, err)
			require.EqualValues(t, len(all), tensor.Len)
			if len(all) == 0 {
				return
			}
			require.Equal(t, []int64{sorted[0], slices.Max(all) + 1}, []int64{tensor.Low, tensor.High})
			require.Equal(t, unsafe.Pointer(&storage[all[0]]), tensor.Data())
			require.Equal(t, consecutive(all), tensor.RowMajor)
			require.Equal(t, len(sorted) == len(all) && consecutive(sorted) && sorted[0] == all[0], tensor.Dense())
			if tensor.Distinct() {
				require.Len(t, sorted, len(all))
			}
			if other := drawView(t, tensor.Offset, shape); other.Measure() == nil {
				require.Equal(t, slices.Equal(all, places(other)), tensor.SameLayout(other))
			}
		})
	}
}

func TestSlicesAndPermutationsAreDistinct(t *testing.T) {
	for _, strides := range [][]int64{{12, 4, 1}, {1, 2, 6}, {-30, 9, 2}, {1, -16, 4}} {
		tensor := view(50, []int64{2, 3, 4}, strides)
		require.NoError(t, tensor.Measure())
		assert.True(t, tensor.Distinct(), strides)
	}
}

func TestNoOverflowSlipsPastMeasure(t *testing.T) {
	nearPowerOfTwo := rapid.Custom(func(t *rapid.T) int64 {
		sign := rapid.SampledFrom([]int64{1, 1, -1}).Draw(t, "sign")
		return sign<<rapid.IntRange(0, 63).Draw(t, "power") + rapid.Int64Range(-1, 1).Draw(t, "nudge")
	})
	for range 20 {
		rapid.Check(t, func(t *rapid.T) {
			shape := rapid.SliceOfN(nearPowerOfTwo, 1, 4).Draw(t, "shape")
			strides := rapid.SliceOfN(nearPowerOfTwo, len(shape), len(shape)).Draw(t, "strides")
			tensor := view(nearPowerOfTwo.Draw(t, "offset"), shape, strides)
			tensor.Bytes = math.MaxInt64
			if tensor.Measure() != nil || slices.Contains(shape, 0) {
				return
			}
			length, low, last := big.NewInt(1), big.NewInt(tensor.Offset), big.NewInt(tensor.Offset)
			for d, size := range shape {
				length.Mul(length, big.NewInt(size))
				if reach := new(big.Int).Mul(big.NewInt(size-1), big.NewInt(strides[d])); reach.Sign() < 0 {
					low.Add(low, reach)
				} else {
					last.Add(last, reach)
				}
			}
			require.Zero(t, length.Cmp(big.NewInt(tensor.Len)))
			require.Zero(t, low.Cmp(big.NewInt(tensor.Low)))
			require.Zero(t, last.Cmp(big.NewInt(tensor.High-1)))
		})
	}
}

func TestSizesThatWrapToSomethingSmallAreRefused(t *testing.T) {
	for _, tensor := range []*Tensor{
		view(0, []int64{1 << 32, 1 << 32}, nil),
		view(0, []int64{1 << 32, 1 << 32}, []int64{0, 0}),
		view(0, []int64{5}, []int64{1 << 62}),
		view(0, []int64{3}, []int64{math.MinInt64}),
		view(1<<62, []int64{1}, nil),
		view(math.MinInt64, []int64{1}, nil),
	} {
		assert.ErrorIs(t, tensor.Measure(), errTooLarge, "%+v", tensor)
	}
}

func TestAnErrorNamesItsParameterAndKeepsItsCause(t *testing.T) {
	cause := errors.New("cause")
	assert.EqualError(t, &Error{Index: 3, Cause: cause}, "parameter 3: cause")
	assert.ErrorIs(t, &Error{Cause: cause}, cause)
}

func TestTensorsHaveTorchsNames(t *testing.T) {
	names := func(of *rule.Rule) []string {
		p := Param{Hyper: &rule.Hyper{Rule: of}}
		return []string{p.Name(Weight), p.Name(Slot(1)), p.Name(Slot(1).Scale())}
	}
	assert.Equal(t, []string{"the weight", "exp_avg_sq", "exp_avg_sq_scale"}, names(rules.Adam))
	assert.Equal(t, []string{"the weight", "exp_inf", "exp_inf_scale"}, names(rules.Adamax))
	assert.Equal(t, []string{"out", "exp_inf", "exp_inf_scale"}, names(rules.AdamaxUpdate))
}
