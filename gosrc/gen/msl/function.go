package main

import (
	"fmt"
	"math"
	"strconv"
	"strings"

	"goptim/gosrc/internal/ir"
)

// expressions spell each operation over its arguments. A half is held as its bits, in a uint.
var expressions = map[ir.Op]string{
	ir.OpAdd:        "%s + %s",
	ir.OpSub:        "%s - %s",
	ir.OpMul:        "%s * %s",
	ir.OpDiv:        "%s / %s",
	ir.OpSqrt:       "precise::sqrt(%s)",
	ir.OpAbs:        "fabs(%s)",
	ir.OpMax:        "%s > %s ? %[1]s : %[2]s", // Metal's own max drops a NaN
	ir.OpMin:        "%s < %s ? %[1]s : %[2]s",
	ir.OpAnd:        "%s & %s",
	ir.OpOr:         "%s | %s",
	ir.OpXor:        "%s ^ %s",
	ir.OpIntAdd:     "%s + %s",
	ir.OpIntSub:     "%s - %s",
	ir.OpIntMul:     "%s * %s",
	ir.OpIntMulHigh: "mulhi(%s, %s)",
	ir.OpIntMax:     "int(%s) > int(%s) ? %[1]s : %[2]s",
	ir.OpIntMin:     "int(%s) < int(%s) ? %[1]s : %[2]s",
	ir.OpShl:        "%s << %d",
	ir.OpShr:        "%s >> %d",
	ir.OpSar:        "uint(int(%s) >> %d)",
	ir.OpIntToFloat: "float(int(%s))",
	ir.OpTrunc:      "uint(int(%s))",
	ir.OpToHalf:     "as_type<ushort>(half(%s))",
	ir.OpFromHalf:   "float(as_type<half>(ushort(%s)))",
}

var tests = map[ir.Test]string{
	ir.Less:      "%s < %s",
	ir.LessEqual: "%s <= %s",
	ir.Equal:     "%s == %s",
	ir.Unordered: "%s != %s",
	ir.IntLess:   "int(%s) < int(%s)",
	ir.IntEqual:  "%s == %s",
}

var laneTypes = map[ir.Kind]string{ir.Float: "float", ir.Uint: "uint", ir.Half: "uint"}

// float and word are inputs that a function reads by name.
func float(name string) ir.F {
	return ir.F{Node: &ir.Node{Op: ir.OpScalar, Kind: ir.Float, Name: name}}
}
func word(name string) ir.U { return ir.U{Node: &ir.Node{Op: ir.OpScalar, Kind: ir.Uint, Name: name}} }

// function emits straight-line code. Its result is a format with a %s for each output.
func function(signature, result string, outputs ...*ir.Node) string {
	var body strings.Builder
	temporaries := map[*ir.Node]string{}
	spell := func(nodes []*ir.Node) (spelt []any) {
		for _, n := range nodes {
			spelt = append(spelt, spelling(n, temporaries))
		}
		return spelt
	}
	for _, n := range ir.Reachable(outputs...) {
		if n.Op != ir.OpScalar && n.Op != ir.OpConst {
			name := fmt.Sprint("t", len(temporaries))
			fmt.Fprintf(&body, "    const %s %s = %s;\n", laneTypes[n.Kind], name, expression(n, spell(n.Args)))
			temporaries[n] = name
		}
	}
	return fmt.Sprintf("\nstatic inline %s {\n%s    return %s;\n}\n", signature, &body, fmt.Sprintf(result, spell(outputs)...))
}

func spelling(n *ir.Node, temporaries map[*ir.Node]string) string {
	switch {
	case n.Op == ir.OpScalar:
		return n.Name
	case n.Op == ir.OpConst && n.Kind == ir.Float:
		return floatLiteral(math.Float32frombits(n.Imm))
	case n.Op == ir.OpConst:
		return fmt.Sprintf("%#xu", n.Imm)
	case temporaries[n] == "":
		panic(fmt.Sprintf("operation %d is used before it is made", n.Op))
	}
	return temporaries[n]
}

func expression(n *ir.Node, args []any) string {
	switch n.Op {
	case ir.OpCast:
		return fmt.Sprintf("as_type<%s>(%s)", laneTypes[n.Kind], args[0])
	case ir.OpSelect:
		return fmt.Sprintf(tests[n.Test]+" ? %s : %s", args...)
	case ir.OpShl, ir.OpShr, ir.OpSar:
		args = append(args, n.Imm)
	}
	format, ok := expressions[n.Op]
	if !ok {
		panic(fmt.Sprintf("operation %d has no Metal form", n.Op))
	}
	return fmt.Sprintf(format, args...)
}

func floatLiteral(x float32) string {
	if magnitude := math.Abs(float64(x)); x == 0 || magnitude >= 0x1p-126 && magnitude <= math.MaxFloat32 {
		return strconv.FormatFloat(float64(x), 'e', -1, 32) + "f"
	}
	return fmt.Sprintf("as_type<float>(%#xu)", math.Float32bits(x))
}
