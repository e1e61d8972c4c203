package rules

import (
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rule"
)

// Descent is the last pass of a rule that is not element-wise. Its gradient is the direction that the earlier
// passes found.
var Descent = register(rule.Rule{
	Name: "descent", Code: 50, Doc: "decays the weight, and moves it against a direction",
	Values:  []rule.Value{learningRate(1e-3), weightDecay, stepSize},
	Private: true,
	Formula: rule.NewFormula(prepareDescent, neverFlush[descentCoefficients[float64]], descendAlong),
})

// DescentMomentum is Descent by a mean of its steps.
var DescentMomentum = register(rule.Rule{
	Name: "descent_momentum", Code: 45, Doc: "decays the weight, and moves it by a mean of the steps against a direction",
	Values:  []rule.Value{learningRate(1e-3), weightDecay, stepSize, stepBeta},
	Slots:   []rule.Slot{meanStep},
	Private: true,
	Formula: rule.NewFormula(prepareMeanStep, neverFlush[meanStepCoefficients[float64]],
		func(e rule.Element, c *meanStepCoefficients[ir.F]) rule.Element { return descendByMean(e, 0, c) }),
})

var (
	stepSize = rule.Value{Name: "step_size", Default: 1e-3, Range: rule.Finite}
	stepBeta = rule.Value{Name: "beta1", Default: 0.9, Range: upToOne}
	meanStep = rule.Slot{Name: "exp_avg", Quantity: dtype.FirstMoment}
)

type descentCoefficients[T any] struct{ Decay, StepSize T }

func prepareDescent(s *rule.Step) descentCoefficients[float64] {
	decay := 1 - float64(s.Value("lr")*s.Value("weight_decay"))
	return descentCoefficients[float64]{Decay: decay, StepSize: s.Value("step_size")}
}

// DescentStep reads the coefficients of one of Descent's steps.
func DescentStep(c *rule.Coefficients) (decay, stepSize float64) { return c.Double[0], c.Double[1] }

func descendAlong(e rule.Element, c *descentCoefficients[ir.F]) rule.Element {
	e.Weight = e.Weight.Mul(c.Decay).Sub(e.Grad.Mul(c.StepSize))
	return e
}

type meanStepCoefficients[T any] struct{ Decay, StepBeta, StepGain T }

func prepareMeanStep(s *rule.Step) meanStepCoefficients[float64] {
	plain, beta := prepareDescent(s), s.Value("beta1")
	return meanStepCoefficients[float64]{Decay: plain.Decay, StepBeta: beta, StepGain: (1 - beta) * plain.StepSize}
}

func descendByMean(e rule.Element, slot int, c *meanStepCoefficients[ir.F]) rule.Element {
	e.Slots[slot] = average(e.Slots[slot], e.Grad, c.StepBeta, c.StepGain)
	e.Weight = e.Weight.Mul(c.Decay).Sub(e.Slots[slot])
	return e
}
