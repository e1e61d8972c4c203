package neon

import (
	"fmt"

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
	blockMax map[int]value // by stream
}

// encoding is an instruction's word with its register fields clear, and its GNU spelling.
type encoding struct {
	word uint32
	text string
}

func (c encoding) of(args ...value) machine.Instr {
	return machine.Instr{Word: c.word, Text: c.text, Args: args}
}

func binary(word uint32, name, shape string) encoding {
	return encoding{word, fmt.Sprintf("%s v{d}.%[2]s, v{0}.%[2]s, v{1}.%[2]s", name, shape)}
}

func unary(word uint32, name, to, from string) encoding {
	return encoding{word, fmt.Sprintf("%s v{d}.%s, v{0}.%s", name, to, from)}
}

var (
	intAdd  = binary(0x4ea08400, "add", "4s")
	intMax  = binary(0x4ea06400, "smax", "4s")
	and     = binary(0x4e201c00, "and", "16b")
	greater = binary(0x6ea0e400, "fcmgt", "4s")
	equal   = binary(0x4e20e400, "fcmeq", "4s")

	direct = map[ir.Op]encoding{
		ir.OpAdd: binary(0x4e20d400, "fadd", "4s"), ir.OpSub: binary(0x4ea0d400, "fsub", "4s"),
		ir.OpMul: binary(0x6e20dc00, "fmul", "4s"), ir.OpDiv: binary(0x6e20fc00, "fdiv", "4s"),
		ir.OpAnd: and, ir.OpOr: binary(0x4ea01c00, "orr", "16b"), ir.OpXor: binary(0x6e201c00, "eor", "16b"),
		ir.OpIntAdd: intAdd, ir.OpIntSub: binary(0x6ea08400, "sub", "4s"), ir.OpIntMul: binary(0x4ea09c00, "mul", "4s"),
		ir.OpHighHalves: binary(0x4e406800, "trn2", "8h"),
		ir.OpIntMax:     intMax, ir.OpIntMin: binary(0x4ea06c00, "smin", "4s"),
		ir.OpSqrt: unary(0x6ea1f800, "fsqrt", "4s", "4s"), ir.OpAbs: unary(0x4ea0f800, "fabs", "4s", "4s"),
		ir.OpIntToFloat: unary(0x4e21d800, "scvtf", "4s", "4s"), ir.OpTrunc: unary(0x4ea1b800, "fcvtzs", "4s", "4s"),
		ir.OpToHalf: unary(0x0e216800, "fcvtn", "4h", "4s"), ir.OpFromHalf: unary(0x0e217800, "fcvtl", "4s", "4h"),
	}
)

func (e *emitter) lower(n *ir.Node, args []value, copyIndex int) value {
	if c, ok := direct[n.Op]; ok {
		return e.op(c, args...)
	}
	switch n.Op {
	case ir.OpConst:
		return e.constant(n.Imm)
	case ir.OpScalar:
		if e.double {
			return e.Emit(machine.Instr{Text: fmt.Sprintf("MOVD %d(R1), R3\nVDUP R3, V{d}.D2", n.Imm)})
		}
		return e.Emit(machine.Instr{Text: fmt.Sprintf("MOVWU %d(R1), R3\nVDUP R3, V{d}.S4", n.Imm)})
	case ir.OpLane:
		return e.ramps.At(args[0], args[1], copyIndex)
	case ir.OpShl:
		return e.shift(0x4f005400|(32+n.Imm)<<16, "shl", args[0], n.Imm)
	case ir.OpShr:
		return e.shift(0x6f000400|(64-n.Imm)<<16, "ushr", args[0], n.Imm)
	case ir.OpSar:
		return e.shift(0x4f000400|(64-n.Imm)<<16, "sshr", args[0], n.Imm)
	case ir.OpMax: // fmax and fmin treat NaN and signed zeros differently
		return e.choose(ir.Less, args[1], args[0], args[0], args[1])
	case ir.OpMin:
		return e.choose(ir.Less, args[0], args[1], args[0], args[1])
	case ir.OpIntMulHigh:
		low := e.op(encoding{0x2ea0c000, "umull v{d}.2d, v{0}.2s, v{1}.2s"}, args...)
		high := e.op(encoding{0x6ea0c000, "umull2 v{d}.2d, v{0}.4s, v{1}.4s"}, args...)
		return e.op(binary(0x4e805800, "uzp2", "4s"), low, high)
	case ir.OpSelect:
		return e.choose(n.Test, args[0], args[1], args[2], args[3])
	default:
		return e.access(n, args, copyIndex)
	}
}

func (e *emitter) op(c encoding, args ...value) value { return e.Emit(c.of(args...)) }

func (e *emitter) shift(word uint32, name string, a value, by uint32) value {
	return e.op(encoding{word, fmt.Sprintf("%s v{d}.4s, v{0}.4s, #%d", name, by)}, a)
}

func (e *emitter) constant(bits uint32) value {
	if e.double {
		return e.Emit(machine.Instr{Text: "MOVD $" + e.file.DoubleConstant(machine.Widened(bits)) + ", R3\nVLD1R (R3), [V{d}.D2]"})
	}
	return e.Emit(machine.Instr{Text: "MOVD $" + e.file.Constant(bits) + ", R3\nVLD1R (R3), [V{d}.S4]"})
}

