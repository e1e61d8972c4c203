package cpu

import (
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/rule"
)

// matrices is a stack of matrices, each of which may lie transposed in memory.
type matrices struct{ count, rows, columns int64 }

func (m matrices) length() int64 { return m.count * m.rows * m.columns }

func (m matrices) transposedOffset(i int64) int64 {
	area := m.rows * m.columns
	return i/area*area + i%m.columns*m.rows + i%area/m.columns
}

// stepped takes one step with 8-bit moments, and returns the row-major weights and the first moment's codes.
func (m matrices) stepped(t *testing.T, transposed []batch.Role, threads Threads) (weights []float32, codes []int8) {
	u := firstAdamStep(rule.Nearest, map[string]float64{"lr": 0.1, "beta2": 0.99, "eps": 1})
	r, shape := rand.New(rand.NewPCG(1, 2)), []int64{m.count, m.rows, m.columns}
	offset := func(role batch.Role, i int64) int64 {
		if slices.Contains(transposed, role) {
			return m.transposedOffset(i)
		}
		return i
	}
	for _, role := range []batch.Role{batch.Weight, batch.Grad} {
		values := make([]float32, m.length())
		for i := range m.length() {
			values[offset(role, i)] = r.Float32()
		}
		u.Tensors[role] = batch.Slice(values, dtype.Float32)
		u.Tensors[role].Shape = shape
		if slices.Contains(transposed, role) {
			u.Tensors[role].Strides = []int64{m.rows * m.columns, 1, m.rows}
		}
	}
	for _, role := range []batch.Role{batch.Slot(1), batch.Slot(0)} {
		codes = make([]int8, m.length())
		u.Tensors[role] = batch.Slice(codes, dtype.Int8)
		u.Tensors[role.Scale()] = batch.Slice(make([]float32, ceilDiv(m.length(), dtype.QuantBlock)), dtype.Float32)
	}
	for _, tensor := range u.Tensors {
		if tensor != nil {
			require.NoError(t, tensor.Measure())
		}
	}

	var j job
	resolved, err := threads.resolve()
	require.NoError(t, err)
	j.prepare(&u, resolved.Kernels)
	require.Equal(t, len(transposed) > 0, j.banded)
	require.NoError(t, Step([]batch.Update{u}, threads))

	stored := unsafe.Slice((*float32)(u.Tensors[batch.Weight].Base), m.length())
	for i := range m.length() {
		weights = append(weights, stored[offset(batch.Weight, i)])
	}
	return weights, codes
}

func TestBandsGiveTheContiguousResult(t *testing.T) {
	for _, m := range []matrices{{1, 139, 1003}, {7, 45, 259}, {1, 2, bandLength + 77}} {
		wantWeights, wantCodes := m.stepped(t, nil, Threads{Count: 1})
		for _, transposed := range [][]batch.Role{{batch.Weight}, {batch.Grad}, {batch.Weight, batch.Grad}} {
			for _, count := range []int{1, 3} {
				weights, codes := m.stepped(t, transposed, Threads{Count: count})
				require.True(t, slices.Equal(wantWeights, weights), "weights of %v, %v transposed", m, transposed)
				require.True(t, slices.Equal(wantCodes, codes), "codes of %v, %v transposed", m, transposed)
			}
		}
	}
}
