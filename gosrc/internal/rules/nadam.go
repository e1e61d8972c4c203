package rules

import (
	"math"

	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rule"
)

// NAdam is Adam with Nesterov's momentum (Dozat, 2016).
var NAdam = register(rule.Rule{
	Name: "nadam", Code: 15, Doc: "Adam with Nesterov's momentum",
	Values:  momentValues(2e-3, weightDecay, rule.Value{Name: "momentum_decay", Default: 4e-3, Range: rule.NotNegative}),
	Slots:   []rule.Slot{expAvg, expAvgSq},
	Scalars: []rule.Scalar{{Name: "mu_product", Start: rule.Start{Number: 1}}},
	Counter: true, Int8: true, Lazy: true,
	Formula: rule.NewFormula(prepareNAdam, nadamMayFlush, nadam),
})

type nadamCoefficients[T any] struct {
	adamCoefficients[T]   // whose StepSize multiplies the first moment
	GradStepSize        T // multiplies the gradient
}

func prepareNAdam(s *rule.Step) nadamCoefficients[float64] {
	momentumAt := func(step float64) float64 {
		return s.Value("beta1") * (1 - float64(0.5*power(0.96, step*s.Value("momentum_decay"))))
	}
	now, next := momentumAt(s.Number), momentumAt(s.Number+1)
	product := s.AsStored(0, s.Scalars[0]*s.AsStored(0, now))
	s.Scalars[0] = product

	c := nadamCoefficients[float64]{adamCoefficients: uncorrectedAdam(s)}
	c.RootCorrection2 = 1 / math.Sqrt(1-math.Pow(c.Beta2, s.Number))
	c.GradStepSize = s.Value("lr") * (1 - float64(now)) / (1 - product)
	c.StepSize = s.Value("lr") * next / (1 - float64(product*next))
	return c
}

func nadamMayFlush(c *nadamCoefficients[float64]) bool {
	return hidesSubnormals(c.Eps) && ordinaryScales(c.GradScale, c.GradStepSize)
}

func nadam(e rule.Element, c *nadamCoefficients[ir.F]) rule.Element {
	grad := decayedGrad(e, c.descent)
	e.Slots[0] = average(e.Slots[0], grad, c.Beta1, c.Gain1)
	e.Slots[1] = averageSquare(e.Slots[1], grad, c.Beta2, c.Gain2)
	ahead := grad.Mul(c.GradStepSize).Add(e.Slots[0].Mul(c.StepSize))
	denominator := e.Slots[1].Sqrt().Mul(c.RootCorrection2).Add(c.Eps)
	e.Weight = descend(e, c.descent, ahead.Div(denominator))
	return e
}
