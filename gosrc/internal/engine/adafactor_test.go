package engine_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/cpu"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/engine"
	"goptim/gosrc/internal/kernel"
	"goptim/gosrc/internal/rules"
)

// matrices is a stack of matrices with Adafactor's state, before its first step.
type matrices struct {
	height, width                 int
	weights, grads, rows, columns []float32
	batch                         *batch.Batch
}

func newMatrices(count, height, width int) *matrices {
	m := &matrices{height: height, width: width}
	random := rand.New(rand.NewPCG(uint64(height), uint64(width)))
	for range count * height * width {
		m.weights = append(m.weights, float32(random.NormFloat64()))
		m.grads = append(m.grads, float32(random.NormFloat64()))
	}
	m.rows, m.columns = make([]float32, count*height), make([]float32, count*width)
	shaped := func(values []float32, height, width int) *batch.Tensor {
		t := batch.Slice(values, dtype.Float32)
		t.Shape = []int64{int64(count), int64(height), int64(width)}
		return t
	}
	hyper := rules.Adafactor.Defaults()
	p := batch.Param{Hyper: &hyper, Step: 1}
	p.Tensors[batch.Weight], p.Tensors[batch.Grad] = shaped(m.weights, height, width), shaped(m.grads, height, width)
	p.Tensors[batch.Slot(0)], p.Tensors[batch.Slot(1)] = shaped(m.rows, height, 1), shaped(m.columns, 1, width)
	m.batch = &batch.Batch{Params: []batch.Param{p}, GradScale: 1}
	return m
}

func TestAdafactorGivesTheSameBitsOnEveryInstructionSetAndThreadCount(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		count := rapid.IntRange(1, 3).Draw(t, "count")
		height, width := rapid.IntRange(1, 200).Draw(t, "height"), rapid.IntRange(1, 200).Draw(t, "width")
		want := newMatrices(count, height, width)
		require.NoError(t, engine.Engine{Threads: cpu.Threads{Count: 1}}.Step(want.batch))
		for _, isa := range kernel.Supported() {
			got := newMatrices(count, height, width)
			require.NoError(t, engine.Engine{Threads: cpu.Threads{Count: 3, Kernels: isa.Set}}.Step(got.batch))
			require.True(t, slices.Equal(slices.Concat(want.weights, want.rows, want.columns),
				slices.Concat(got.weights, got.rows, got.columns)), isa.Name)
		}
	})
}

func TestAdafactorsFirstStepKeepsTheMeanSquares(t *testing.T) {
	m := newMatrices(1, 700, 70)
	before := slices.Clone(m.weights)
	require.NoError(t, engine.Engine{}.Step(m.batch))
	rows, columns := make([]float64, m.height), make([]float64, m.width)
	var moved, size float64
	for i, grad := range m.grads {
		rows[i/m.width] += float64(grad*grad) / float64(m.width)
		columns[i%m.width] += float64(grad*grad) / float64(m.height)
		moved += math.Pow(float64(m.weights[i]-before[i]), 2)
		size += math.Pow(float64(before[i]), 2)
	}
	for i, want := range slices.Concat(rows, columns) {
		require.InEpsilon(t, want, slices.Concat(m.rows, m.columns)[i], 2e-6)
	}
	assert.InEpsilon(t, 1e-2, math.Sqrt(moved/size), 1e-2, "the step is lr times the weights' own size")
}

func TestAdafactorRefusesAPiece(t *testing.T) {
	m := newMatrices(1, 4, 4)
	before := slices.Clone(m.weights)
	m.batch.Params[0].First = 16
	require.ErrorContains(t, engine.Engine{}.Step(m.batch), "only whole")
	assert.Equal(t, before, m.weights)
}
