package rules

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPowerAgreesWithTheLibrary(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 10000 {
		x, y := math.Exp(random.Float64()*40-20), random.Float64()*8-4
		require.InEpsilon(t, math.Pow(x, y), power(x, y), 1e-14, "%v to the %v", x, y)
	}
}

func TestPowerKeepsTheLibrarysSpecialCases(t *testing.T) {
	for _, c := range [][2]float64{{0, 0}, {0, 0.5}, {-2, 3}, {0.96, 1e9 + 0.5}, {math.Inf(1), 0.75}, {0.5, math.Inf(1)}} {
		assert.Equal(t, math.Float64bits(math.Pow(c[0], c[1])), math.Float64bits(power(c[0], c[1])), c)
	}
	assert.True(t, math.IsNaN(power(-1, 0.5)))
}
