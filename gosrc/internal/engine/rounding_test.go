package engine_test

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

// Every step here has the same keys, as in an optimizer that is rebuilt for each.
func TestStepsThatShareTheirKeysLearnWithoutBias(t *testing.T) {
	const steps, length, chance = 100, 2048, 1.0 / 16
	for weights, spacing := range map[dtype.Type]float64{f16: 0x1p-10, bf16: 0x1p-7} {
		for _, grads := range []dtype.Type{f32, weights} {
			m := mixOf(rules.SGD, weights, f32, rule.Stochastic)
			m.types[batch.Grad] = grads
			m.tune(map[string]float64{"lr": chance * spacing / gradScale, "weight_decay": 0})
			s, random := uniformSample(m, 1.875, 0, length), rand.New(rand.NewPCG(1, 2))
			for range steps {
				for i := range length {
					s.set(batch.Grad, i, math.Exp2(6*random.Float64()-3))
				}
				s.contents[batch.Weight] = s.stepped(t, placement{}, oneThread)[batch.Weight]
			}
			var mean, square float64
			for i := range length {
				moves := (1.875 - m.value(&s.contents, batch.Weight, i)) / spacing
				mean, square = mean+moves/length, square+moves*moves/length
			}
			const meanGrad = (8 - 1.0/8) / (6 * math.Ln2)
			const want = steps * chance * meanGrad
			assert.InEpsilon(t, want, mean, 0.04, "%v", m)
			// A replayed draw would leave most weights where they were, and move the others on every step.
			assert.Less(t, square-mean*mean, 2*want, "%v", m)
		}
	}
}

// roundedUp says of each weight whether a step that ends between 1.5 and the next value down left it at 1.5.
func roundedUp(t *testing.T, weights dtype.Type, lr, grad float64) (up []bool) {
	t.Helper()
	m := mixOf(rules.SGD, weights, f32, rule.Stochastic)
	m.tune(map[string]float64{"lr": lr / gradScale, "weight_decay": 0})
	got := uniformSample(m, 1.5, grad, 1<<13).stepped(t, placement{}, oneThread)
	for i := range 1 << 13 {
		up = append(up, m.value(&got, batch.Weight, i) == 1.5)
	}
	return up
}

func TestAWeightsNoiseTakesInItsGradientAndItsResult(t *testing.T) {
	for weights, half := range map[dtype.Type]float64{f16: 0x1p-11, bf16: 0x1p-8} {
		first := roundedUp(t, weights, half, 1)
		for name, other := range map[string][]bool{
			"another gradient": roundedUp(t, weights, half/2, 2),
			"another result":   roundedUp(t, weights, half+0x1p-23, 1),
		} {
			alike := 0.0
			for i := range first {
				if first[i] == other[i] {
					alike += 1 / float64(len(first))
				}
			}
			assert.InDelta(t, 0.5, alike, 0.03, "%v: %s", weights, name)
		}
	}
}

func TestCastStoresTheNearestValueOfEveryResult(t *testing.T) {
	for _, of := range []*rule.Rule{rules.Adam, rules.RMSprop} { // with fused kernels and without
		narrow := newSample(mixOf(of, f16, f16, rule.Cast), 1, wild, 1000)
		wide := newSample(mixOf(of, f32, f32, rule.Nearest), 1, wild, 1000)
		roles := batch.Slot(len(of.Slots))
		for role := range roles {
			for i := range 1000 {
				wide.set(role, i, narrow.value(&narrow.contents, role, i))
			}
		}
		got, exact := narrow.stepped(t, placement{}, oneThread), wide.stepped(t, placement{}, oneThread)
		for role := range roles {
			for i, x := range elementsOf[float32](exact[role]) {
				want := dtype.WidenHalf(dtype.NarrowHalf(x))
				require.InDelta(t, want, narrow.value(&got, role, i), 0, "%s: role %d, element %d", of.Name, role, i)
			}
		}
	}
}

func TestUnbiasedKeepsTheMeanOfASecondMomentThatUnderflows(t *testing.T) {
	const length, smallest = 1 << 13, 0x1p-24
	for rounding, want := range map[rule.Rounding]float64{rule.Stochastic: 1, rule.Unbiased: 0.25} {
		m := mixOf(rules.Adam, f16, f16, rounding)
		m.tune(map[string]float64{"beta2": 1 - 0.25/(gradScale*gradScale), "weight_decay": 0})
		got, mean := uniformSample(m, 1, math.Sqrt(smallest), length).stepped(t, placement{}, oneThread), 0.0
		for i := range length {
			mean += m.value(&got, secondSlot, i) / smallest / length
		}
		assert.InDelta(t, want, mean, 0.02, "%v", m)
	}
}

func TestEveryRoundingOfFloat32TakesThePlainKernel(t *testing.T) {
	for _, of := range rules.All() {
		for _, rounding := range roundings {
			assert.Equal(t, rule.Float32, of.Simplest(rule.Mix{Weights: f32, State: f32, Rounding: rounding}), of.Name)
		}
	}
}
