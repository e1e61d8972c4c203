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

func (m *matrices) all() []float32 { return slices.Concat(m.weights, m.rows, m.columns) }

// firstStep is what all should hold after a step under the default hyperparameters.
func (m *matrices) firstStep() []float64 {
	const lr, eps1, eps2 = 1e-2, 0x1p-23, 1e-3
	rows, columns := make([]float64, len(m.rows)), make([]float64, len(m.columns))
	means, directions := make([]float64, len(m.rows)/m.height), make([]float64, len(m.grads))
	place := func(i int) (matrix, row, column int) {
		matrix = i / (m.height * m.width)
		return matrix, i / m.width, matrix*m.width + i%m.width
	}
	for i, grad := range m.grads {
		matrix, row, column := place(i)
		square := float64(grad) * float64(grad)
		rows[row] += square / float64(m.width)
		columns[column] += square / float64(m.height)
		means[matrix] += square / float64(m.height*m.width)
	}
	var weightSquares, directionSquares float64
	for i, grad := range m.grads {
		matrix, row, column := place(i)
		directions[i] = float64(grad) / max(math.Sqrt(rows[row]*columns[column]/max(means[matrix], eps1)), eps1)
		weightSquares += float64(m.weights[i]) * float64(m.weights[i])
		directionSquares += directions[i] * directions[i]
	}
	count, weights := float64(len(m.grads)), make([]float64, len(m.weights))
	size := lr * max(eps2, math.Sqrt(weightSquares/count)) / max(1, math.Sqrt(directionSquares/count))
	for i, weight := range m.weights {
		weights[i] = float64(weight) - size*directions[i]
	}
	return slices.Concat(weights, rows, columns)
}

// drawSizes gives squares, filters, single rows and columns, and rows that are longer than a strip.
func drawSizes(t *rapid.T) [3]int {
	most := rapid.SampledFrom([][3]int{{2, 200, 200}, {3000, 4, 4}, {2, 3000, 9}, {40, 2, 700}, {1, 2, 35000}}).Draw(t, "most")
	var sizes [3]int
	for i := range sizes {
		sizes[i] = rapid.OneOf(rapid.IntRange(1, most[i]), rapid.IntRange(most[i]/2, most[i])).Draw(t, "size")
	}
	return sizes
}

func TestAdafactorGivesTheSameBitsOnEveryInstructionSetAndInAnyCompany(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var want, got []*matrices
		together := batch.Batch{GradScale: 1}
		for _, sizes := range rapid.SliceOfN(rapid.Custom(drawSizes), 1, 3).Draw(t, "sizes") {
			alone, twin := newMatrices(sizes[0], sizes[1], sizes[2]), newMatrices(sizes[0], sizes[1], sizes[2])
			require.NoError(t, engine.Engine{Threads: cpu.Threads{Count: 1}}.Step(alone.batch))
			want, got, together.Params = append(want, alone), append(got, twin), append(together.Params, twin.batch.Params...)
		}
		isas := kernel.Supported()
		threads := cpu.Threads{Count: rapid.IntRange(1, 9).Draw(t, "threads"), Kernels: isas[rapid.IntRange(0, len(isas)-1).Draw(t, "isa")].Set}
		require.NoError(t, engine.Engine{Threads: threads}.Step(&together))
		for i := range want {
			require.True(t, slices.Equal(want[i].all(), got[i].all()), "tensor %d", i)
		}
	})
}

func TestAdafactorsFirstStepFollowsItsEquations(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		sizes := drawSizes(t)
		m := newMatrices(sizes[0], sizes[1], sizes[2])
		want := m.firstStep()
		require.NoError(t, engine.Engine{}.Step(m.batch))
		for i, got := range m.all() {
			if !(math.Abs(float64(got)-want[i]) <= 3e-6*math.Abs(want[i])+1e-7) {
				t.Fatalf("number %d is %v, want %v", i, got, want[i])
			}
		}
	})
}

func TestManySmallTensorsOfAdafactorShareTheThreads(t *testing.T) {
	b := batch.Batch{GradScale: 1}
	for range 100 {
		b.Params = append(b.Params, newMatrices(1, 32, 32).batch.Params...)
	}
	teams := 0
	threads := cpu.Threads{Count: 2, Team: func(_ int, work func(int)) { teams++; work(0) }}
	require.NoError(t, engine.Engine{Threads: threads}.Step(&b))
	assert.GreaterOrEqual(t, teams, 3, "each pass over the gradients woke the team")
	assert.Less(t, teams, 10, "and took all of the tensors")
}

func TestAdafactorRefusesAPiece(t *testing.T) {
	m := newMatrices(1, 4, 4)
	before := slices.Clone(m.weights)
	m.batch.Params[0].First = 16
	require.ErrorContains(t, engine.Engine{}.Step(m.batch), "only whole")
	assert.Equal(t, before, m.weights)
}
