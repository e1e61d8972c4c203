package rules

import (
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

var stepSize = rule.Value{Name: "step_size", Default: 1e-3, Range: rule.Finite}

type descentCoefficients[T any] struct{ Decay, StepSize T }

func prepareDescent(s *rule.Step) descentCoefficients[float64] {
	decay := 1 - float64(s.Value("lr")*s.Value("weight_decay"))
	return descentCoefficients[float64]{Decay: decay, StepSize: s.Value("step_size")}
}

// DescentStep reads the float32 coefficients of one of Descent's steps.
func DescentStep(c *rule.Coefficients) (decay, stepSize float32) { return c.Single[0], c.Single[1] }

func descendAlong(e rule.Element, c *descentCoefficients[ir.F]) rule.Element {
	e.Weight = e.Weight.Mul(c.Decay).Sub(e.Grad.Mul(c.StepSize))
	return e
}
