package engine_test

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"math"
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
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

var (
	floatTypes  = []dtype.Type{f32, f16, bf16, f64}
	momentTypes = []dtype.Type{f32, f16, bf16, f64, i8}
	roundings   = []rule.Rounding{rule.Nearest, rule.Stochastic, rule.Compensated, rule.Cast, rule.Unbiased}
)

// everyMix lists each combination of rounding and types for the rules that have a reference.
func everyMix() (mixes []mix) {
	for _, of := range adamFamily {
		for _, rounding := range roundings {
			for i := range 4 * 4 * 5 * 5 * 5 {
				m := mixOf(of, f32, f32, rounding)
				m.types = [batch.Residual]dtype.Type{
					floatTypes[i%4], floatTypes[i/4%4], momentTypes[i/16%5], momentTypes[i/80%5], momentTypes[i/400],
				}
				if of == rules.AMSGrad || i < 400 {
					mixes = append(mixes, m)
				}
			}
		}
	}
	return mixes
}

// thinned keeps one item in every few when time is dear.
func thinned[T any](all []T, every int) []T {
	if !testing.Short() && !raceDetector {
		return all
	}
	var some []T
	for i := 0; i < len(all); i += every {
		some = append(some, all[i])
	}
	return some
}

func drawMix(t *rapid.T, among []*rule.Rule) mix {
	m := mixOf(among[rapid.IntRange(0, len(among)-1).Draw(t, "rule")],
		rapid.SampledFrom(floatTypes).Draw(t, "weights"), rapid.SampledFrom(momentTypes).Draw(t, "moments"),
		rapid.SampledFrom(roundings).Draw(t, "rounding"))
	if rapid.Bool().Draw(t, "mixed") {
		m.types[batch.Grad] = rapid.SampledFrom(floatTypes).Draw(t, "gradient")
		if len(m.hyper.Rule.Slots) > 1 {
			m.setSlot(1, rapid.SampledFrom(momentTypes).Draw(t, "second slot"))
		}
	}
	return m
}

func TestEveryLengthAndOffsetStaysInsideItsSentinels(t *testing.T) {
	for _, m := range everyPath {
		for length := range int64(258) {
			s := newSample(m, uint64(length), tame, length)
			want := s.stepped(t, placement{}, oneThread)
			s.requireStepped(t, want)
			// float32 meets every alignment in a cache line at every length. The other mixes take turns.
			offsets := rotation(32, 5*length)[:2]
			if m == plain {
				offsets = rotation(16, length)
			}
			for i, offset := range thinned(offsets, 8) {
				isa := kernel.Supported()[(i+int(length))%len(kernel.Supported())]
				got := s.stepped(t, placement{before: offset}, cpu.Threads{Kernels: isa.Set})
				requireSame(t, want, got, m, isa.Name, "length", length, "offset", offset)
			}
		}
	}
}

// rotation lists 1 to n, starting anywhere.
func rotation(n, start int64) (numbers []int64) {
	for i := range n {
		numbers = append(numbers, (start+i)%n+1)
	}
	return numbers
}

func TestEveryMixFollowsTheReferenceWithTheSameBitsOnEveryInstructionSet(t *testing.T) {
	for i, m := range thinned(everyMix(), 23) {
		s := newSample(m, uint64(i), tame, 133)
		want := s.stepped(t, placement{}, oneThread)
		s.requireStepped(t, want)

		s = newSample(m, uint64(i), wild, 133)
		want = s.stepped(t, placement{}, oneThread)
		for _, isa := range kernel.Supported()[1:] {
			requireSame(t, want, s.stepped(t, placement{}, cpu.Threads{Kernels: isa.Set}), m, isa.Name)
		}
	}
}

// The checksum carries the promise of the same bits across the architectures that run this test.
// A deliberate change to a formula or to the rounding noise changes it.
func TestEveryArchitectureGivesTheSameBits(t *testing.T) {
	sum, mixes := crc32.NewIEEE(), everyMix()
	for i := 0; i < len(mixes); i += 37 {
		for _, raw := range newSample(mixes[i], uint64(i), wild, 133).stepped(t, placement{}, oneThread) {
			sum.Write(raw)
		}
	}
	assert.Equal(t, "85a9f8f3", fmt.Sprintf("%08x", sum.Sum32()))
}

func TestAnyHyperparametersFollowTheReference(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := drawMix(t, adamFamily)
		m.tune(map[string]float64{
			"lr":           rapid.Float64Range(-0.01, 0.1).Draw(t, "lr"),
			"eps":          rapid.Float64Range(0, 0.1).Draw(t, "eps"),
			"beta1":        rapid.Float64Range(0, 0.9).Draw(t, "beta1"),
			"beta2":        rapid.Float64Range(0.5, 0.9999).Draw(t, "beta2"),
			"weight_decay": m.hyper.Value("weight_decay") * rapid.Float64Range(0, 1).Draw(t, "share of weight decay"),
		})
		for _, flag := range []string{"decoupled_weight_decay", "maximize", "bias_correction"} {
			m.hyper.Set(flag, float64(rapid.IntRange(0, 1).Draw(t, flag)))
		}
		s := newSample(m, rapid.Uint64().Draw(t, "seed"), tame, 150)
		elementsOf[int64](s.contents[batch.Counter])[0] = rapid.Int64Range(0, 1<<40).Draw(t, "steps")
		s.requireStepped(t, s.stepped(t, placement{}, cpu.Threads{}))
	})
}

