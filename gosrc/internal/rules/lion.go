package rules

import (
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rule"
)

// Lion is the rule of Chen and others, "Symbolic Discovery of Optimization Algorithms" (2023).
var Lion = register(rule.Rule{
	Name: "lion", Code: 6, Doc: "steps by the sign of an average of the gradients",
	Values: []rule.Value{
		learningRate(1e-4),
		{Name: "beta1", Default: 0.9, Range: lionBetas},
		{Name: "beta2", Default: 0.99, Range: lionBetas},
		weightDecay,
		maximize,
	},
	Slots: []rule.Slot{expAvg},
	Int8:  true, Lazy: true,
	// A subnormal average still has a sign, and so moves its weight by a whole step.
	Formula: rule.NewFormula(prepareLion, neverFlush, lion),
})

var lionBetas = rule.Range{Low: 0, High: 1, Want: "in [0, 1]"}

type lionCoefficients[T any] struct {
	descent[T]
	Beta1, Gain1 T // a gain is 1 - beta
	Beta2, Gain2 T
	StepSize     T
}

func prepareLion(s *rule.Step) lionCoefficients[float64] {
	beta1, beta2 := s.Value("beta1"), s.Value("beta2")
	return lionCoefficients[float64]{
		descent: newDescent(s, true),
		Beta1:   beta1, Gain1: 1 - beta1, Beta2: beta2, Gain2: 1 - beta2,
		StepSize: s.Value("lr"),
	}
}

func lion(e rule.Element, c *lionCoefficients[ir.F]) rule.Element {
	return lionWith(e, c, func(blend ir.F) ir.F {
		zero := ir.Num(0)
		return ir.If(zero.Less(blend), c.StepSize, ir.If(blend.Less(zero), zero.Sub(c.StepSize), zero))
	})
}

// lionWith takes the function that gives the step's size the sign of the blended gradient.
func lionWith(e rule.Element, c *lionCoefficients[ir.F], signed func(blend ir.F) ir.F) rule.Element {
	grad := e.Grad.Mul(c.GradScale)
	e.Weight = descend(e, c.descent, signed(average(e.Slots[0], grad, c.Beta1, c.Gain1)))
	e.Slots[0] = average(e.Slots[0], grad, c.Beta2, c.Gain2)
	return e
}
