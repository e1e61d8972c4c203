package program

import "goptim/gosrc/internal/ir"

// Primitive is a generated loop that computes one vector from up to three.
//
// It reads each operand as x*scale + shift, so that arithmetic with a number needs no loop of its own. Nothing is
// reordered or fused, so the result has the bits of the separate operations.
type Primitive uint8

// The primitives. Those from addingProduct on do what others can, with fewer calls or less arithmetic.
const (
	copying Primitive = iota
	absolute
	signs
	roots
	adding
	multiplying
	dividing
	larger
	smaller
	below
	notAbove
	same
	choosing
	addingProduct
	addingQuotient
	addingOverRoot
	blending
	blendingProduct
	addingSquare
	PrimitiveCount
)

// IsSlow reports whether it waits for the CPU's divider.
func (p Primitive) IsSlow() bool {
	return p == roots || p == dividing || p == addingQuotient || p == addingOverRoot
}

// Reading is how much of x*scale + shift a primitive computes for its operands.
type Reading uint8

// The readings.
const (
	Shifted Reading = iota
	Scaled
	AsItIs
)

// Lanes are a primitive's operands, and the further numbers of its Step.
type Lanes struct{ A, B, C, Factor, RootScale, RootShift ir.F }

// Declaration is what the generator makes a primitive from.
type Declaration struct {
	Name     string
	Operands int
	Reads    Reading
	Formula  func(x Lanes) ir.F
}

// Primitives declares them.
var Primitives = [PrimitiveCount]Declaration{
	copying:        {"Copy", 1, Shifted, func(x Lanes) ir.F { return x.A }},
	absolute:       {"Abs", 1, Shifted, func(x Lanes) ir.F { return x.A.Abs() }},
	signs:          {"Sign", 1, Shifted, func(x Lanes) ir.F { return oneIf(ir.Num(0).Less(x.A)).Sub(oneIf(x.A.Less(ir.Num(0)))) }},
	roots:          {"Sqrt", 1, Shifted, func(x Lanes) ir.F { return x.A.Sqrt() }},
	adding:         {"Add", 2, Shifted, sum},
	multiplying:    {"Mul", 2, Shifted, func(x Lanes) ir.F { return x.A.Mul(x.B) }},
	dividing:       {"Div", 2, Shifted, func(x Lanes) ir.F { return x.A.Div(x.B) }},
	larger:         {"Max", 2, Shifted, func(x Lanes) ir.F { return ir.If(x.A.IsNaN(), x.A, x.A.Max(x.B)) }},
	smaller:        {"Min", 2, Shifted, func(x Lanes) ir.F { return ir.If(x.A.IsNaN(), x.A, x.A.Min(x.B)) }},
	below:          {"Less", 2, Shifted, func(x Lanes) ir.F { return oneIf(x.A.Less(x.B)) }},
	notAbove:       {"LessEqual", 2, Shifted, func(x Lanes) ir.F { return oneIf(x.A.LessEqual(x.B)) }},
	same:           {"Equal", 2, Shifted, func(x Lanes) ir.F { return oneIf(x.A.Equal(x.B)) }},
	choosing:       {"Where", 3, Shifted, func(x Lanes) ir.F { return ir.If(x.A.Equal(ir.Num(0)), x.C, x.B) }},
	addingProduct:  {"AddProduct", 3, Shifted, sumWithProduct},
	addingQuotient: {"AddQuotient", 3, Shifted, func(x Lanes) ir.F { return x.A.Div(x.B).Mul(x.Factor).Add(x.C) }},
	addingOverRoot: {"AddOverRoot", 3, Shifted, func(x Lanes) ir.F {
		return x.A.Div(x.B.Sqrt().Mul(x.RootScale).Add(x.RootShift)).Mul(x.Factor).Add(x.C)
	}},
	blending:        {"Blend", 2, Scaled, sum},
	blendingProduct: {"BlendProduct", 3, Scaled, sumWithProduct},
	addingSquare:    {"AddSquare", 2, AsItIs, func(x Lanes) ir.F { return x.A.Mul(x.A).Add(x.B) }},
}

func sum(x Lanes) ir.F { return x.A.Add(x.B) }

func sumWithProduct(x Lanes) ir.F { return x.A.Mul(x.B).Mul(x.Factor).Add(x.C) }

func oneIf(c ir.Cond) ir.F { return ir.If(c, ir.Num(1), ir.Num(0)) }

var primitiveOf = [OpCount]Primitive{
	Abs: absolute, Sign: signs, Sqrt: roots, Add: adding, Mul: multiplying, Div: dividing, Max: larger, Min: smaller,
	Less: below, LessEqual: notAbove, Equal: same, Where: choosing,
	Sum: adding, Mean: adding, Squares: addingProduct, Norm: addingProduct, Greatest: larger, Least: smaller,
}
