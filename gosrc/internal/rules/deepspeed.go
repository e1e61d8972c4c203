package rules

// The forms that DeepSpeed's CPU ops have, and no rule of ours.

import (
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rule"
)

// AdamWithCopy also writes the new weights to a third slot, which it never reads.
var AdamWithCopy = register(rule.Rule{
	Name: "adam_with_copy", Code: 55, Doc: "Adam that also stores its weights in another type",
	Values: adamValues(1e-3, weightDecay),
	Slots: []rule.Slot{
		{Name: "exp_avg", Quantity: dtype.FirstMoment, Wide: true},
		{Name: "exp_avg_sq", Quantity: dtype.SecondMoment, Wide: true},
		{Name: "params_copy", Quantity: dtype.Plain},
	},
	Counter: true, Private: true,
	Fused:   []rule.Mix{{Weights: dtype.Float32, State: dtype.BFloat16, Rounding: rule.Nearest}},
	Formula: rule.NewFormula(prepareAdam, adamMayFlush, adamWithCopy),
})

// LionBySignBit takes the sign bit for the sign, and so moves a weight whose update is zero.
var LionBySignBit = register(rule.Rule{
	Name: "lion_by_sign_bit", Code: 56, Doc: "Lion for which zero has a sign",
	Values:  Lion.Values,
	Slots:   Lion.Slots,
	Private: true,
	Formula: rule.NewFormula(prepareLion, neverFlush, lionBySignBit),
})

func adamWithCopy(e rule.Element, c *adamCoefficients[ir.F]) rule.Element {
	e = adam(e, c)
	e.Slots[2] = e.Weight
	return e
}

func lionBySignBit(e rule.Element, c *lionCoefficients[ir.F]) rule.Element {
	return lionWith(e, c, func(blend ir.F) ir.F {
		zero := ir.Num(0)
		signed := ir.If(blend.Equal(zero), ir.Num(1).Div(blend), blend) // the inverse of -0 is negative
		return ir.If(signed.Less(zero), zero.Sub(c.StepSize), c.StepSize)
	})
}
