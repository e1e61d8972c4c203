package kernel

import (
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"goptim/gosrc/internal/dtype"
)

// Bochs 2.7 rounds VCVTPS2PH's ties away from zero, at every vector width. So float16 kernels are compared with
// AVX2's, which meet the same fault here and equal the portable ones on a real CPU.
func TestEveryKernelEqualsItsTwinUnderBochs(t *testing.T) {
	avx512, err := Named("avx512")
	require.NoError(t, err)
	avx2, err := Named("avx2")
	require.NoError(t, err)
	for _, k := range slices.Concat(updateTwins(), codecTwins()) {
		reference := portableKernels()
		if slices.Contains(slices.Collect(maps.Values(k.types)), dtype.Float16) {
			reference = avx2.Set
		}
		t.Run("avx512/"+k.name, func(t *testing.T) {
			for seed := range uint64(8) {
				n := int(seed) * k.multiple
				want, got := k.results(reference, seed, n, false), k.results(avx512.Set, seed, n, false)
				require.True(t, slices.EqualFunc(want, got, slices.Equal), "seed %d", seed)
			}
		})
	}
}
