package x86

import (
	"fmt"
	"math"

	"goptim/gosrc/gen/machine"
	"goptim/gosrc/internal/ir"
)

type value = *machine.Instr

type emitter struct {
	target
	*machine.Program
	file     *machine.File
	streams  []ir.Stream
	ramps    machine.Ramps
	copies   int           // of the formula in one iteration
	unpacked value         // the first of two vectors that are narrowed together
	blockMax map[int]value // by stream
}

// mnemonic is an instruction as Go's assembler spells it for SSE and for AVX.
type mnemonic struct {
	sse, avx string
	commutes bool
}

var (
	intAdd     = mnemonic{"PADDL", "VPADDD", true}
	and        = mnemonic{"ANDPS", "VANDPS", true}
	andNot     = mnemonic{"ANDNPS", "VANDNPS", false} // ^first & second
	or         = mnemonic{"ORPS", "VORPS", true}
	maxFloat   = mnemonic{"MAXPS", "VMAXPS", false}
	mulEven    = mnemonic{"PMULULQ", "VPMULUDQ", true}
	shiftLeft  = mnemonic{sse: "PSLLL", avx: "VPSLLD"}
	shiftRight = mnemonic{sse: "PSRLL", avx: "VPSRLD"}
	shiftSign  = mnemonic{sse: "PSRAL", avx: "VPSRAD"}
	binaryOps  = map[ir.Op]mnemonic{
		ir.OpAdd: {"ADDPS", "VADDPS", true}, ir.OpSub: {"SUBPS", "VSUBPS", false},
		ir.OpMul: {"MULPS", "VMULPS", true}, ir.OpDiv: {"DIVPS", "VDIVPS", false},
		ir.OpMax: maxFloat, ir.OpMin: {"MINPS", "VMINPS", false},
		ir.OpAnd: and, ir.OpOr: or, ir.OpXor: {"XORPS", "VXORPS", true},
		ir.OpIntAdd: intAdd, ir.OpIntSub: {"PSUBL", "VPSUBD", false},
	}
	unaryOps = map[ir.Op]mnemonic{
		ir.OpSqrt:       {sse: "SQRTPS", avx: "VSQRTPS"},
		ir.OpIntToFloat: {sse: "CVTPL2PS", avx: "VCVTDQ2PS"},
		ir.OpTrunc:      {sse: "CVTTPS2PL", avx: "VCVTTPS2DQ"},
	}
	shiftOps = map[ir.Op]mnemonic{ir.OpShl: shiftLeft, ir.OpShr: shiftRight, ir.OpSar: shiftSign}

	predicates = map[ir.Test]int{ir.Equal: 0, ir.Less: 1, ir.LessEqual: 2, ir.Unordered: 3, ir.IntEqual: 0, ir.IntLess: 1}
)

func (e *emitter) lower(n *ir.Node, args []value, copyIndex int) value {
	if m, ok := binaryOps[n.Op]; ok {
		return e.binary(m, args[0], args[1])
	}
	if m, ok := unaryOps[n.Op]; ok {
		return e.op(e.spell(m.sse, m.avx)+" {0}, {d}", args[0])
	}
	if m, ok := shiftOps[n.Op]; ok {
		return e.shift(m, args[0], n.Imm)
	}
	switch n.Op {
	case ir.OpConst:
		return e.constant(n.Imm)
	case ir.OpScalar:
		return e.Emit(e.broadcast(fmt.Sprintf("%d(SI)", n.Imm)))
	case ir.OpLane:
		return e.ramps.At(args[0], args[1], copyIndex)
	case ir.OpHighHalves:
		return e.highHalves(args[0], args[1])
	case ir.OpAbs:
		if e.double {
			return e.binary(and, args[0], e.Emit(e.broadcast(e.file.DoubleConstant(math.MaxInt64))))
		}
		return e.binary(and, args[0], e.constant(0x7fffffff))
	case ir.OpIntMul, ir.OpIntMulHigh:
		return e.multiply(n, args[0], args[1])
	case ir.OpIntMax:
		return e.extreme("VPMAXSD", args[0], args[1])
	case ir.OpIntMin:
		return e.extreme("VPMINSD", args[0], args[1])
	case ir.OpToHalf:
		return e.op("VCVTPS2PH $0, {0}, {d:h}", args[0])
	case ir.OpFromHalf:
		if n.Args[0].Op == ir.OpLoad { // which has converted it
			return args[0]
		}
		return e.op("VCVTPH2PS {0:h}, {d}", args[0])
	case ir.OpSelect:
		return e.choose(n.Test, args[0], args[1], args[2], args[3])
	default:
		return e.access(n, args, copyIndex)
	}
}

func (e *emitter) op(text string, args ...value) value {
	return e.Emit(machine.Instr{Text: text, Args: args})
}

func (e *emitter) form(m mnemonic, a, b value) machine.Instr {
	return machine.Instr{
		Text: e.spell(m.sse+" {1}, {d}", m.avx+" {1}, {0}, {d}"), Args: []value{a, b},
		Tied: e.level == SSE2, Commutes: m.commutes, Memory: true,
	}
}

