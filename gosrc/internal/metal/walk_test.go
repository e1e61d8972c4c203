package metal

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/metal/args"
)

func TestASharedLayoutIsOneFlatRun(t *testing.T) {
	channelsLast := &batch.Tensor{Shape: []int64{8, 3, 5, 7}, Strides: []int64{105, 1, 21, 3}, Offset: 11}
	parts := (&operands{channelsLast, channelsLast}).pieces(anyOrder, 0)
	require.Len(t, parts, 1)
	assert.Equal(t, [args.Operands]int64{11, 11}, parts[0].start)
	assert.Equal(t, args.Walk{
		Count: 840, Rank: 1, Axes: [args.MaxRank]args.Axis{{Size: 840, Stride: [args.Operands]uint32{1, 1}}},
	}, parts[0].walk)
}

func TestHugeTensorsAreCutIntoFewPiecesThatFit32Bits(t *testing.T) {
	for name, tensor := range map[string]*batch.Tensor{
		"flat":       {Shape: []int64{9_000_000_001}},
		"transposed": {Shape: []int64{70_001, 80_003}, Strides: []int64{1, 70_001}},
		"expanded":   {Shape: []int64{5_000_000_000}, Strides: []int64{0}},
		"sparse":     {Shape: []int64{3, 10}, Strides: []int64{1 << 40, 1}},
	} {
		t.Run(name, func(t *testing.T) {
			parts := (&operands{tensor}).pieces(indexed, 0)
			assert.Less(t, len(parts), 200)
			total := int64(1)
			for _, size := range tensor.Shape {
				total *= size
			}
			for _, part := range parts {
				total -= int64(part.walk.Count)
				var span [args.Operands]int64
				for _, a := range part.walk.Axes[:part.walk.Rank] {
					for o, stride := range a.Stride {
						span[o] += int64(a.Size-1) * int64(stride)
					}
				}
				assert.Less(t, span[0]*4, int64(1<<32))
				first := part.start[args.Index]
				assert.Equal(t, first>>32, (first+span[args.Index])>>32, "the noise keys change within a piece")
			}
			assert.Zero(t, total)
		})
	}
}
