package rules

import (
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rule"
)

// Touch is the benchmark's yardstick: Adam's memory traffic without its arithmetic.
var Touch = register(rule.Rule{
	Name: "touch", Code: rule.MaxCodes - 1, Doc: "reads four tensors, and writes three back unchanged",
	Slots:   []rule.Slot{expAvg, expAvgSq},
	Private: true,
	Formula: rule.NewFormula(
		func(*rule.Step) touchCoefficients[float64] { return touchCoefficients[float64]{} },
		func(*touchCoefficients[float64]) bool { return false },
		touch,
	),
})

type touchCoefficients[T any] struct{ Zero T }

func touch(e rule.Element, c *touchCoefficients[ir.F]) rule.Element {
	// A compiler cannot know that the gradient is never chosen, so it must keep every load and store.
	same := func(x ir.F) ir.F { return ir.If(c.Zero.IsNaN(), e.Grad, x) }
	e.Slots[0], e.Slots[1], e.Weight = same(e.Slots[0]), same(e.Slots[1]), same(e.Weight)
	return e
}
