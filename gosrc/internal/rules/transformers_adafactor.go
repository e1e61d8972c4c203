package rules

import (
	"math"

	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/rule"
)

// Adafactor as the transformers package has it. It adds its eps to each square, sizes its decay as it does its
// step, and may keep a mean of its steps. The last pass's slots come first.
var (
	_ = transformersAdafactor("", 41, Descent, squaredRows, squaredColumns)
	_ = transformersAdafactor("_momentum", 42, DescentMomentum, meanStep, squaredRows, squaredColumns)
	_ = transformersAdafactor("_vector", 43, AdafactorDescent, squaredGrads)
	_ = transformersAdafactor("_vector_momentum", 44, AdafactorDescentMomentum, squaredGrads, meanStep)

	squaredRows    = rule.Slot{Name: "exp_avg_sq_row", Quantity: dtype.SecondMoment, Wide: true, Reduced: -1, Squeezed: true}
	squaredColumns = rule.Slot{Name: "exp_avg_sq_col", Quantity: dtype.SecondMoment, Wide: true, Reduced: -2, Squeezed: true}
	squaredGrads   = rule.Slot{Name: "exp_avg_sq", Quantity: dtype.SecondMoment}
)

func transformersAdafactor(suffix string, code int32, last *rule.Rule, slots ...rule.Slot) *rule.Rule {
	values := []rule.Value{
		learningRate(0),
		{Name: "eps1", Default: 1e-30, Range: rule.NotNegative},
		{Name: "eps2", Default: 1e-3, Range: rule.NotNegative},
		{Name: "clip_threshold", Default: 1, Range: rule.Range{High: math.Inf(1), LowOpen: true, Want: "above 0"}},
		{Name: "decay_rate", Default: -0.8, Range: notPositive},
		weightDecay,
		{Name: "scale_parameter", Default: 1, Range: rule.Flag},
		{Name: "relative_step", Default: 1, Range: rule.Flag},
		{Name: "warmup_init", Range: rule.Flag},
	}
	if last.Index(stepBeta.Name) >= 0 {
		values = append(values, stepBeta)
	}
	return register(rule.Rule{
		Name: "transformers_adafactor" + suffix, Code: code, Doc: "Adafactor with the arguments of transformers",
		Values: values, Slots: slots, Scalars: []rule.Scalar{{Name: "RMS", Output: true}},
		Counter: true, Private: true, Reduces: true,
		Formula: adafactorFormula(prepareTransformersAdafactor),
		LastPass: func(h *rule.Hyper, c *rule.Coefficients, sums rule.Sums) rule.Hyper {
			return finishTransformersAdafactor(last, h, AdafactorStep(c), sums)
		},
	})
}

func prepareTransformersAdafactor(s *rule.Step) AdafactorCoefficients[float64] {
	c := AdafactorCoefficients[float64]{
		GradScale: s.GradScale, Gain: power(s.Number, s.Value("decay_rate")), Offset: s.Value("eps1"), Rate: s.Value("lr"),
	}
	if s.Flag("relative_step") {
		highest := 1e-2
		if s.Flag("warmup_init") {
			highest = 1e-6 * s.Number
		}
		c.Rate = min(highest, 1/math.Sqrt(s.Number))
	}
	return c
}

func finishTransformersAdafactor(last *rule.Rule, h *rule.Hyper, c AdafactorCoefficients[float64], sums rule.Sums) rule.Hyper {
	size := c.Rate
	if h.Flag("scale_parameter") {
		size *= larger(h.Value("eps2"), sums.WeightsRMS())
	}
	// Unlike torch's, a NaN among the directions spoils them all.
	hyper := lastPass(last, c, size/max(1, sums.DirectionsOver(h.Value("clip_threshold"))))
	hyper.Set("lr", size)
	hyper.Set("weight_decay", h.Value("weight_decay"))
	if last.Index(stepBeta.Name) >= 0 {
		hyper.Set(stepBeta.Name, h.Value(stepBeta.Name))
	}
	return hyper
}
