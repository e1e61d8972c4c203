package rules

import (
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rule"
)

// Adagrad is the rule of Duchi, Hazan and Singer (2011).
var Adagrad = register(rule.Rule{
	Name: "adagrad", Code: 10, Doc: "divides by the root of the sum of all squared gradients",
	Values: []rule.Value{
		learningRate(1e-2),
		{Name: "lr_decay", Range: rule.NotNegative},
		weightDecay,
		{Name: "initial_accumulator_value", Range: rule.NotNegative},
		epsilon(1e-10),
		maximize,
	},
	Slots:   []rule.Slot{{Name: "sum", Quantity: dtype.SecondMoment, Start: rule.Start{From: "initial_accumulator_value"}}},
	Counter: true, Int8: true, Lazy: true,
	Fused:   torchsMixes,
	Formula: rule.NewFormula(prepareAdagrad, adagradMayFlush, adagrad),
})

type adagradCoefficients[T any] struct {
	descent[T]
	Eps      T
	StepSize T // lr, decayed
}

func prepareAdagrad(s *rule.Step) adagradCoefficients[float64] {
	return adagradCoefficients[float64]{
		descent:  newDescent(s, false),
		Eps:      s.Value("eps"),
		StepSize: s.Value("lr") / (1 + float64((s.Number-1)*s.Value("lr_decay"))),
	}
}

func adagradMayFlush(c *adagradCoefficients[float64]) bool {
	return hidesSubnormals(c.Eps) && ordinaryScales(c.GradScale, c.StepSize)
}

func adagrad(e rule.Element, c *adagradCoefficients[ir.F]) rule.Element {
	grad := decayedGrad(e, c.descent)
	sum := e.Slots[0].Add(grad.Mul(grad))
	e.Slots[0] = sum
	e.Weight = e.Weight.Sub(grad.Mul(c.StepSize).Div(sum.Sqrt().Add(c.Eps)))
	return e
}
