package cpu

import (
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/rng"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

const row = 4 * tileLength

// firstAdamStep is an update that still lacks its tensors.
func firstAdamStep(rounding rule.Rounding, values map[string]float64) batch.Update {
	hyper := rules.Adam.Defaults()
	hyper.Rounding = rounding
	hyper.Set("bias_correction", 0)
	for name, value := range values {
		hyper.Set(name, value)
	}
	u := batch.Update{Param: &batch.Param{Hyper: &hyper}, Coefficients: new(rule.Coefficients), Noise: rng.Stream{Step: 1}}
	rules.Adam.Formula.Prepare(&rule.Step{Hyper: &hyper, Number: 1, GradScale: 1}, u.Coefficients)
	return u
}

// roundedRow steps the given runs of a tensor with over 2^32 elements, and returns its weights. All of its
// rows are the same memory, so that a run far into the tensor needs none of its own.
func roundedRow(t *testing.T, of dtype.Type, runs ...[2]int64) []uint16 {
	halfSpacing := map[dtype.Type]float64{dtype.Float16: 0x1p-11, dtype.BFloat16: 0x1p-15}
	u := firstAdamStep(rule.Stochastic, map[string]float64{"lr": halfSpacing[of], "beta1": 0, "beta2": 0})
	for role := range batch.Slot(2) {
		tensor := batch.Slice(slices.Repeat([]uint16{0x3c01}, row), of)
		tensor.Shape, tensor.Strides = []int64{1<<32/row + 1, row}, []int64{0, 1}
		require.NoError(t, tensor.Measure())
		u.Tensors[role] = tensor
	}

	threads, err := Threads{}.resolve()
	require.NoError(t, err)
	var j job
	j.prepare(&u, threads.Kernels)
	for _, run := range runs {
		require.NoError(t, guard(threads.Kernels, func(w *worker) { w.update(&j, run[0], run[1]) }))
	}
	return unsafe.Slice((*uint16)(u.Tensors[batch.Weight].Base), row)
}

func TestRoundingNoiseDoesNotRepeatPast2To32Elements(t *testing.T) {
	const wrap, half = 1 << 32, row / 2
	for _, of := range []dtype.Type{dtype.Float16, dtype.BFloat16} {
		first, agreeing := roundedRow(t, of, [2]int64{0, row}), 0
		for i, weight := range roundedRow(t, of, [2]int64{wrap, wrap + row}) {
			if weight == first[i] {
				agreeing++
			}
		}
		assert.InDelta(t, 0.5, float64(agreeing)/row, 0.04, "%v: independent coins agree half the time", of)

		across := roundedRow(t, of, [2]int64{wrap - half, wrap + half})
		apart := roundedRow(t, of, [2]int64{wrap - half, wrap}, [2]int64{wrap, wrap + half})
		assert.True(t, slices.Equal(across, apart), "%v: a run that crosses 2^32 must take fresh keys there", of)
	}
}
