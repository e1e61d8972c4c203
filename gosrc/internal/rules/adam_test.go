package rules

import (
	"math"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"goptim/gosrc/internal/rule"
)

func adamWith(values map[string]float64) *rule.Hyper {
	h := Adam.Defaults()
	for name, value := range values {
		h.Set(name, value)
	}
	return &h
}

func prepared(h *rule.Hyper, step, gradScale float64) *rule.Coefficients {
	c := new(rule.Coefficients)
	h.Rule.Formula.Prepare(&rule.Step{Hyper: h, Number: step, GradScale: gradScale}, c)
	return c
}

func TestValidateNamesWhatIsOutOfRange(t *testing.T) {
	belowOne, nonFinite := math.Nextafter(1, 0), []float64{math.NaN(), math.Inf(1), math.Inf(-1), 1e39}
	for name, c := range map[string]struct{ good, bad []float64 }{
		"lr":           {[]float64{0, -1, 1e38}, nonFinite},
		"beta1":        {[]float64{0, belowOne}, append(nonFinite, 1, -1e-300)},
		"beta2":        {[]float64{0, belowOne}, append(nonFinite, 1, -1e-300)},
		"eps":          {[]float64{0, 1e38}, append(nonFinite, -1e-300)},
		"weight_decay": {[]float64{0, 1e38}, append(nonFinite, -1e-300)},
		"maximize":     {[]float64{0, 1}, append(nonFinite, 0.5, 2, -1)},
	} {
		for _, x := range c.good {
			assert.NoError(t, adamWith(map[string]float64{name: x}).Validate(), "%s %v", name, x)
		}
		for _, x := range c.bad {
			var bad *rule.RangeError
			require.ErrorAs(t, adamWith(map[string]float64{name: x}).Validate(), &bad, "%s %v", name, x)
			assert.Equal(t, name, bad.Name)
		}
	}
	for _, rounding := range []rule.Rounding{-1, rule.RoundingCount} {
		h := Adam.Defaults()
		h.Rounding = rounding
		assert.ErrorContains(t, h.Validate(), "rounding is")
	}
}

func TestARuleThatReadsNoWeightRefusesDecay(t *testing.T) {
	h := AdamaxUpdate.Defaults()
	assert.NoError(t, h.Validate())
	h.Set("weight_decay", 0.25)
	assert.EqualError(t, h.Validate(), "weight_decay is 0.25, but must be 0 for a rule that reads no weight")
}

func TestCoefficientsOfEachOption(t *testing.T) {
	h := adamWith(map[string]float64{"lr": 0.5, "beta1": 0.5, "beta2": 0.75, "weight_decay": 0.25, "bias_correction": 0})
	at := func(step float64) adamCoefficients[float64] {
		return *(*adamCoefficients[float64])(unsafe.Pointer(&prepared(h, step, 3).Double))
	}
	want := adamCoefficients[float64]{
		descent: descent[float64]{GradScale: 3, L2: 0.25, Decay: 1},
		Beta1:   0.5, Gain1: 0.5, Beta2: 0.75, Gain2: 0.25, RootCorrection2: 1, Eps: 1e-8, StepSize: 0.5,
	}
	assert.Equal(t, want, at(1))
	assert.True(t, prepared(h, 1, 3).Rare)

	for _, flag := range []string{"maximize", "decoupled_weight_decay", "bias_correction"} {
		h.Set(flag, 1)
	}
	want.descent = descent[float64]{GradScale: -3, L2: 0, Decay: 0.875}
	assert.Equal(t, want, at(1<<52), "the correction fades")
	want.StepSize, want.RootCorrection2 = 1, 2
	assert.Equal(t, want, at(1))
	assert.Equal(t, []float32{-3, 0, 0.875, 0.5, 0.5, 0.75, 0.25, 2, 1e-8, 1}, prepared(h, 1, 3).Single[:10])
	assert.False(t, prepared(h, 1, 3).Rare)
}

func TestAGainIsTakenBeforeItsBetaIsRounded(t *testing.T) {
	narrowed := (*adamCoefficients[float32])(unsafe.Pointer(&prepared(adamWith(nil), 1, 1).Single))
	assert.Equal(t, []float32{0.1, 0.001}, []float32{narrowed.Gain1, narrowed.Gain2})
}

func TestSubnormalsAreFlushedOnlyWhereTheyCannotMatter(t *testing.T) {
	mayFlush := func(eps, lr, gradScale float64) bool {
		return prepared(adamWith(map[string]float64{"eps": eps, "lr": lr}), 1, gradScale).MayFlush
	}
	assert.True(t, mayFlush(1e-8, 1e-3, 1))
	assert.True(t, mayFlush(1e-12, -1e-3, -1.0/65536))
	assert.False(t, mayFlush(1e-13, 1e-3, 1))
	assert.False(t, mayFlush(1e-8, 0, 1))
	assert.False(t, mayFlush(1e-8, 1e-3, 1e-40))
	assert.False(t, mayFlush(1e-8, 1e-3, 1e20))
}
