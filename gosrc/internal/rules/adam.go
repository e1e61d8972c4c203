package rules

import (
	"math"
	"slices"

	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rule"
)

// Adam is the rule of Kingma and Ba (2015) and, with decoupled decay, AdamW (Loshchilov and Hutter, 2019).
var Adam = register(rule.Rule{
	Name: "adam", Code: 0, Doc: "AdamW when decoupled_weight_decay is set",
	Values:  adamValues(1e-3, weightDecay),
	Slots:   []rule.Slot{expAvg, expAvgSq},
	Counter: true, Int8: true, Lazy: true,
	Fused: slices.Concat(narrowMixes, []rule.Mix{
		int8Mix,
		{Weights: dtype.BFloat16, State: dtype.Int8, Rounding: rule.Stochastic},
		{Weights: dtype.BFloat16, State: dtype.Int8, Rounding: rule.Compensated},
		{Weights: dtype.BFloat16, State: dtype.BFloat16, Rounding: rule.Compensated},
	}),
	Formula: rule.NewFormula(prepareAdam, adamMayFlush, adam),
})

// AMSGrad is the rule of Reddi, Kale and Kumar (2018).
var AMSGrad = register(rule.Rule{
	Name: "amsgrad", Code: 1, Doc: "Adam that divides by the largest second moment so far",
	Values:  adamValues(1e-3, weightDecay),
	Slots:   []rule.Slot{expAvg, expAvgSq, {Name: "max_exp_avg_sq", Quantity: dtype.SecondMoment, SharesNoise: true}},
	Counter: true, Int8: true, Lazy: true,
	Fused:   narrowMixes,
	Formula: rule.NewFormula(prepareAdam, adamMayFlush, amsgrad),
})

var (
	expAvg   = rule.Slot{Name: "exp_avg", Quantity: dtype.FirstMoment}
	expAvgSq = rule.Slot{Name: "exp_avg_sq", Quantity: dtype.SecondMoment}
)

// momentValues are the hyperparameters that Adam shares with its relatives, and then their own.
func momentValues(lr float64, decay rule.Value, more ...rule.Value) []rule.Value {
	return append([]rule.Value{
		learningRate(lr),
		{Name: "beta1", Default: 0.9, Range: rule.BelowOne},
		{Name: "beta2", Default: 0.999, Range: rule.BelowOne},
		epsilon(1e-8),
		decay,
		decoupled,
		maximize,
	}, more...)
}

func adamValues(lr float64, decay rule.Value) []rule.Value {
	return momentValues(lr, decay, rule.Value{Name: "bias_correction", Default: 1, Range: rule.Flag})
}

type adamCoefficients[T any] struct {
	descent[T]
	Beta1, Gain1    T // a gain is 1 - beta
	Beta2, Gain2    T
	RootCorrection2 T // 1 / sqrt(1 - Beta2^step)
	Eps             T
	StepSize        T // lr / (1 - Beta1^step)
}

func uncorrectedAdam(s *rule.Step) adamCoefficients[float64] {
	beta1, beta2 := s.Value("beta1"), s.Value("beta2")
	return adamCoefficients[float64]{
		descent: newDescent(s, s.Flag("decoupled_weight_decay")),
		Beta1:   beta1, Gain1: 1 - beta1, Beta2: beta2, Gain2: 1 - beta2,
		RootCorrection2: 1, Eps: s.Value("eps"), StepSize: s.Value("lr"),
	}
}

func prepareAdam(s *rule.Step) adamCoefficients[float64] {
	c := uncorrectedAdam(s)
	if s.Flag("bias_correction") {
		c.StepSize /= 1 - math.Pow(c.Beta1, s.Number)
		c.RootCorrection2 = 1 / math.Sqrt(1-math.Pow(c.Beta2, s.Number))
	}
	return c
}

func adamMayFlush(c *adamCoefficients[float64]) bool {
	return hidesSubnormals(c.Eps) && ordinaryScales(c.GradScale, c.StepSize)
}

func adam(e rule.Element, c *adamCoefficients[ir.F]) rule.Element {
	e = adamMoments(e, c)
	e.Weight = descend(e, c.descent, adamUpdate(e.Slots[0], e.Slots[1], c))
	return e
}

func amsgrad(e rule.Element, c *adamCoefficients[ir.F]) rule.Element {
	e = adamMoments(e, c)
	e.Slots[2] = maximum(e.Slots[2], e.Slots[1])
	e.Weight = descend(e, c.descent, adamUpdate(e.Slots[0], e.Slots[2], c))
	return e
}

func adamMoments(e rule.Element, c *adamCoefficients[ir.F]) rule.Element {
	grad := decayedGrad(e, c.descent)
	e.Slots[1] = averageSquare(e.Slots[1], grad, c.Beta2, c.Gain2)
	e.Slots[0] = average(e.Slots[0], grad, c.Beta1, c.Gain1)
	return e
}

func adamUpdate(first, second ir.F, c *adamCoefficients[ir.F]) ir.F {
	denominator := second.Sqrt().Mul(c.RootCorrection2).Add(c.Eps)
	return first.Mul(c.StepSize).Div(denominator)
}