func (e *emitter) binary(m mnemonic, a, b value) value { return e.Emit(e.form(m, a, b)) }

func (e *emitter) shift(m mnemonic, a value, by uint32) value {
	text := fmt.Sprintf(e.spell(m.sse+" $%d, {d}", m.avx+" $%d, {0}, {d}"), by)
	return e.Emit(machine.Instr{Text: text, Args: []value{a}, Tied: e.level == SSE2})
}

// shuffle reorders the lanes of each 128 bits.
func (e *emitter) shuffle(a value, order int) value {
	name := e.vex("PSHUFD")
	if e.level == AVX {
		name = "VPERMILPS" // the integer form is only 128 bits wide
	}
	return e.op(fmt.Sprintf("%s $%#x, {0}, {d}", name, order), a)
}

func (e *emitter) broadcast(address string) machine.Instr {
	if e.double {
		return machine.Instr{Text: fmt.Sprintf(e.spell("MOVSD %s, {d}\nSHUFPD $0, {d}, {d}", "VBROADCASTSD %s, {d}"), address)}
	}
	return machine.Instr{Text: fmt.Sprintf(e.spell("MOVSS %s, {d}\nSHUFPS $0, {d}, {d}", "VBROADCASTSS %s, {d}"), address)}
}

func (e *emitter) constant(bits uint32) value {
	if e.double {
		return e.Emit(e.broadcast(e.file.DoubleConstant(machine.Widened(bits))))
	}
	return e.Emit(e.broadcast(e.file.Constant(bits)))
}

// multiples is the first multiples of a constant, one in each lane.
func (e *emitter) multiples(of uint32) value {
	return e.op(e.vex("MOVUPS") + " " + e.file.Ramp(of) + ", {d}")
}

func (e *emitter) highHalves(a, b value) value {
	low := e.shift(shiftRight, a, 16)
	if e.level == AVX || e.level == AVX2 { // AVX-512 has this blend only in its BW part
		return e.binary(mnemonic{avx: "VPBLENDW $0xaa,"}, low, b)
	}
	return e.binary(or, low, e.binary(and, b, e.constant(0xffff0000)))
}

func (e *emitter) multiply(n *ir.Node, a, b value) value {
	high := n.Op == ir.OpIntMulHigh
	if !high && n.Imm == 0 && e.level > SSE2 {
		return e.binary(mnemonic{avx: "VPMULLD", commutes: true}, a, b)
	}
	// Doubling each lane brings the products out in order, so one shuffle collects their high or low halves.
	products := func(double mnemonic) value { return e.binary(mulEven, e.binary(double, a, a), e.binary(double, b, b)) }
	first, second := products(mnemonic{sse: "PUNPCKLLQ", avx: "VPUNPCKLDQ"}), products(mnemonic{sse: "PUNPCKHLQ", avx: "VPUNPCKHDQ"})
	if high {
		return e.binary(mnemonic{sse: "SHUFPS $0xdd,", avx: "VSHUFPS $0xdd,"}, first, second)
	}
	return e.binary(mnemonic{sse: "SHUFPS $0x88,", avx: "VSHUFPS $0x88,"}, first, second)
}

func (e *emitter) extreme(name string, a, b value) value {
	switch {
	case e.level > SSE2:
		return e.binary(mnemonic{avx: name, commutes: true}, a, b)
	case name == "VPMAXSD":
		return e.choose(ir.IntLess, a, b, b, a)
	default:
		return e.choose(ir.IntLess, a, b, a, b)
	}
}

func (e *emitter) choose(test ir.Test, a, b, then, otherwise value) value {
	if e.level == AVX512 {
		compare := "VCMPPS"
		if test >= ir.IntLess {
			compare = "VPCMPD"
		}
		text := fmt.Sprintf("%s $%d, {1}, {0}, K1\nVBLENDMPS {2}, {3}, K1, {d}", compare, predicates[test])
		return e.op(text, a, b, then, otherwise)
	}
	switch mask, zero := e.mask(test, a, b), e.constant(0); {
	case otherwise == zero:
		return e.binary(and, mask, then)
	case then == zero:
		return e.binary(andNot, mask, otherwise)
	case e.level == SSE2:
		return e.binary(or, e.binary(and, then, mask), e.binary(andNot, mask, otherwise))
	default:
		return e.Emit(machine.Instr{Text: "VBLENDVPS {2}, {1}, {0}, {d}", Args: []value{otherwise, then, mask}, Memory: true})
	}
}

func (e *emitter) mask(test ir.Test, a, b value) value {
	switch test {
	case ir.IntLess:
		return e.binary(mnemonic{"PCMPGTL", "VPCMPGTD", false}, b, a)
	case ir.IntEqual:
		return e.binary(mnemonic{"PCMPEQL", "VPCMPEQD", true}, a, b)
	default:
		compare := e.form(mnemonic{}, a, b)
		compare.Text = fmt.Sprintf(e.spell("CMPPS {1}, {d}, $%d", "VCMPPS $%d, {1}, {0}, {d}"), predicates[test])
		return e.Emit(compare)
	}
}
