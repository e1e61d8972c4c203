package dtype

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
)

// magnitude reads the bits of infinity as 65536, which is how rounding sees them.
func magnitude(half uint16) float32 {
	exponent, mantissa := int(half>>10), float64(half&1023)
	if exponent > 0 {
		mantissa += 1024
	}
	return float32(math.Ldexp(mantissa, max(exponent, 1)-25))
}

func TestEveryHalfWidensExactlyAndEveryBoundaryRoundsToNearestEven(t *testing.T) {
	for half := range uint16(0x7c00) {
		x, middle := magnitude(half), (magnitude(half)+magnitude(half+1))/2
		for sign, factor := range []float32{1, -1} {
			signBit := uint16(sign) << 15
			if got := WidenHalf(half | signBit); math.Float32bits(got) != math.Float32bits(x*factor) {
				t.Fatalf("%#x widens to %v, want %v", half|signBit, got, x*factor)
			}
			want := [...]uint16{half, half, half + half&1, half + 1}
			for i, y := range [...]float32{x, math.Nextafter32(middle, 0), middle, math.Nextafter32(middle, 1e9)} {
				if got := NarrowHalf(y * factor); got != want[i]|signBit {
					t.Fatalf("%v narrows to %#x, want %#x", y*factor, got, want[i]|signBit)
				}
			}
		}
	}
}

func TestValuesBeyondTheHalvesRange(t *testing.T) {
	for x, want := range map[float32]uint16{1e-45: 0, -1e-20: 0x8000, 1e30: 0x7c00, float32(math.Inf(-1)): 0xfc00} {
		assert.Equal(t, want, NarrowHalf(x), x)
	}
	assert.Equal(t, float32(math.Inf(-1)), WidenHalf(0xfc00))
	for _, nan := range []uint32{0x7f800001, 0x7fc00000, 0xffffffff} {
		assert.True(t, math.IsNaN(float64(WidenHalf(NarrowHalf(math.Float32frombits(nan))))), "%#x", nan)
	}
	assert.True(t, math.IsNaN(float64(WidenHalf(0x7c01))))
}

func TestAnUnknownTypeStillPrints(t *testing.T) {
	assert.Equal(t, "int64", (Count - 1).String())
	assert.Equal(t, "dtype 8", Count.String())
	assert.Equal(t, "dtype -1", Type(-1).String())
}
