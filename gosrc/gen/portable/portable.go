// Package portable emits each kernel as a plain Go loop: the twin that every assembly version must equal.
package portable

import (
	"fmt"
	"strings"

	"goptim/gosrc/internal/ir"
)

// In these templates $0, $1, ... are the arguments, # the immediate and T the float type. A product is
// converted explicitly, which stops the compiler fusing it with an addition.
var (
	expressions = map[ir.Op]string{
		ir.OpLane: "$0 + uint32(i)*$1", ir.OpHighHalves: "$0>>16 | $1&0xffff0000",
		ir.OpAdd: "$0 + $1", ir.OpSub: "$0 - $1", ir.OpMul: "T($0 * $1)", ir.OpDiv: "T($0 / $1)",
		ir.OpSqrt: "T(math.Sqrt(float64($0)))", ir.OpAbs: "T(math.Abs(float64($0)))",
		ir.OpMax: "pick($0 > $1, $0, $1)", ir.OpMin: "pick($0 < $1, $0, $1)",
		ir.OpAnd: "$0 & $1", ir.OpOr: "$0 | $1", ir.OpXor: "$0 ^ $1",
		ir.OpIntAdd: "$0 + $1", ir.OpIntSub: "$0 - $1", ir.OpIntMul: "$0 * $1",
		ir.OpIntMulHigh: "uint32(uint64($0) * uint64($1) >> 32)",
		ir.OpIntMax:     "uint32(max(int32($0), int32($1)))", ir.OpIntMin: "uint32(min(int32($0), int32($1)))",
		ir.OpShl: "$0 << #", ir.OpShr: "$0 >> #", ir.OpSar: "uint32(int32($0) >> #)",
		ir.OpIntToFloat: "float32(int32($0))", ir.OpTrunc: "uint32(int32($0))",
		ir.OpToHalf: "dtype.NarrowHalf($0)", ir.OpFromHalf: "dtype.WidenHalf($0)",
	}
	tests = map[ir.Test]string{
		ir.Less: "$0 < $1", ir.LessEqual: "$0 <= $1", ir.Equal: "$0 == $1", ir.Unordered: "$0 != $1",
		ir.IntLess: "int32($0) < int32($1)", ir.IntEqual: "$0 == $1",
	}
)

// Body returns the statements of a kernel.
func Body(k *ir.Kernel) string {
	float, sums := "float32", "call.SumLanes"
	if k.Double {
		float, sums = "float64", "(call.SumLanes/2)"
	}
	var setup, loop strings.Builder
	for _, s := range k.Streams() {
		fmt.Fprintf(&setup, "s%d := streams[%[1]d]\n", s.Index)
	}
	if k.Paired {
		setup.WriteString("n /= 2\n")
	}
	names := map[*ir.Node]string{}
	for _, n := range k.Nodes() {
		names[n] = fmt.Sprintf("v%d", len(names))
		pairs := []string{"#", fmt.Sprint(n.Imm), "T(", float + "(", "[T]", "[" + float + "]", "call.SumLanes", sums}
		for i, arg := range n.Args {
			pairs = append(pairs, fmt.Sprintf("$%d", i), names[arg])
		}
		statement := strings.NewReplacer(pairs...).Replace(template(n))
		switch n.Op {
		case ir.OpScalar:
			fmt.Fprintf(&setup, "%s := args.%s\n", names[n], n.Name)
		case ir.OpStoreBlockMax:
			// The stream changes only at the end of a block, since the loop may also be reading it.
			fmt.Fprintf(&setup, "var largest%d float32\n", n.Stream.Index)
			fallthrough
		case ir.OpStore, ir.OpSum, ir.OpSumSquares:
			fmt.Fprintln(&loop, statement)
		default:
			fmt.Fprintf(&loop, "%s := %s\n", names[n], statement)
		}
	}
	return setup.String() + "for i := range n {\n" + loop.String() + "}\n"
}

func template(n *ir.Node) string {
	switch {
	case n.Stream != nil:
		return access(n)
	case n.Op == ir.OpSelect:
		return "pick(" + tests[n.Test] + ", $2, $3)"
	case n.Op == ir.OpConst && n.Kind == ir.Float:
		return fmt.Sprintf("T(math.Float32frombits(%#x))", n.Imm)
	case n.Op == ir.OpConst:
		return fmt.Sprintf("uint32(%#x)", n.Imm)
	case n.Op == ir.OpCast && n.Kind == ir.Float:
		return "math.Float32frombits($0)"
	case n.Op == ir.OpCast:
		return "math.Float32bits($0)"
	}
	return expressions[n.Op]
}

func access(n *ir.Node) string {
	stored := "T"
	if n.Kind != ir.Float {
		stored = fmt.Sprintf("uint%d", 8*n.Stream.Size)
	}
	if n.Stream.Signed {
		stored = "int16"
	}
	element := fmt.Sprintf("*at[%s](s%d, i)", stored, n.Stream.Index)
	if displacement := n.Stream.Displacement; displacement != 0 {
		element = fmt.Sprintf("*at[%s](s%d, i+%d)", stored, n.Stream.Index, displacement/n.Stream.Size)
	}
	narrow := n.Kind == ir.Float && n.Stream.Size == 2 // float32s, in a Double kernel
	block := fmt.Sprintf("*at[T](s%d, i/dtype.QuantBlock)", n.Stream.Index)
	switch {
	case n.Op == ir.OpLoadBlock:
		return block
	case n.Op == ir.OpStoreBlockMax:
		return fmt.Sprintf("if largest%d = max(largest%[1]d, $0); (i+1)%%dtype.QuantBlock == 0 {\n%s, largest%[1]d = largest%[1]d, 0\n}",
			n.Stream.Index, block)
	case n.Op == ir.OpSum:
		return fmt.Sprintf("*at[float64](s%d, i%%call.SumLanes) += float64($0)", n.Stream.Index)
	case n.Op == ir.OpSumSquares:
		// The square of a float32 is exact in float64, so fusing it changes nothing.
		return fmt.Sprintf("*at[float64](s%d, i%%call.SumLanes) += float64($0) * float64($0)", n.Stream.Index)
	case narrow && n.Op == ir.OpStore:
		return fmt.Sprintf("*at[float32](s%d, i) = float32($0)", n.Stream.Index)
	case narrow:
		return fmt.Sprintf("T(*at[float32](s%d, i))", n.Stream.Index)
	case n.Op == ir.OpStore && n.Stream.Signed:
		return element + " = int16(min(max(int32($0), math.MinInt16), math.MaxInt16))"
	case n.Op == ir.OpStore:
		return element + " = " + stored + "($0)"
	case n.Imm != 0:
		return "uint32(" + element + ") << #"
	case n.Kind == ir.Uint:
		return "uint32(" + element + ")"
	}
	return element
}
