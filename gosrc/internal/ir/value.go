// Package ir is the small vector language in which each formula is written once.
//
// A formula describes one element. Back ends repeat it across the lanes of a vector. Every operation is
// exactly rounded and none is fused, so all back ends give the same bits, NaN payloads aside.
package ir

import "math"

// Op is an operation on 32-bit lanes.
type Op int

// The operations. The methods of F, U and H document them.
const (
	OpConst Op = iota
	OpScalar
	OpLane
	OpLoad
	OpLoadBlock
	OpCast
	OpAdd
	OpSub
	OpMul
	OpDiv
	OpSqrt
	OpAbs
	OpMax
	OpMin
	OpAnd
	OpOr
	OpXor
	OpIntAdd
	OpIntSub
	OpIntMul
	OpIntMulHigh
	OpIntMax
	OpIntMin
	OpShl
	OpShr
	OpSar
	OpHighHalves
	OpIntToFloat
	OpTrunc
	OpToHalf
	OpFromHalf
	OpSelect // Args: the two compared values, then the results for true and false
	OpStore
	OpStoreBlockMax
	OpSum
	OpSumSquares
)

// Kind is the type of a lane.
type Kind int

// The lane types, as F, U and H hold them.
const (
	Float Kind = iota
	Uint
	Half
)

// Test is the comparison of an OpSelect.
type Test int

// The comparisons. The float ones are false for NaN, except Unordered.
const (
	Less Test = iota
	LessEqual
	Equal
	Unordered
	IntLess // signed
	IntEqual
)

// Node is one operation. Nodes run in the order in which the formula made them.
type Node struct {
	Op     Op
	Kind   Kind
	Args   []*Node
	Imm    uint32 // a constant's bits, a shift count (also of a load) or a scalar's byte offset
	Name   string // of a scalar
	Test   Test
	Stream *Stream
	order  int
}

var made []*Node

func node(op Op, kind Kind, args ...*Node) *Node {
	n := &Node{Op: op, Kind: kind, Args: args, order: len(made)}
	made = append(made, n)
	return n
}

// Interleave builds independent parts of equal length, and has their operations take turns, so that one
// part's latency hides behind the others'.
func Interleave(parts int, part func(i int) []F) []F {
	start := len(made)
	var values []F
	for i := range parts {
		from := len(made)
		values = append(values, part(i)...)
		for position, n := range made[from:] {
			n.order = start + position*parts + i
		}
	}
	return values
}

func immediate(op Op, kind Kind, imm uint32, args ...*Node) *Node {
	n := node(op, kind, args...)
	n.Imm = imm
	return n
}

// IsZero reports whether the node is a constant with no bit set.
func (n *Node) IsZero() bool { return n.Op == OpConst && n.Imm == 0 }

// F is a float32 lane.
type F struct{ *Node }

// U is a uint32 lane. Operations say when they read it as signed.
type U struct{ *Node }

// H is an IEEE binary16 value, held in whatever form the back end converts fastest.
type H struct{ *Node }

// Num is a float constant.
func Num(x float32) F { return F{immediate(OpConst, Float, math.Float32bits(x))} }

// Int is an integer constant.
func Int(x uint32) U { return U{immediate(OpConst, Uint, x)} }

// Add is a + b.
func (a F) Add(b F) F { return F{node(OpAdd, Float, a.Node, b.Node)} }

// Sub is a - b.
func (a F) Sub(b F) F { return F{node(OpSub, Float, a.Node, b.Node)} }

// Mul is a * b.
func (a F) Mul(b F) F { return F{node(OpMul, Float, a.Node, b.Node)} }

// Div is a / b.
func (a F) Div(b F) F { return F{node(OpDiv, Float, a.Node, b.Node)} }

// Sqrt is the square root.
func (a F) Sqrt() F { return F{node(OpSqrt, Float, a.Node)} }

// Abs clears the sign.
func (a F) Abs() F { return F{node(OpAbs, Float, a.Node)} }

// Max is a if a > b, else b: so b when either is NaN.
func (a F) Max(b F) F { return F{node(OpMax, Float, a.Node, b.Node)} }

