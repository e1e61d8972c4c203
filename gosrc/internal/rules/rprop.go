package rules

import (
	"math"

	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rule"
)

// Rprop is the resilient backpropagation of Riedmiller and Braun (1993), without backtracking.
var Rprop = register(rule.Rule{
	Name: "rprop", Code: 19, Doc: "gives each weight a step size, which grows while its gradient keeps its sign",
	Values: []rule.Value{
		learningRate(1e-2),
		{Name: "eta_minus", Default: 0.5, Range: rule.Range{High: 1, LowOpen: true, HighOpen: true, Want: "in (0, 1)"}},
		{Name: "eta_plus", Default: 1.2, Range: rule.Range{
			Low: 1, High: math.MaxFloat32, LowOpen: true, HighOpen: true, Want: "finite and above 1",
		}},
		{Name: "step_size_min", Default: 1e-6, Range: rule.NotNegative},
		{Name: "step_size_max", Default: 50, Range: rule.Range{High: math.Inf(1), Want: "0 or more"}},
		maximize,
	},
	// A step size that rounded to zero could never grow again.
	Slots:   []rule.Slot{{Name: "prev"}, {Name: "step_size", Quantity: dtype.SecondMoment, Start: rule.Start{From: "lr"}}},
	Counter: true,
	Formula: rule.NewFormula(prepareRprop, neverFlush[rpropCoefficients[float64]], rprop),
})

type rpropCoefficients[T any] struct {
	GradScale         T // so prev holds the unscaled gradient, and survives a change of the loss scale
	Shrink, Grow      T
	Smallest, Largest T
}

func prepareRprop(s *rule.Step) rpropCoefficients[float64] {
	c := rpropCoefficients[float64]{
		GradScale: s.GradScale,
		Shrink:    s.Value("eta_minus"), Grow: s.Value("eta_plus"),
		Smallest: s.Value("step_size_min"), Largest: s.Value("step_size_max"),
	}
	if s.Flag("maximize") {
		c.GradScale = -s.GradScale
	}
	return c
}

func rprop(e rule.Element, c *rpropCoefficients[ir.F]) rule.Element {
	zero := ir.Num(0)
	grad := e.Grad.Mul(c.GradScale)
	agreement := grad.Mul(e.Slots[0])
	factor := ir.If(agreement.Less(zero), c.Shrink, ir.If(zero.Less(agreement), c.Grow, ir.Num(1)))
	size := c.Largest.Min(c.Smallest.Max(e.Slots[1].Mul(factor)))
	// After a change of sign the weight rests for a step.
	grad = ir.If(agreement.Less(zero), zero, grad)
	e.Weight = e.Weight.Sub(ir.If(grad.Less(zero), zero.Sub(size), ir.If(zero.Less(grad), size, zero)))
	e.Slots[0], e.Slots[1] = grad, size
	return e
}
