package rules

import (
	"math"
	"unsafe"

	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rule"
)

// Adafactor is the rule of Shazeer and Stern (2018), as torch has it, for weights of two or more dimensions.
// Package cpu holds its passes.
var Adafactor = register(rule.Rule{
	Name: "adafactor", Code: 52, Doc: "divides by a second moment that is kept by rows and by columns",
	Values: adafactorValues,
	Slots: []rule.Slot{
		{Name: "row_var", Quantity: dtype.SecondMoment, Wide: true, Reduced: -1},
		{Name: "col_var", Quantity: dtype.SecondMoment, Wide: true, Reduced: -2},
	},
	Counter: true, Private: true, Reduces: true,
	Formula: rule.NewFormula[AdafactorCoefficients[float64], AdafactorCoefficients[ir.F]](
		prepareAdafactor, neverFlush, nil),
})

// AdafactorVector is Adafactor for the other weights, whose second moment is whole.
var AdafactorVector = register(rule.Rule{
	Name: "adafactor_vector", Code: 53, Doc: "Adafactor for weights of fewer than two dimensions",
	Values:  adafactorValues,
	Slots:   []rule.Slot{variance},
	Counter: true, Private: true, Reduces: true,
	Formula: Adafactor.Formula,
})

// AdafactorDescent is the last pass of AdafactorVector, once the step's size is known.
var AdafactorDescent = register(rule.Rule{
	Name: "adafactor_descent", Code: 54, Doc: "advances a second moment, and descends by the gradient over its root",
	Values: []rule.Value{
		learningRate(1e-2), weightDecay, stepSize,
		{Name: "gain", Default: 0.5, Range: rule.NotNegative},
		{Name: "eps1", Default: 1e-7, Range: rule.NotNegative},
	},
	Slots:   []rule.Slot{variance},
	Private: true,
	Formula: rule.NewFormula(prepareVariance, neverFlush[varianceCoefficients[float64]], descendByVariance),
})

var (
	variance        = rule.Slot{Name: "variance", Quantity: dtype.SecondMoment}
	adafactorValues = []rule.Value{
		learningRate(1e-2),
		{Name: "beta2_decay", Default: -0.8, Range: rule.Range{Low: -math.MaxFloat32, Want: "finite and at most 0"}},
		{Name: "eps1", Default: 0x1p-23, Range: rule.NotNegative},
		{Name: "eps2", Default: 1e-3, Range: rule.NotNegative},
		{Name: "d", Default: 1, Range: rule.Range{High: math.MaxFloat64, LowOpen: true, Want: "above 0"}},
		weightDecay,
		maximize,
	}
)

// AdafactorCoefficients are what a step's number and gradient scale decide.
type AdafactorCoefficients[T any] struct {
	GradScale T
	Gain      T // 1 - beta2
	Rate      T // the step's size, relative to the weights' own
}

// AdafactorStep reads the coefficients of one of Adafactor's steps.
func AdafactorStep(c *rule.Coefficients) AdafactorCoefficients[float64] {
	return *(*AdafactorCoefficients[float64])(unsafe.Pointer(&c.Double))
}

func prepareAdafactor(s *rule.Step) AdafactorCoefficients[float64] {
	return AdafactorCoefficients[float64]{
		GradScale: newDescent(s, true).GradScale,
		Gain:      power(s.Number, s.Value("beta2_decay")),
		Rate:      min(s.Value("lr"), 1/math.Sqrt(s.Number)),
	}
}

type varianceCoefficients[T any] struct {
	descentCoefficients[T]
	GradScale, Beta, Gain T
	Floor                 T // of the variance
}

func prepareVariance(s *rule.Step) varianceCoefficients[float64] {
	gain, eps := s.Value("gain"), s.Value("eps1")
	return varianceCoefficients[float64]{
		descentCoefficients: prepareDescent(s),
		GradScale:           s.GradScale, Beta: 1 - gain, Gain: gain, Floor: eps * eps,
	}
}

func descendByVariance(e rule.Element, c *varianceCoefficients[ir.F]) rule.Element {
	grad := e.Grad.Mul(c.GradScale)
	e.Slots[0] = averageSquare(e.Slots[0], grad, c.Beta, c.Gain)
	e.Grad = grad.Div(maximum(e.Slots[0], c.Floor).Sqrt())
	return descendAlong(e, &c.descentCoefficients)
}
