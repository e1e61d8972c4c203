package rules

import (
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rule"
)

// SGD is plain gradient descent.
var SGD = register(rule.Rule{
	Name: "sgd", Code: 4, Doc: "gradient descent with no momentum",
	Values: []rule.Value{learningRate(1e-3), weightDecay, maximize},
	Int8:   true, Lazy: true,
	Fused:   weightMixes,
	Formula: rule.NewFormula(prepareSGD, sgdMayFlush, sgd),
})

// SGDMomentum has torch's form of momentum, after Sutskever, Martens, Dahl and Hinton (2013).
var SGDMomentum = register(rule.Rule{
	Name: "sgd_momentum", Code: 5, Doc: "gradient descent with momentum; its first step needs GOPTIM_FRESH",
	Values: []rule.Value{
		learningRate(1e-3),
		{Name: "momentum", Default: 0.9, Range: rule.NotNegative},
		{Name: "dampening", Range: rule.Finite},
		weightDecay,
		{Name: "nesterov", Range: rule.Flag},
		maximize,
	},
	Slots: []rule.Slot{{Name: "momentum_buffer", Quantity: dtype.FirstMoment}},
	Int8:  true, Lazy: true,
	Fused:   torchsMixes,
	Formula: rule.NewFormula(prepareMomentum, momentumMayFlush, sgdMomentum),
})

type sgdCoefficients[T any] struct {
	descent[T]
	StepSize T
}

func prepareSGD(s *rule.Step) sgdCoefficients[float64] {
	return sgdCoefficients[float64]{descent: newDescent(s, false), StepSize: s.Value("lr")}
}

func sgdMayFlush(c *sgdCoefficients[float64]) bool { return ordinaryScales(c.GradScale, c.StepSize) }

func sgd(e rule.Element, c *sgdCoefficients[ir.F]) rule.Element {
	e.Weight = e.Weight.Sub(decayedGrad(e, c.descent).Mul(c.StepSize))
	return e
}

type momentumCoefficients[T any] struct {
	sgdCoefficients[T]
	Momentum T
	Kept     T // of the buffer
	Gain     T // of the gradient: 1 - dampening
	Nesterov T // 0 or 1
}

func prepareMomentum(s *rule.Step) momentumCoefficients[float64] {
	c := momentumCoefficients[float64]{
		sgdCoefficients: prepareSGD(s),
		Momentum:        s.Value("momentum"), Gain: 1 - s.Value("dampening"), Nesterov: s.Value("nesterov"),
	}
	c.Kept = c.Momentum
	if s.Fresh {
		c.Kept, c.Gain = 0, 1 // the buffer starts as the first gradient
	}
	return c
}

func momentumMayFlush(c *momentumCoefficients[float64]) bool { return sgdMayFlush(&c.sgdCoefficients) }

func sgdMomentum(e rule.Element, c *momentumCoefficients[ir.F]) rule.Element {
	grad := decayedGrad(e, c.descent)
	buffer := average(e.Slots[0], grad, c.Kept, c.Gain)
	direction := ir.If(c.Nesterov.Equal(ir.Num(0)), buffer, grad.Add(buffer.Mul(c.Momentum)))
	e.Slots[0] = buffer
	e.Weight = e.Weight.Sub(direction.Mul(c.StepSize))
	return e
}
