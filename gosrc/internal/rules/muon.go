package rules

import (
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rule"
)

// Muon is the first pass of the rule of Jordan and others (2024). The caller orthogonalises what it writes, and
// passes that to Descent. It declares lr and weight_decay so that they are checked before anything is written.
var Muon = register(rule.Rule{
	Name: "muon", Code: 51, Doc: "advances the momentum, and writes the matrix to orthogonalise",
	Values: []rule.Value{
		learningRate(1e-3),
		weightDecay,
		{Name: "momentum", Default: 0.95, Range: rule.NotNegative},
		{Name: "nesterov", Default: 1, Range: rule.Flag},
	},
	Slots:   []rule.Slot{{Name: "momentum_buffer", Quantity: dtype.FirstMoment}},
	Private: true, Partial: true,
	Output:  "the weight",
	Formula: rule.NewFormula(prepareMuon, neverFlush[muonCoefficients[float64]], muon),
})

type muonCoefficients[T any] struct{ GradScale, Momentum, Gain, Nesterov T }

func prepareMuon(s *rule.Step) muonCoefficients[float64] {
	momentum := s.Value("momentum")
	return muonCoefficients[float64]{
		GradScale: s.GradScale, Momentum: momentum, Gain: 1 - momentum, Nesterov: s.Value("nesterov"),
	}
}

func muon(e rule.Element, c *muonCoefficients[ir.F]) rule.Element {
	grad := e.Grad.Mul(c.GradScale)
	buffer := average(e.Slots[0], grad, c.Momentum, c.Gain)
	e.Slots[0] = buffer
	e.Weight = ir.If(c.Nesterov.Equal(ir.Num(0)), buffer, average(buffer, grad, c.Momentum, c.Gain))
	return e
}
