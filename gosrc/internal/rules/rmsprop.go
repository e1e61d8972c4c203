package rules

import (
	"math"

	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rule"
)

// RMSprop is the rule of Tieleman and Hinton (2012). Its variants have other slots, and so are rules of their own.
var RMSprop = register(rule.Rule{
	Name: "rmsprop", Code: 11, Doc: "divides by the root of a running mean of squared gradients",
	Values:  rmspropValues(),
	Slots:   []rule.Slot{squareAvg},
	Counter: true, Int8: true, Lazy: true,
	Formula: rule.NewFormula(prepareRMSprop, rmspropMayFlush, rmsprop),
})

// RMSpropMomentum is RMSprop with momentum on the divided gradient.
var RMSpropMomentum = register(rule.Rule{
	Name: "rmsprop_momentum", Code: 12, Doc: "RMSprop with momentum",
	Values:  rmspropValues(rmspropMomentumValue),
	Slots:   []rule.Slot{squareAvg, rmspropBuffer},
	Counter: true, Int8: true, Lazy: true,
	Formula: rule.NewFormula(prepareRMSprop, rmspropMayFlush, rmspropMomentum),
})

// RMSpropCentered is the variant of Graves (2013).
var RMSpropCentered = register(rule.Rule{
	Name: "rmsprop_centered", Code: 13, Doc: "RMSprop that divides by the gradient's standard deviation",
	Values:  rmspropValues(),
	Slots:   []rule.Slot{wideSquareAvg, gradAvg},
	Counter: true, Lazy: true,
	Formula: rule.NewFormula(prepareRMSprop, rmspropMayFlush, rmspropCentered),
})

// RMSpropCenteredMomentum joins the two variants.
var RMSpropCenteredMomentum = register(rule.Rule{
	Name: "rmsprop_centered_momentum", Code: 14, Doc: "centered RMSprop with momentum",
	Values:  rmspropValues(rmspropMomentumValue),
	Slots:   []rule.Slot{wideSquareAvg, gradAvg, rmspropBuffer},
	Counter: true, Lazy: true,
	Formula: rule.NewFormula(prepareRMSprop, rmspropMayFlush, rmspropCenteredMomentum),
})

var (
	squareAvg            = rule.Slot{Name: "square_avg", Quantity: dtype.SecondMoment}
	rmspropBuffer        = rule.Slot{Name: "momentum_buffer", Quantity: dtype.FirstMoment}
	rmspropMomentumValue = rule.Value{Name: "momentum", Default: 0.9, Range: rule.NotNegative}
)

// The variance is the difference of these two means. In 16 bits it turns negative, and the weight NaN, once a
// gradient's mean is a few times its deviation.
var (
	wideSquareAvg = rule.Slot{Name: "square_avg", Quantity: dtype.SecondMoment, Wide: true}
	gradAvg       = rule.Slot{Name: "grad_avg", Quantity: dtype.FirstMoment, Wide: true}
)

func rmspropValues(more ...rule.Value) []rule.Value {
	return append([]rule.Value{
		learningRate(1e-2),
		{Name: "alpha", Default: 0.99, Range: upToOne},
		epsilon(1e-8),
		weightDecay,
		maximize,
	}, more...)
}

type rmspropCoefficients[T any] struct {
	descent[T]
	Alpha, Gain T // Gain is 1 - Alpha
	Eps         T
	Momentum    T
	StepSize    T
}

func prepareRMSprop(s *rule.Step) rmspropCoefficients[float64] {
	c := rmspropCoefficients[float64]{
		descent: newDescent(s, false),
		Alpha:   s.Value("alpha"), Gain: 1 - s.Value("alpha"),
		Eps: s.Value("eps"), StepSize: s.Value("lr"),
	}
	if s.Rule.Index("momentum") >= 0 {
		c.Momentum = s.Value("momentum")
	}
	return c
}

func rmspropMayFlush(c *rmspropCoefficients[float64]) bool {
	return hidesSubnormals(c.Eps) && ordinaryScales(c.GradScale, c.StepSize)
}

func rmsprop(e rule.Element, c *rmspropCoefficients[ir.F]) rule.Element {
	e, direction := overRootMeanSquare(e, c)
	e.Weight = e.Weight.Sub(direction.Mul(c.StepSize))
	return e
}

func rmspropMomentum(e rule.Element, c *rmspropCoefficients[ir.F]) rule.Element {
	e, direction := overRootMeanSquare(e, c)
	return descendWithBuffer(e, 1, direction, c)
}

func rmspropCentered(e rule.Element, c *rmspropCoefficients[ir.F]) rule.Element {
	e, direction := overDeviation(e, c)
	e.Weight = e.Weight.Sub(direction.Mul(c.StepSize))
	return e
}

func rmspropCenteredMomentum(e rule.Element, c *rmspropCoefficients[ir.F]) rule.Element {
	e, direction := overDeviation(e, c)
	return descendWithBuffer(e, 2, direction, c)
}

// overRootMeanSquare advances the mean square, and divides the gradient by its root.
func overRootMeanSquare(e rule.Element, c *rmspropCoefficients[ir.F]) (rule.Element, ir.F) {
	grad := decayedGrad(e, c.descent)
	e.Slots[0] = averageSquare(e.Slots[0], grad, c.Alpha, c.Gain)
	return e, grad.Div(e.Slots[0].Sqrt().Add(c.Eps))
}

// overDeviation advances both means, and divides the gradient by its standard deviation.
func overDeviation(e rule.Element, c *rmspropCoefficients[ir.F]) (rule.Element, ir.F) {
	grad := decayedGrad(e, c.descent)
	e.Slots[0] = averageSquare(e.Slots[0], grad, c.Alpha, c.Gain)
	// The variance cancels, so the mean must not overshoot a steady gradient, as average may by rounding.
	e.Slots[1] = interpolate(e.Slots[1], grad, c.Gain)
	variance := e.Slots[0].Sub(e.Slots[1].Mul(e.Slots[1]))
	// Torch fuses that, so a mean square that has overflowed stops the weight, and does not make it NaN.
	variance = ir.If(e.Slots[0].Equal(ir.Num(float32(math.Inf(1)))), e.Slots[0], variance)
	return e, grad.Div(variance.Sqrt().Add(c.Eps))
}

func descendWithBuffer(e rule.Element, slot int, direction ir.F, c *rmspropCoefficients[ir.F]) rule.Element {
	e.Slots[slot] = e.Slots[slot].Mul(c.Momentum).Add(direction)
	e.Weight = e.Weight.Sub(e.Slots[slot].Mul(c.StepSize))
	return e
}
