package rule

import (
	"fmt"
	"math"
	"reflect"
	"unsafe"

	"goptim/gosrc/internal/ir"
)

// Element is one weight with its gradient and state, widened.
type Element struct {
	Weight, Grad ir.F
	Slots        [MaxSlots]ir.F
}

// Step is what the coefficients of one step of one tensor may depend on.
type Step struct {
	*Hyper
	Number    float64 // counts from 1; a rule without a Counter must not read it
	GradScale float64 // loss scaling and clipping
	Fresh     bool    // the state was just made
	// Scalars are the tensor's scalar state, in declared order. What a rule leaves here is stored.
	Scalars [MaxScalars]float64
	Single  [MaxScalars]bool // which of them are stored as float32
}

// AsStored rounds a number to the precision in which a scalar is stored.
func (s *Step) AsStored(scalar int, x float64) float64 {
	if s.Single[scalar] {
		return float64(float32(x))
	}
	return x
}

// Coefficients are the numbers that a formula reads in one step.
type Coefficients struct {
	Double [MaxCoefficients]float64
	Single [MaxCoefficients]float32
	// MayFlush says that treating subnormals as zero leaves the update as it is.
	MayFlush bool
	// Rare says that a rare coefficient is not zero, so that the kernels of Rule.Fused do not apply.
	Rare bool
}

// Sums are the sums of squares of a tensor's weights and of its directions, which have Count elements.
type Sums struct{ Weights, Directions, Count float64 }

// WeightsRMS is the root of the weights' mean square.
func (s Sums) WeightsRMS() float64 { return math.Sqrt(s.Weights) / math.Sqrt(s.Count) }

// DirectionsOver is the root of the directions' mean square, over a threshold.
func (s Sums) DirectionsOver(threshold float64) float64 {
	return math.Sqrt(s.Directions) / (math.Sqrt(s.Count) * threshold)
}

// Coefficient describes a field of a formula's coefficients.
type Coefficient struct {
	Name string
	// Rare, set by the tag `rule:"rare"`, marks one that is usually zero. Arithmetic bounds the kernels of
	// Rule.Fused, so they are built with the constant 0 in its place, which a formula can test with IsZero.
	Rare bool
}

// Formula is a rule's arithmetic.
type Formula struct {
	Coefficients []Coefficient
	prepare      func(*Step, *Coefficients)
	apply        func(Element, *[MaxCoefficients]ir.F) Element
}

// NewFormula joins the three parts of a rule's arithmetic. Numbers and Lanes are one generic struct of
// coefficients, for float64 and for ir.F.
//
// prepare computes a step's coefficients. It must give the same bits everywhere, so a product that is added to
// something needs a conversion to float64, which stops arm64 fusing the two. mayFlush sets Coefficients.MayFlush.
// apply steps one element, with float operations only, since it also serves float64.
func NewFormula[Numbers, Lanes any](
	prepare func(*Step) Numbers, mayFlush func(*Numbers) bool, apply func(Element, *Lanes) Element,
) Formula {
	fields := fieldsOf[Numbers, float64]()
	if !reflect.DeepEqual(fields, fieldsOf[Lanes, ir.F]()) || len(fields) > MaxCoefficients {
		panic(fmt.Sprintf("a formula needs one struct of at most %d coefficients", MaxCoefficients))
	}
	return Formula{
		Coefficients: fields,
		prepare: func(s *Step, c *Coefficients) {
			numbers := (*Numbers)(unsafe.Pointer(&c.Double))
			*numbers = prepare(s)
			c.MayFlush = mayFlush(numbers)
		},
		apply: func(e Element, lanes *[MaxCoefficients]ir.F) Element {
			return apply(e, (*Lanes)(unsafe.Pointer(lanes)))
		},
	}
}

// fieldsOf lists the fields of a struct that is laid out as an array of Field.
func fieldsOf[Struct, Field any]() []Coefficient {
	var fields []Coefficient
	for _, field := range reflect.VisibleFields(reflect.TypeFor[Struct]()) {
		if field.Type == reflect.TypeFor[Field]() {
			fields = append(fields, Coefficient{Name: field.Name, Rare: field.Tag.Get("rule") == "rare"})
		}
	}
	if uintptr(len(fields))*reflect.TypeFor[Field]().Size() != reflect.TypeFor[Struct]().Size() {
		panic(fmt.Sprintf("the fields of %v must all be %v, with distinct names", reflect.TypeFor[Struct](), reflect.TypeFor[Field]()))
	}
	return fields
}

// Prepare computes the coefficients of a step, and advances its scalar state.
func (f *Formula) Prepare(s *Step, c *Coefficients) {
	f.prepare(s, c)
	c.Rare = false
	for i := range f.Coefficients {
		c.Single[i] = float32(c.Double[i])
		c.Rare = c.Rare || f.Coefficients[i].Rare && c.Double[i] != 0
	}
}

// Apply builds the update of one element, given a way to read each coefficient.
func (f *Formula) Apply(e Element, coefficient func(index int) ir.F) Element {
	var lanes [MaxCoefficients]ir.F
	for i := range f.Coefficients {
		lanes[i] = coefficient(i)
	}
	return f.apply(e, &lanes)
}
