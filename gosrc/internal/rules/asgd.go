package rules

import (
	"math"

	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rule"
)

// ASGD is the averaged SGD of Polyak and Juditsky (1992).
var ASGD = register(rule.Rule{
	Name: "asgd", Code: 18, Doc: "SGD that keeps the average of its weights in `ax`",
	Values: []rule.Value{
		learningRate(1e-2),
		{Name: "lambd", Default: 1e-4, Range: rule.NotNegative},
		{Name: "alpha", Default: 0.75, Range: rule.NotNegative},
		{Name: "t0", Default: 1e6, Range: rule.Range{Low: -math.MaxFloat64, High: math.Inf(1), Want: "finite or +Inf"}},
		weightDecay,
		maximize,
	},
	Slots:   []rule.Slot{{Name: "ax"}},
	Scalars: []rule.Scalar{{Name: "eta", Start: rule.Start{From: "lr"}}, {Name: "mu", Start: rule.Start{Number: 1}}},
	Counter: true,
	Fused:   []rule.Mix{{Weights: dtype.BFloat16, State: dtype.BFloat16, Rounding: rule.Nearest}},
	Formula: rule.NewFormula(prepareASGD, neverFlush[asgdCoefficients[float64]], asgd),
})

type asgdCoefficients[T any] struct {
	descent[T]
	Eta T // the step size
	Mu  T // the new weight's share of the average
}

// prepareASGD steps with the scalars that the last step left, as torch does, so a new lr acts one step late.
func prepareASGD(s *rule.Step) asgdCoefficients[float64] {
	lr, lambd := s.Value("lr"), s.Value("lambd")
	c := asgdCoefficients[float64]{descent: newDescent(s, false), Eta: s.Scalars[0], Mu: s.Scalars[1]}
	c.Decay = 1 - float64(lambd*c.Eta)
	s.Scalars[0] = lr / power(1+float64(lambd*lr*s.Number), s.Value("alpha"))
	s.Scalars[1] = 1 / max(1, s.Number-s.Value("t0"))
	return c
}

func asgd(e rule.Element, c *asgdCoefficients[ir.F]) rule.Element {
	e.Weight = descend(e, c.descent, decayedGrad(e, c.descent).Mul(c.Eta))
	mean := e.Slots[0].Add(e.Weight.Sub(e.Slots[0]).Mul(c.Mu))
	e.Slots[0] = ir.If(c.Mu.Equal(ir.Num(1)), e.Weight, mean)
	return e
}
