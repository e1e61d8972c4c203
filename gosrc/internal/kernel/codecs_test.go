package kernel

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/kernel/call"
	"goptim/gosrc/internal/rng"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

// format describes a 16-bit float from first principles, as the oracle for the codecs.
type format struct {
	dtype.Type
	mantissaBits, bias int
	infinity           uint16
}

var formats = []format{{dtype.Float16, 10, 15, 0x7c00}, {dtype.BFloat16, 7, 127, 0x7f80}}

// magnitude treats the bits of infinity as the next power of two, which is how rounding sees them.
func (f format) magnitude(bits uint16) float64 {
	exponent, mantissa := int(bits&0x7fff>>f.mantissaBits), int(bits)&(1<<f.mantissaBits-1)
	if exponent > 0 {
		mantissa |= 1 << f.mantissaBits
	}
	return math.Ldexp(float64(mantissa), max(exponent, 1)-f.bias-f.mantissaBits)
}

func run[S, E any](codec Codec, values []float32, stored []S, extra []E, noise rng.Noise) {
	codec(&call.Streams{
		unsafe.Pointer(&values[0]), unsafe.Pointer(&stored[0]), unsafe.Pointer(unsafe.SliceData(extra)),
		unsafe.Pointer(&make([]float32, len(values))[0]),
	}, &noise, len(values))
}

func narrow(codec Codec, values []float32, noise rng.Noise) []uint16 {
	padded := append(slices.Clone(values), make([]float32, call.Multiple-len(values)%call.Multiple)...)
	stored := make([]uint16, len(padded))
	run[uint16, byte](codec, padded, stored, nil, noise)
	return stored[:len(values)]
}

func forEachFormat(t *testing.T, test func(*testing.T, format, *Codecs)) {
	forEachISA(t, func(t *testing.T, s *Set) {
		for _, f := range formats {
			t.Run(f.String(), func(t *testing.T) { test(t, f, &s.Codecs[f.Type]) })
		}
	})
}

func TestWidenIsExactForEveryValue(t *testing.T) {
	forEachFormat(t, func(t *testing.T, f format, codecs *Codecs) {
		stored, values := make([]uint16, 1<<16), make([]float32, 1<<16)
		for i := range stored {
			stored[i] = uint16(i)
		}
		run[uint16, byte](codecs.Decode[dtype.Plain], values, stored, nil, rng.Noise{})
		for i, bits := range stored {
			want := f.magnitude(bits)
			if bits&0x7fff == f.infinity {
				want = math.Inf(1)
			}
			got := float64(values[i])
			right := math.Abs(got) == want && math.Signbit(got) == (bits >= 0x8000)
			if bits&0x7fff > f.infinity {
				right = math.IsNaN(got)
			}
			if !right {
				require.Failf(t, "wrong value", "%#04x widened to %v", bits, got)
			}
		}
	})
}

func TestNearestRoundsEveryValueAndBoundary(t *testing.T) {
	forEachFormat(t, func(t *testing.T, f format, codecs *Codecs) {
		values, want := []float32{float32(math.Inf(1)), math.MaxFloat32}, []uint16{f.infinity, f.infinity}
		for bits := range f.infinity {
			tie := float32((f.magnitude(bits) + f.magnitude(bits+1)) / 2)
			values = append(values, float32(f.magnitude(bits)), math.Nextafter32(tie, 0), tie, math.Nextafter32(tie, math.MaxFloat32))
			want = append(want, bits, bits, bits+bits&1, bits+1)
		}
		for i := range values {
			values, want = append(values, -values[i]), append(want, want[i]|0x8000)
		}
		for i, got := range narrow(codecs.Nearest[dtype.Plain], values, rng.Noise{}) {
			if got != want[i] {
				require.Failf(t, "wrong rounding", "%x became %#04x, not %#04x", values[i], got, want[i])
			}
		}
	})
}

func TestEveryRoundingKeepsNaN(t *testing.T) {
	forEachFormat(t, func(t *testing.T, f format, codecs *Codecs) {
		nans := []float32{math.Float32frombits(0x7f800001), math.Float32frombits(0x7fffffff), math.Float32frombits(0xffffffff)}
		for _, codec := range slices.Concat(codecs.Nearest[:], codecs.Stochastic[:]) {
			for _, bits := range narrow(codec, nans, rng.Noise{Key: 1, Salt: 3}) {
				assert.Greater(t, bits&0x7fff, f.infinity)
			}
		}
	})
}

func TestAPositiveSecondMomentIsNeverStoredAsZero(t *testing.T) {
	forEachFormat(t, func(t *testing.T, _ format, codecs *Codecs) {
		for _, codec := range []Codec{codecs.Nearest[dtype.SecondMoment], codecs.Stochastic[dtype.SecondMoment]} {
			stored := narrow(codec, []float32{0, 0x1p-149, 0x1p-126, 1e-20, 1e-9}, rng.Noise{Key: 1, Salt: 3})
			assert.Zero(t, stored[0])
			assert.NotContains(t, stored[1:], uint16(0))
		}
	})
}

