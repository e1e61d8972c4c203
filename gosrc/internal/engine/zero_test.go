package engine_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/cpu"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/engine"
)

func TestZeroClearsItsTensorsAndNothingElse(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var tensors []*batch.Tensor
		var memories [][]byte
		for _, length := range rapid.SliceOfN(rapid.IntRange(0, 40000), 0, 5).Draw(t, "lengths") {
			of := rapid.SampledFrom([]dtype.Type{i8, bf16, f32, dtype.Float64}).Draw(t, "type")
			memory := slices.Repeat([]byte{1}, length*of.Size()+16)
			memories, tensors = append(memories, memory), append(tensors, batch.Slice(memory[8:len(memory)-8], of))
		}
		require.NoError(t, engine.Engine{Threads: cpu.Threads{Count: rapid.IntRange(1, 64).Draw(t, "threads")}}.Zero(tensors))
		fence := slices.Repeat([]byte{1}, 8)
		for _, memory := range memories {
			require.True(t, slices.Equal(slices.Concat(fence, make([]byte, len(memory)-16), fence), memory))
		}
	})
}

func TestAThreadZeroesTheStateThatItStartsToStep(t *testing.T) {
	const count, length = 4, 30 * 1024
	for number := range count {
		state := [][]float32{slices.Repeat([]float32{1}, length), slices.Repeat([]float32{1}, 3*length)}
		want := slices.Concat(state...)
		clear(want[number*length:][:length])
		alone := cpu.Threads{Count: count, Team: func(_ int, work func(int)) {
			work(number)
			assert.True(t, slices.Equal(want, slices.Concat(state...)), "thread %d", number)
		}}
		require.NoError(t, engine.Engine{Threads: alone}.Zero([]*batch.Tensor{batch.Slice(state[0], f32), batch.Slice(state[1], f32)}))
		assert.NotContains(t, slices.Concat(state...), float32(1), "the caller takes the shares of absent threads")
	}
}

func TestZeroRefusesGapsAndWritesNothing(t *testing.T) {
	values := []float32{1, 1, 1}
	gapped := batch.Slice(values, f32)
	gapped.Shape, gapped.Strides = []int64{2}, []int64{2}
	require.ErrorContains(t, engine.Engine{}.Zero([]*batch.Tensor{batch.Slice(values, f32), gapped}), "parameter 1: the new state must")
	assert.Equal(t, []float32{1, 1, 1}, values)
}