// Min is a if a < b, else b: so b when either is NaN.
func (a F) Min(b F) F { return F{node(OpMin, Float, a.Node, b.Node)} }

// Bits reinterprets the lane.
func (a F) Bits() U { return U{node(OpCast, Uint, a.Node)} }

// Trunc converts to a signed integer, toward zero. The result must fit.
func (a F) Trunc() U { return U{node(OpTrunc, Uint, a.Node)} }

// Half rounds to the nearest binary16, ties to even.
func (a F) Half() H { return H{node(OpToHalf, Half, a.Node)} }

// Widen converts exactly.
func (a H) Widen() F { return F{node(OpFromHalf, Float, a.Node)} }

// Float reinterprets the lane.
func (a U) Float() F { return F{node(OpCast, Float, a.Node)} }

// Convert rounds a signed integer to the nearest float.
func (a U) Convert() F { return F{node(OpIntToFloat, Float, a.Node)} }

// And is a & b.
func (a U) And(b U) U { return U{node(OpAnd, Uint, a.Node, b.Node)} }

// Or is a | b.
func (a U) Or(b U) U { return U{node(OpOr, Uint, a.Node, b.Node)} }

// Xor is a ^ b.
func (a U) Xor(b U) U { return U{node(OpXor, Uint, a.Node, b.Node)} }

// Add is a + b, wrapping.
func (a U) Add(b U) U { return U{node(OpIntAdd, Uint, a.Node, b.Node)} }

// Sub is a - b, wrapping.
func (a U) Sub(b U) U { return U{node(OpIntSub, Uint, a.Node, b.Node)} }

// Mul is the low half of a * b.
func (a U) Mul(b U) U { return U{node(OpIntMul, Uint, a.Node, b.Node)} }

// MulWide is both halves of the unsigned a * b.
func (a U) MulWide(b U) (high, low U) {
	// Imm tells a back end that it can take the low half from the products it made for the high one.
	return U{node(OpIntMulHigh, Uint, a.Node, b.Node)}, U{immediate(OpIntMul, Uint, 1, a.Node, b.Node)}
}

// Max is the signed maximum.
func (a U) Max(b U) U { return U{node(OpIntMax, Uint, a.Node, b.Node)} }

// Min is the signed minimum.
func (a U) Min(b U) U { return U{node(OpIntMin, Uint, a.Node, b.Node)} }

// Shl shifts left by 1 to 31 bits.
func (a U) Shl(by uint32) U { return U{immediate(OpShl, Uint, by, a.Node)} }

// Shr shifts right by 1 to 31 bits, filling with zeros.
func (a U) Shr(by uint32) U { return U{immediate(OpShr, Uint, by, a.Node)} }

// Sar shifts right by 1 to 31 bits, filling with the sign.
func (a U) Sar(by uint32) U { return U{immediate(OpSar, Uint, by, a.Node)} }

// HighHalves packs the high half of a below that of b.
func (a U) HighHalves(b U) U { return U{node(OpHighHalves, Uint, a.Node, b.Node)} }

// Cond is a comparison, for If to consume.
type Cond struct {
	test Test
	a, b *Node
}

// Less is a < b.
func (a F) Less(b F) Cond { return Cond{Less, a.Node, b.Node} }

// LessEqual is a <= b.
func (a F) LessEqual(b F) Cond { return Cond{LessEqual, a.Node, b.Node} }

// Equal is a == b.
func (a F) Equal(b F) Cond { return Cond{Equal, a.Node, b.Node} }

// IsNaN is a != a.
func (a F) IsNaN() Cond { return Cond{Unordered, a.Node, a.Node} }

// Less is the signed a < b.
func (a U) Less(b U) Cond { return Cond{IntLess, a.Node, b.Node} }

// Equal is a == b.
func (a U) Equal(b U) Cond { return Cond{IntEqual, a.Node, b.Node} }

type lane = struct{ *Node }

// If picks, lane by lane, between two values that are both computed.
func If[T F | U](c Cond, then, otherwise T) T {
	n := node(OpSelect, lane(then).Kind, c.a, c.b, lane(then).Node, lane(otherwise).Node)
	n.Test = c.test
	return T{n}
}