func TestStochasticRoundingIsUnbiased(t *testing.T) {
	const n = 1 << 13
	forEachFormat(t, func(t *testing.T, f format, codecs *Codecs) {
		for _, below := range []uint16{0, 5, 0x03ff, 0x3c01, f.infinity - 2} {
			for step, share := range []float64{0, 1.0 / 64, 0.25, 0.5, 0.875} {
				x := float32(f.magnitude(below) + share*(f.magnitude(below+1)-f.magnitude(below)))
				noise := rng.Stream{Seed: uint64(below), Step: uint64(step)}.At(0)
				noise.Salt = rule.SaltWeight
				counts := map[uint16]int{}
				for _, bits := range narrow(codecs.Stochastic[dtype.Plain], slices.Repeat([]float32{-x}, n), noise) {
					counts[bits^0x8000]++
				}
				require.Equal(t, n, counts[below]+counts[below+1], "only the neighbours of %v", x)
				require.InDelta(t, share*n, counts[below+1], 4.5*math.Sqrt(n*share*(1-share)), "rounding %v up", x)
			}
		}
	})
}

func TestCompensationKeepsTheMaster(t *testing.T) {
	const n = 1 << 12
	forEachFormat(t, func(t *testing.T, _ format, codecs *Codecs) {
		r := rand.New(rand.NewPCG(3, 4))
		masters, joined := make([]float32, n), make([]float32, n)
		for i := range masters {
			// An odd last bit rules out exact ties, which lose that bit.
			x := float32(math.Ldexp(1+r.Float64(), r.IntN(28)-14))
			masters[i] = math.Float32frombits(math.Float32bits(x) | 1 | r.Uint32()<<31)
		}
		weights, residuals := make([]uint16, n), make([]int16, n)
		run(codecs.Split, masters, weights, residuals, rng.Noise{})
		run(codecs.Join, joined, weights, residuals, rng.Noise{})
		require.Equal(t, narrow(codecs.Nearest[dtype.Plain], masters, rng.Noise{}), weights)
		require.Equal(t, masters, joined)

		clear(weights)
		run(codecs.Join, joined, weights, residuals, rng.Noise{})
		require.Less(t, max(slices.Max(joined), -slices.Min(joined)), float32(0x1p-25), "stale residuals under zeroed weights")
	})
}

func roundTrip(s *Set, q dtype.Quantity, values []float32, step uint64) []float32 {
	codes, scales, decoded := make([]uint8, len(values)), make([]float32, len(values)/dtype.QuantBlock), make([]float32, len(values))
	noise := rng.Stream{Step: step}.At(0)
	noise.Salt = rules.Adam.Salt(0)
	run(s.Codecs[dtype.Int8].Measure, values, codes, scales, noise)
	run(s.Codecs[dtype.Int8].Stochastic[q], values, codes, scales, noise)
	run(s.Codecs[dtype.Int8].Decode[q], decoded, codes, scales, noise)
	return decoded
}

func TestQuantisationIsCloseUnbiasedAndIdempotent(t *testing.T) {
	forEachISA(t, func(t *testing.T, s *Set) {
		r := rand.New(rand.NewPCG(5, 6))
		for _, q := range []dtype.Quantity{dtype.FirstMoment, dtype.SecondMoment} {
			values := make([]float32, 32*dtype.QuantBlock)
			for i := range values {
				values[i] = float32(math.Ldexp(1+r.Float64(), r.IntN(14)+i/dtype.QuantBlock*5-110))
				if q == dtype.FirstMoment && i%3 == 0 {
					values[i] = -values[i]
				}
			}
			decoded, bias := roundTrip(s, q, values, 1), 0.0
			for i, x := range values {
				relative := float64(decoded[i]/x - 1)
				require.LessOrEqual(t, math.Abs(relative), 0.125)
				bias += relative / float64(len(values))
			}
			assert.InDelta(t, 0, bias, 0.003)
			assert.Equal(t, decoded, roundTrip(s, q, decoded, 2))
		}
	})
}

func TestQuantisationIsUnbiasedOverStepsThatShareTheirKey(t *testing.T) {
	const steps = 1000
	r, set := rand.New(rand.NewPCG(7, 8)), Supported()[0].Set
	values, bias := make([]float32, dtype.QuantBlock), make([]float64, dtype.QuantBlock)
	for range steps {
		for i := range values {
			values[i] = 1 + r.Float32()
		}
		for i, x := range roundTrip(set, dtype.FirstMoment, values, 1) {
			bias[i] += float64(x-values[i]) / steps
		}
	}
	assert.InDeltaSlice(t, make([]float64, len(bias)), bias, 0.008) // a replayed draw gives up to 1/16
}

func TestQuantisationBesideAnOutlierOnlyShrinksTheUpdate(t *testing.T) {
	forEachISA(t, func(t *testing.T, s *Set) {
		for _, outlier := range []float32{1e6, math.MaxFloat32, float32(math.Inf(1)), float32(math.NaN())} {
			values := make([]float32, 2*dtype.QuantBlock)
			values[0], values[1] = outlier, 1e-9
			first, second := roundTrip(s, dtype.FirstMoment, values, 1), roundTrip(s, dtype.SecondMoment, values, 1)
			assert.Zero(t, first[1])
			assert.GreaterOrEqual(t, second[1], values[1])
			assert.Equal(t, values[2:], first[2:])
			assert.Equal(t, values[2:], second[2:])
		}
	})
}
