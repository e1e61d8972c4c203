package rules

import (
	"math"
	"slices"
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
	Formula: adafactorFormula(prepareAdafactor), LastPass: finishAdafactor(Descent),
})

// AdafactorVector is Adafactor for the other weights, whose second moment is whole.
var AdafactorVector = register(rule.Rule{
	Name: "adafactor_vector", Code: 53, Doc: "Adafactor for weights of fewer than two dimensions",
	Values:  adafactorValues,
	Slots:   []rule.Slot{variance},
	Counter: true, Private: true, Reduces: true,
	Formula: Adafactor.Formula, LastPass: finishAdafactor(AdafactorDescent),
})

// AdafactorDescent is the last pass of AdafactorVector, once the step's size is known.
var AdafactorDescent = register(rule.Rule{
	Name: "adafactor_descent", Code: 54, Doc: "advances a second moment, and descends by the gradient over its root",
	Values:  varianceValues,
	Slots:   []rule.Slot{variance},
	Private: true,
	Formula: rule.NewFormula(prepareVariance, neverFlush[varianceCoefficients[float64]], descendByVariance),
})

// AdafactorDescentMomentum is AdafactorDescent by a mean of its steps.
var AdafactorDescentMomentum = register(rule.Rule{
	Name: "adafactor_descent_momentum", Code: 46, Doc: "advances a second moment, and descends by a mean of the steps",
	Values:  slices.Concat(varianceValues, []rule.Value{stepBeta}),
	Slots:   []rule.Slot{variance, meanStep},
	Private: true,
	Formula: rule.NewFormula(prepareVarianceMomentum, neverFlush[varianceMomentumCoefficients[float64]], descendByVarianceAndMean),
})

var (
	notPositive    = rule.Range{Low: -math.MaxFloat32, Want: "finite and at most 0"}
	varianceValues = []rule.Value{
		learningRate(1e-2), weightDecay, stepSize,
		{Name: "gain", Default: 0.5, Range: rule.NotNegative},
		{Name: "floor", Default: 1e-7, Range: rule.NotNegative},
		{Name: "offset", Range: rule.NotNegative},
	}
	variance        = rule.Slot{Name: "variance", Quantity: dtype.SecondMoment}
	adafactorValues = []rule.Value{
		learningRate(1e-2),
		{Name: "beta2_decay", Default: -0.8, Range: notPositive},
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
	Offset    T // is added to each square
	Floor     T // of the second moment's root, and of the mean of the rows' variances
	Rate      T // the step's size, before the weights' own scales it
}

func adafactorFormula(prepare func(*rule.Step) AdafactorCoefficients[float64]) rule.Formula {
	return rule.NewFormula[AdafactorCoefficients[float64], AdafactorCoefficients[ir.F]](prepare, neverFlush, nil)
}

// AdafactorStep reads the coefficients of one of Adafactor's steps.
func AdafactorStep(c *rule.Coefficients) AdafactorCoefficients[float64] {
	return *(*AdafactorCoefficients[float64])(unsafe.Pointer(&c.Double))
}

func prepareAdafactor(s *rule.Step) AdafactorCoefficients[float64] {
	return AdafactorCoefficients[float64]{
		GradScale: newDescent(s, true).GradScale,
		Gain:      power(s.Number, s.Value("beta2_decay")),
		Floor:     s.Value("eps1"),
		Rate:      min(s.Value("lr"), 1/math.Sqrt(s.Number)),
	}
}

func finishAdafactor(last *rule.Rule) func(*rule.Hyper, *rule.Coefficients, rule.Sums) rule.Hyper {
	return func(h *rule.Hyper, coefficients *rule.Coefficients, sums rule.Sums) rule.Hyper {
		c := AdafactorStep(coefficients)
		size := larger(h.Value("eps2"), sums.WeightsRMS()) * c.Rate
		hyper := lastPass(last, c, size/larger(1, sums.DirectionsOver(h.Value("d"))))
		hyper.Set("lr", h.Value("lr"))
		hyper.Set("weight_decay", h.Value("weight_decay"))
		return hyper
	}
}

// larger ignores NaN, as Python's max does, so that one bad element does not spoil the step of the others.
func larger(floor, x float64) float64 {
	if x > floor {
		return x
	}
	return floor
}

// lastPass starts the settings of the rule that writes the weights.
func lastPass(of *rule.Rule, c AdafactorCoefficients[float64], stepSize float64) rule.Hyper {
	hyper := of.Defaults()
	hyper.Set("step_size", stepSize)
	hyper.Set("gain", c.Gain)
	hyper.Set("floor", c.Floor)
	hyper.Set("offset", c.Offset)
	return hyper
}

// byVariance holds the coefficients that advance a whole second moment.
type byVariance[T any] struct {
	GradScale, Beta, Gain T
	Offset, Floor         T // of the variance
}

func newByVariance(s *rule.Step) byVariance[float64] {
	gain, floor := s.Value("gain"), s.Value("floor")
	return byVariance[float64]{
		GradScale: s.GradScale, Beta: 1 - gain, Gain: gain, Offset: gain * s.Value("offset"), Floor: floor * floor,
	}
}

// overVariance advances the first slot, and puts the direction in the gradient's place.
func overVariance(e rule.Element, c byVariance[ir.F]) rule.Element {
	grad := e.Grad.Mul(c.GradScale)
	e.Slots[0] = averageSquare(e.Slots[0], grad, c.Beta, c.Gain).Add(c.Offset)
	e.Grad = grad.Div(maximum(e.Slots[0], c.Floor).Sqrt())
	return e
}

type varianceCoefficients[T any] struct {
	descentCoefficients[T]
	byVariance[T]
}

func prepareVariance(s *rule.Step) varianceCoefficients[float64] {
	return varianceCoefficients[float64]{prepareDescent(s), newByVariance(s)}
}

func descendByVariance(e rule.Element, c *varianceCoefficients[ir.F]) rule.Element {
	return descendAlong(overVariance(e, c.byVariance), &c.descentCoefficients)
}

type varianceMomentumCoefficients[T any] struct {
	meanStepCoefficients[T]
	byVariance[T]
}

func prepareVarianceMomentum(s *rule.Step) varianceMomentumCoefficients[float64] {
	return varianceMomentumCoefficients[float64]{prepareMeanStep(s), newByVariance(s)}
}

func descendByVarianceAndMean(e rule.Element, c *varianceMomentumCoefficients[ir.F]) rule.Element {
	return descendByMean(overVariance(e, c.byVariance), 1, &c.meanStepCoefficients)
}
