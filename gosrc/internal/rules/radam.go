package rules

import (
	"math"

	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rule"
)

// RAdam is the rectified Adam of Liu et al. (2020).
var RAdam = register(rule.Rule{
	Name: "radam", Code: 16, Doc: "Adam that trusts the second moment only as its variance falls",
	Values:  momentValues(1e-3, weightDecay),
	Slots:   []rule.Slot{expAvg, expAvgSq},
	Counter: true, Int8: true, Lazy: true,
	Formula: rule.NewFormula(prepareRAdam, radamMayFlush, radam),
})

type radamCoefficients[T any] struct {
	adamCoefficients[T]   // whose StepSize holds both corrections and the rectification
	Adaptive            T // 0 in the first steps, which are SGD with momentum
}

func prepareRAdam(s *rule.Step) radamCoefficients[float64] {
	c := radamCoefficients[float64]{adamCoefficients: uncorrectedAdam(s)}
	c.StepSize /= 1 - math.Pow(c.Beta1, s.Number)

	// The length of the plain average that the second moment resembles: in the limit, and now.
	forgotten := math.Pow(c.Beta2, s.Number)
	limit := 2/(1-c.Beta2) - 1
	length := limit - 2*s.Number*forgotten/(1-forgotten)
	if length > 5 {
		rectification := math.Sqrt((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length))
		c.StepSize *= rectification * math.Sqrt(1-forgotten)
		c.Adaptive = 1
	}
	return c
}

func radamMayFlush(c *radamCoefficients[float64]) bool {
	return adamMayFlush(&c.adamCoefficients)
}

func radam(e rule.Element, c *radamCoefficients[ir.F]) rule.Element {
	e = adamMoments(e, &c.adamCoefficients)
	denominator := ir.If(c.Adaptive.Equal(ir.Num(0)), ir.Num(1), e.Slots[1].Sqrt().Add(c.Eps))
	e.Weight = descend(e, c.descent, e.Slots[0].Mul(c.StepSize).Div(denominator))
	return e
}