func TestEveryThreadCountGivesTheSameBits(t *testing.T) {
	for _, m := range everyPath {
		s := newSample(m, 1, wild, manyElements)
		want := s.stepped(t, placement{}, oneThread)
		for _, isa := range kernel.Supported() {
			for _, count := range thinned([]int{3, 2, 7, 100}, 4) {
				requireSame(t, want, s.stepped(t, placement{}, cpu.Threads{Count: count, Kernels: isa.Set}), m, isa.Name, count)
			}
		}
	}
}

func TestALongTensorFollowsTheReference(t *testing.T) {
	for _, m := range thinned(everyPath, 4) {
		s := newSample(m, 2, tame, manyElements)
		s.requireStepped(t, s.stepped(t, placement{}, cpu.Threads{Count: 3}))
	}
}

// One thread takes this tensor in several kernel calls, and three threads cut it elsewhere.
func TestRoundingNoiseDoesNotDependOnWhereARunStarts(t *testing.T) {
	s := newSample(mixOf(rules.Adam, bf16, bf16, rule.Stochastic), 3, tame, 1<<12)
	const copies = 1<<8 + 3
	s.shape[0] *= copies
	for role := range thirdSlot {
		s.contents[role] = bytes.Repeat(s.contents[role], copies)
	}
	want := s.stepped(t, placement{}, oneThread)
	requireSame(t, want, s.stepped(t, placement{}, cpu.Threads{Count: 3}))

	results := map[string]bool{}
	for weights := range slices.Chunk(want[batch.Weight], 2<<12) {
		results[string(weights)] = true
	}
	assert.Equal(t, copies, len(results), "equal inputs must meet other noise") //nolint:testifylint // Len prints the map
}

func TestABatchEqualsItsParametersSteppedAlone(t *testing.T) {
	var params []*param
	var want []contents
	mixes, lengths := everyMix(), []int64{1, 0, 1024, 31, 1025, 3000, 0, 128, 2047}
	shared := new(plain.hyper)
	for i := range 90 {
		s := newSample(mixes[i*101%len(mixes)], uint64(i), wild, lengths[i%len(lengths)])
		if i%5 >= 2 { // neighbours in one group, some with the same count of steps
			s = newSample(plain, uint64(i), wild, s.shape...)
			elementsOf[int64](s.contents[batch.Counter])[0] = int64(i / 2)
		}
		p := s.place(placement{})
		if s.mix == plain {
			p.Hyper = shared
		}
		params, want = append(params, p), append(want, s.stepped(t, placement{}, oneThread))
	}
	step(t, cpu.Threads{Count: 3}, params...)
	for i, p := range params {
		requireSame(t, want[i], p.read(t), "parameter", i)
	}
}

func TestRoundingNoiseIsKeyedBySeedPositionAndStep(t *testing.T) {
	for _, m := range []mix{mixOf(rules.Adam, bf16, bf16, rule.Stochastic), mixOf(rules.Adam, f32, i8, rule.Nearest)} {
		m.hyper.Set("bias_correction", 0) // so that the step reaches only the noise
		s := newSample(m, 5, tame, 500)
		want := s.stepped(t, placement{}, oneThread)
		for name, change := range map[string]func(*batch.Batch){
			"low seed":  func(b *batch.Batch) { b.Seed ^= 1 },
			"high seed": func(b *batch.Batch) { b.Seed ^= 1 << 40 },
			"position":  func(b *batch.Batch) { b.Params[0].Position++ },
			"low step":  func(b *batch.Batch) { *(*int64)(b.Params[0].Tensors[batch.Counter].Data())++ },
			"high step": func(b *batch.Batch) { *(*int64)(b.Params[0].Tensors[batch.Counter].Data()) += 1 << 32 },
		} {
			p := s.place(placement{})
			b := batchOf(p)
			change(b)
			require.NoError(t, engine.Engine{}.Step(b))
			assert.NotEqual(t, want[firstSlot], p.read(t)[firstSlot], "%v: %s", m, name)
		}
	}
}

// uniformSample has the same weight and gradient everywhere, and has taken no step.
func uniformSample(m mix, weight, grad float64, length int64) *sample {
	s := newSample(m, 0, tame, length)
	for _, raw := range s.contents {
		clear(raw)
	}
	for i := range int(length) {
		s.set(batch.Weight, i, weight)
		s.set(batch.Grad, i, grad)
	}
	return s
}

func (s *sample) set(role batch.Role, i int, x float64) {
	size := s.types[role].Size()
	copy(s.contents[role][i*size:], bytesOf([]uint64{encode(x, s.types[role])})[:size])
}