func (e *emitter) choose(test ir.Test, a, b, then, otherwise value) value {
	var mask value
	switch test {
	case ir.Less:
		mask = e.op(greater, b, a)
	case ir.LessEqual:
		mask = e.op(binary(0x6e20e400, "fcmge", "4s"), b, a)
	case ir.Equal:
		mask = e.op(equal, a, b)
	case ir.Unordered:
		mask, then, otherwise = e.op(equal, a, b), otherwise, then
	case ir.IntLess:
		mask = e.op(binary(0x4ea03400, "cmgt", "4s"), b, a)
	case ir.IntEqual:
		mask = e.op(binary(0x6ea08c00, "cmeq", "4s"), a, b)
	}
	switch e.constant(0) {
	case otherwise:
		return e.op(and, then, mask)
	case then:
		return e.op(binary(0x4e601c00, "bic", "16b"), otherwise, mask)
	}
	pick := encoding{0x6e601c00, "bsl v{d}.16b, v{1}.16b, v{2}.16b"}.of(mask, then, otherwise)
	pick.Tied = true
	return e.Emit(pick)
}

func (e *emitter) access(n *ir.Node, args []value, copyIndex int) value {
	s := n.Stream
	move := map[int]string{1: "FMOVS", 2: "FMOVD", 4: "FMOVQ"}[s.Size]
	address := fmt.Sprintf("%d(%s)", s.Displacement+copyIndex*lanes*s.Size, e.base(s))
	packed := n.Kind == ir.Uint && s.Size < 4
	extend, narrow := unary(0x2f10a400, "uxtl", "4s", "4h"), unary(0x0e612800, "xtn", "4h", "4s")
	if s.Signed {
		extend, narrow = unary(0x0f10a400, "sxtl", "4s", "4h"), unary(0x0e614800, "sqxtn", "4h", "4s")
	}
	if e.double {
		packed, extend, narrow = s.Size == 2, unary(0x0e617800, "fcvtl", "2d", "2s"), unary(0x0e616800, "fcvtn", "2s", "2d")
	}
	if n.Imm != 0 {
		extend = encoding{0x2e613800, "shll v{d}.4s, v{0}.4h, #16"}
	}
	switch n.Op {
	case ir.OpLoadBlock:
		return e.Emit(machine.Instr{Text: "VLD1R (" + e.base(s) + "), [V{d}.S4]", PerBlock: true})
	case ir.OpLoad:
		if s.Size == 8 {
			return e.loadEven(s, copyIndex)
		}
		v := e.Emit(machine.Instr{Text: move + " " + address + ", F{d}", Varying: true})
		if s.Size == 1 {
			v = e.op(unary(0x2f08a400, "uxtl", "8h", "8b"), v)
		}
		if packed {
			v = e.op(extend, v)
		}
		return v
	case ir.OpStore:
		v := args[0]
		if packed {
			v = e.op(narrow, v)
		}
		if s.Size == 1 {
			v = e.op(unary(0x0e212800, "xtn", "8b", "8h"), v)
		}
		e.write(move+" F{0}, "+address, v)
	case ir.OpStoreBlockMax:
		e.storeBlockMax(s, args[0])
	default:
		e.sum(n.Op, s, args[0], copyIndex)
	}
	return nil
}

// loadEven takes every other word of two vectors.
func (e *emitter) loadEven(s *ir.Stream, copyIndex int) value {
	vector := func(number int) value {
		address := fmt.Sprintf("%d(%s)", s.Displacement+(2*copyIndex+number)*16, e.base(s))
		return e.Emit(machine.Instr{Text: "FMOVQ " + address + ", F{d}", Varying: true})
	}
	return e.op(binary(0x4e801800, "uzp1", "4s"), vector(0), vector(1))
}

func (e *emitter) write(text string, v value) {
	e.Emit(machine.Instr{Text: text, Args: []value{v}, Effect: true})
}

// storeBlockMax compares as integers, which orders floats that are neither negative nor NaN.
func (e *emitter) storeBlockMax(s *ir.Stream, v value) {
	largest := e.blockMax[s.Index]
	if largest == nil {
		largest = e.Carry(e.constant(0))
		e.blockMax[s.Index] = largest
		e.In(machine.BlockEnd, func() {
			e.write("FMOVS F{0}, ("+e.base(s)+")", e.op(encoding{0x6eb0a800, "umaxv s{d}, v{0}.4s"}, largest))
			e.Update(largest, and.of(largest, e.constant(0)))
		})
	}
	e.Update(largest, intMax.of(largest, v))
}

func (e *emitter) sum(op ir.Op, s *ir.Stream, v value, copyIndex int) {
	if e.double {
		e.accumulate(s, copyIndex, v)
		return
	}
	for half, widen := range []encoding{unary(0x0e617800, "fcvtl", "2d", "2s"), unary(0x4e617800, "fcvtl2", "2d", "4s")} {
		terms := e.op(widen, v)
		if op == ir.OpSumSquares {
			terms = e.op(binary(0x6e60dc00, "fmul", "2d"), terms, terms)
		}
		e.accumulate(s, 2*copyIndex+half, terms)
	}
}

// accumulate adds float64s to one of the vectors of sums in a stream, which stays in a register until the loop ends.
func (e *emitter) accumulate(s *ir.Stream, vector int, terms value) {
	address := fmt.Sprintf("%d(%s)", vector*16, e.base(s))
	sums := e.Carry(e.Emit(machine.Instr{Text: "FMOVQ " + address + ", F{d}"}))
	e.Update(sums, binary(0x4e60d400, "fadd", "2d").of(sums, terms))
	e.In(machine.Finish, func() { e.write("FMOVQ F{0}, "+address, sums) })
}
