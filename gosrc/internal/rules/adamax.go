package rules

import (
	"slices"

	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rule"
)

// Adamax is the variant of Adam in section 7 of Kingma and Ba (2015).
var Adamax = register(rule.Rule{
	Name: "adamax", Code: 2, Doc: "Adam that divides by an infinity norm",
	Values:  adamValues(2e-3, weightDecay),
	Slots:   adamaxSlots,
	Counter: true, Int8: true, Lazy: true,
	Fused:   slices.Concat(narrowMixes, []rule.Mix{int8Mix}),
	Formula: rule.NewFormula(prepareAdam, adamMayFlush, adamax),
})

// AdamaxUpdate leaves it to the caller to apply Adamax's update.
var AdamaxUpdate = register(rule.Rule{
	Name: "adamax_update", Code: 3, Doc: "writes the amount to subtract to `weight`, and never reads it",
	Values:  adamValues(2e-3, rule.Value{Name: "weight_decay", Range: rule.Range{Want: "0 for a rule that reads no weight"}}),
	Slots:   adamaxSlots,
	Counter: true, Int8: true,
	Output:  "out",
	Formula: rule.NewFormula(prepareAdam, adamMayFlush, adamaxUpdate),
})

var adamaxSlots = []rule.Slot{expAvg, {Name: "exp_inf", Quantity: dtype.SecondMoment}}

func adamax(e rule.Element, c *adamCoefficients[ir.F]) rule.Element {
	e, update := adamaxMoments(e, decayedGrad(e, c.descent), c)
	e.Weight = descend(e, c.descent, update)
	return e
}

func adamaxUpdate(e rule.Element, c *adamCoefficients[ir.F]) rule.Element {
	e, update := adamaxMoments(e, e.Grad.Mul(c.GradScale), c)
	e.Weight = update
	return e
}

func adamaxMoments(e rule.Element, grad ir.F, c *adamCoefficients[ir.F]) (rule.Element, ir.F) {
	norm := maximum(e.Slots[1].Mul(c.Beta2), grad.Abs().Add(c.Eps))
	mean := average(e.Slots[0], grad, c.Beta1, c.Gain1)
	e.Slots[0], e.Slots[1] = mean, norm
	// With eps 0 the norm of zero gradients is 0, and the weight stays where it is.
	zero := ir.Num(0)
	return e, ir.If(norm.Equal(zero), zero, mean.Mul(c.StepSize).Div(norm))
}