func TestSixteenBitWeightsLearnFromStepsBelowTheirSpacing(t *testing.T) {
	const steps, lr, length = 200, 1e-4, 512
	for _, weights := range []dtype.Type{f16, bf16} {
		for _, moments := range []dtype.Type{f32, i8} {
			for rounding, want := range map[rule.Rounding]float64{rule.Nearest: 0, rule.Stochastic: 1, rule.Compensated: 1} {
				m := mixOf(rules.Adam, weights, moments, rounding)
				m.tune(map[string]float64{"lr": lr, "weight_decay": 0, "eps": 1e-8})
				p := uniformSample(m, 1.5, 1, length).place(placement{})
				for range steps {
					step(t, oneThread, p)
				}
				got, fall := p.read(t), 0.0
				for i := range length {
					fall += (1.5 - m.value(&got, batch.Weight, i)) / length
				}
				// Stochastic bfloat16 is the noisiest: its mean has a deviation of 0.028.
				assert.InDelta(t, want, fall/(steps*lr), 0.12, "%v", m)
			}
		}
	}
}

// Rounding may lift a first moment as far as its denominator, for an update of up to lr / (1 - beta1), or 10.
// A denominator lost to underflow would give thousands.
func TestAMomentThatUnderflowsNeverBlowsAnUpdateUp(t *testing.T) {
	for _, of := range []*rule.Rule{rules.Adam, rules.AMSGrad, rules.Adamax} {
		for _, moments := range []dtype.Type{f16, bf16, i8} {
			for _, rounding := range roundings[:2] {
				m := mixOf(of, f32, moments, rounding)
				m.tune(map[string]float64{"lr": 1, "beta1": 0.9, "beta2": 0.999, "eps": 1e-12, "weight_decay": 0})
				s := uniformSample(m, 0, 0, 128)
				for i := 1; i < 128; i++ { // from an outlier of 64 down to 2^-57, beside a zero
					s.set(batch.Grad, i, math.Exp2(6.5-float64(i)/2))
				}
				p := s.place(placement{})
				for range 4 {
					step(t, oneThread, p)
					for i, weight := range elementsOf[float32](p.storages[batch.Weight])[:128] {
						require.True(t, weight <= 0 && weight > -10, "%v: element %d moved by %v", m, i, weight)
					}
					clear(p.storages[batch.Weight])
					clear(p.storages[batch.Grad])
				}
			}
		}
	}
}

func TestANonFiniteGradientSpoilsOnlyItsOwnWeight(t *testing.T) {
	for _, m := range everyPath {
		for _, bad := range []float64{math.NaN(), math.Inf(-1)} {
			s := newSample(m, 6, tame, 70)
			want := s.stepped(t, placement{}, oneThread)[batch.Weight]
			s.set(batch.Grad, 9, bad)
			got, size := s.stepped(t, placement{}, oneThread)[batch.Weight], m.types[batch.Weight].Size()
			assert.Equal(t, want[:9*size], got[:9*size], "%v", m)
			assert.Equal(t, want[10*size:], got[10*size:], "%v", m)

			spoilt := []uint64{0}
			copy(bytesOf(spoilt), got[9*size:10*size])
			assert.Greater(t, spoilt[0]&(1<<(8*size-1)-1), encode(math.Inf(1), m.types[batch.Weight]), "%v: not NaN", m)
		}
	}
}

func TestAdamaxWithoutEpsLeavesAWeightThatHasNoGradient(t *testing.T) {
	for _, of := range floatTypes {
		m := mixOf(rules.Adamax, of, of, rule.Nearest)
		m.tune(map[string]float64{"eps": 0, "weight_decay": 0})
		s := uniformSample(m, 1.5, 0, 40)
		assert.Equal(t, s.contents[batch.Weight], s.stepped(t, placement{}, oneThread)[batch.Weight], "%v", of)
	}
}

func TestEveryTypeOfCounterCountsAlike(t *testing.T) {
	s := newSample(plain, 7, tame, 10)
	want := s.stepped(t, placement{}, oneThread)
	counters := [][2]*batch.Tensor{
		{batch.Slice([]float32{stepsBefore}, f32), batch.Slice([]float32{stepsBefore + 1}, f32)},
		{batch.Slice([]float64{stepsBefore}, f64), batch.Slice([]float64{stepsBefore + 1}, f64)},
		{batch.Slice([]int32{stepsBefore}, dtype.Int32), batch.Slice([]int32{stepsBefore + 1}, dtype.Int32)},
	}
	for _, pair := range counters {
		p := s.place(placement{})
		p.Tensors[batch.Counter] = pair[0]
		step(t, oneThread, p)
		assert.Equal(t, storageOf(pair[1]), storageOf(pair[0]), "%v", pair[0].Type)
		p.Tensors[batch.Counter] = nil
		assert.Equal(t, want[batch.Weight], p.read(t)[batch.Weight], "%v", pair[0].Type)
	}
}

func TestTouchChangesNothing(t *testing.T) {
	s := newSample(mixOf(rules.Touch, f32, f32, rule.Nearest), 8, wild, 3000)
	s.contents[batch.Counter] = nil
	for _, isa := range kernel.Supported() {
		requireSame(t, s.contents, s.stepped(t, placement{}, cpu.Threads{Kernels: isa.Set}), isa.Name)
	}
}
