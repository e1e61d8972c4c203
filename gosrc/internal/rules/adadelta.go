package rules

import (
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rule"
)

// Adadelta is the rule of Zeiler (2012).
var Adadelta = register(rule.Rule{
	Name: "adadelta", Code: 17, Doc: "scales the gradient by the ratio of past updates to past gradients",
	Values: []rule.Value{
		learningRate(1),
		{Name: "rho", Default: 0.9, Range: upToOne},
		epsilon(1e-6),
		weightDecay,
		maximize,
	},
	// acc_delta feeds on itself, so rounding it in one direction would compound.
	Slots:   []rule.Slot{squareAvg, {Name: "acc_delta"}},
	Counter: true,
	Formula: rule.NewFormula(prepareAdadelta, adadeltaMayFlush, adadelta),
})

type adadeltaCoefficients[T any] struct {
	descent[T]
	Rho, Gain T // Gain is 1 - Rho
	Eps       T
	StepSize  T
}

func prepareAdadelta(s *rule.Step) adadeltaCoefficients[float64] {
	return adadeltaCoefficients[float64]{
		descent: newDescent(s, false),
		Rho:     s.Value("rho"), Gain: 1 - s.Value("rho"),
		Eps: s.Value("eps"), StepSize: s.Value("lr"),
	}
}

func adadeltaMayFlush(c *adadeltaCoefficients[float64]) bool {
	return hidesSubnormals(c.Eps) && ordinaryScales(c.GradScale, c.StepSize)
}

func adadelta(e rule.Element, c *adadeltaCoefficients[ir.F]) rule.Element {
	grad := decayedGrad(e, c.descent)
	e.Slots[0] = averageSquare(e.Slots[0], grad, c.Rho, c.Gain)
	delta := e.Slots[1].Add(c.Eps).Sqrt().Div(e.Slots[0].Add(c.Eps).Sqrt()).Mul(grad)
	e.Slots[1] = averageSquare(e.Slots[1], delta, c.Rho, c.Gain)
	e.Weight = e.Weight.Sub(delta.Mul(c.StepSize))
	return e
}
