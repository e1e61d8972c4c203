package rules

import (
	"math"

	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rule"
)

// SparseAdam is Adam as section 2 of Kingma and Ba (2015) reorders it, which is how torch's SparseAdam computes it.
var SparseAdam = register(rule.Rule{
	Name: "sparse_adam", Code: 40, Doc: "Adam that adds eps before the bias correction, and has no weight decay",
	Values: []rule.Value{
		learningRate(1e-3),
		{Name: "beta1", Default: 0.9, Range: rule.BelowOne},
		{Name: "beta2", Default: 0.999, Range: rule.BelowOne},
		{Name: "eps", Default: 1e-8, Range: rule.NotNegative},
		maximize,
	},
	Slots:   []rule.Slot{expAvg, expAvgSq},
	Counter: true, Int8: true, Lazy: true,
	Formula: rule.NewFormula(prepareSparseAdam, sparseAdamMayFlush, sparseAdam),
})

type sparseAdamCoefficients[T any] struct {
	GradScale    T
	Beta1, Gain1 T // a gain is 1 - beta
	Beta2, Gain2 T
	Eps          T
	StepSize     T // lr * sqrt(1 - Beta2^step) / (1 - Beta1^step)
}

func prepareSparseAdam(s *rule.Step) sparseAdamCoefficients[float64] {
	beta1, beta2 := s.Value("beta1"), s.Value("beta2")
	c := sparseAdamCoefficients[float64]{
		GradScale: s.GradScale, Beta1: beta1, Gain1: 1 - beta1, Beta2: beta2, Gain2: 1 - beta2, Eps: s.Value("eps"),
		StepSize: s.Value("lr") * math.Sqrt(1-math.Pow(beta2, s.Number)) / (1 - math.Pow(beta1, s.Number)),
	}
	if s.Flag("maximize") {
		c.GradScale = -s.GradScale
	}
	return c
}

func sparseAdamMayFlush(c *sparseAdamCoefficients[float64]) bool {
	return hidesSubnormals(c.Eps) && ordinaryScales(c.GradScale, c.StepSize)
}

func sparseAdam(e rule.Element, c *sparseAdamCoefficients[ir.F]) rule.Element {
	grad := e.Grad.Mul(c.GradScale)
	e.Slots[1] = averageSquare(e.Slots[1], grad, c.Beta2, c.Gain2)
	e.Slots[0] = average(e.Slots[0], grad, c.Beta1, c.Gain1)
	e.Weight = e.Weight.Sub(e.Slots[0].Mul(c.StepSize).Div(e.Slots[1].Sqrt().Add(c.Eps)))
	return e
}
