package x86

import (
	"fmt"

	"goptim/gosrc/gen/machine"
	"goptim/gosrc/internal/ir"
)

func (e *emitter) base(s *ir.Stream) string { return streamRegisters[s.Among(e.streams)] }

func (e *emitter) address(s *ir.Stream, copyIndex int) string {
	return fmt.Sprintf("%d(%s)(AX*%d)", s.Displacement+copyIndex*e.lanes*s.Size, e.base(s), s.Size)
}

func (e *emitter) access(n *ir.Node, args []value, copyIndex int) value {
	s := n.Stream
	address := e.address(s, copyIndex)
	block := fmt.Sprintf("(%s)(DX*4)", e.base(s))
	packedHalves := n.Kind == ir.Half && e.level >= AVX2
	switch {
	case n.Op == ir.OpLoadBlock:
		return e.Emit(machine.Instr{Text: e.broadcast(block).Text, PerBlock: true})
	case n.Op == ir.OpStoreBlockMax:
		e.storeBlockMax(s.Index, block, args[0])
	case n.Op == ir.OpSum && e.double:
		e.accumulate(e.base(s), copyIndex, args[0])
	case n.Op == ir.OpSum, n.Op == ir.OpSumSquares:
		e.sum(n.Op, e.base(s), args[0], copyIndex)
	case e.double && s.Size == 2 && n.Op == ir.OpLoad:
		return e.read(e.vex("CVTPS2PD") + " " + address + ", {d}")
	case e.double && s.Size == 2:
		narrow := map[int]string{4: "CVTPD2PS", 8: "VCVTPD2PSY", 16: "VCVTPD2PS"}[e.lanes]
		e.write(e.spell("MOVQ", "VMOVUPS")+" {0:h}, "+address, e.op(narrow+" {0}, {d:h}", args[0]))
	case n.Op == ir.OpLoad && packedHalves:
		return e.read("VCVTPH2PS " + address + ", {d}") // from or to memory, a conversion needs no shuffle
	case n.Op == ir.OpLoad && n.Imm != 0:
		return e.loadHigh(address)
	case n.Op == ir.OpLoad && s.Size == 8:
		return e.loadEven(*s, copyIndex)
	case n.Op == ir.OpLoad && s.Signed:
		return e.loadSigned(address)
	case n.Op == ir.OpLoad:
		return e.load(address, s.Size)
	case packedHalves:
		e.write("VCVTPS2PH $0, {0}, "+address, args[0].Args[0])
	case s.Size == 4 || e.level == AVX512:
		e.store(address, s, args[0])
	case e.copies%2 != 0:
		panic("a narrow store takes two vectors at once, so its kernel must be unrolled")
	case copyIndex%2 == 0:
		e.unpacked = args[0]
	default:
		e.storeTwo(e.address(s, copyIndex-1), s, e.unpacked, args[0])
	}
	return nil
}

func (e *emitter) read(text string) value { return e.Emit(machine.Instr{Text: text, Varying: true}) }

func (e *emitter) write(text string, v value) {
	e.Emit(machine.Instr{Text: text, Args: []value{v}, Effect: true})
}

func (e *emitter) load(address string, size int) value {
	switch {
	case size == 4:
		return e.read(e.vex("MOVUPS") + " " + address + ", {d}")
	case e.level > SSE2:
		return e.read(map[int]string{1: "VPMOVZXBD ", 2: "VPMOVZXWD "}[size] + address + ", {d}")
	}
	var words value
	if size == 1 {
		words = e.binary(mnemonic{sse: "PUNPCKLBW"}, e.read("MOVSS "+address+", {d}"), e.constant(0))
	} else {
		words = e.read("MOVQ " + address + ", {d}")
	}
	return e.binary(mnemonic{sse: "PUNPCKLWL"}, words, e.constant(0))
}

func (e *emitter) loadHigh(address string) value {
	switch e.lanes {
	case 4:
		return e.binary(mnemonic{sse: "PUNPCKLWL", avx: "VPUNPCKLWD"}, e.constant(0), e.read(e.vex("MOVQ")+" "+address+", {d}"))
	case 8:
		// Both halves of the vector get all the words, for free. Lane i takes two zeros, then bytes 2i and 2i+1.
		order := e.binary(intAdd, e.multiples(0x02020000), e.constant(0x01008080))
		return e.binary(mnemonic{avx: "VPSHUFB"}, e.read("VBROADCASTI128 "+address+", {d}"), order)
	default:
		return e.shift(shiftLeft, e.load(address, 2), 16)
	}
}

// loadEven takes every other word of two vectors.
func (e *emitter) loadEven(s ir.Stream, copyIndex int) value {
	first := e.load(e.address(&s, copyIndex), 4)
	s.Displacement += 4 * e.lanes
	second := e.load(e.address(&s, copyIndex), 4)
	if e.lanes == 16 {
		return e.Emit(machine.Instr{Text: "VPERMT2D {1}, {2}, {d}", Args: []value{first, second, e.multiples(2)}, Tied: true})
	}
	even := e.binary(mnemonic{sse: "SHUFPS $0x88,", avx: "VSHUFPS $0x88,"}, first, second)
	if e.lanes == 8 { // each half was shuffled on its own
		return e.op("VPERMQ $0xd8, {0}, {d}", even)
	}
	return even
}

func (e *emitter) loadSigned(address string) value {
	if e.level > SSE2 {
		return e.read("VPMOVSXWD " + address + ", {d}")
	}
	words := e.read("MOVQ " + address + ", {d}")
	return e.shift(shiftSign, e.binary(mnemonic{sse: "PUNPCKLWL"}, words, words), 16)
}

// store writes whole lanes, or narrows them as only AVX-512 can.
func (e *emitter) store(address string, s *ir.Stream, v value) {
	move := map[int]string{1: "VPMOVDB", 2: "VPMOVDW", 4: e.vex("MOVUPS")}[s.Size]
	if s.Signed {
		move = "VPMOVSDW"
	}
	e.write(move+" {0}, "+address, v)
}

// storeTwo narrows two consecutive vectors, which share the instructions that pack them.
func (e *emitter) storeTwo(address string, s *ir.Stream, a, b value) {
	pack := mnemonic{sse: "PACKSSLW", avx: "VPACKUSDW"}
	if s.Signed {
		pack.avx = "VPACKSSDW"
	} else if s.Size == 2 && e.level == SSE2 {
		// SSE2 packs only with signed saturation, so words must first look signed.
		a = e.shift(shiftSign, e.shift(shiftLeft, a, 16), 16)
		b = e.shift(shiftSign, e.shift(shiftLeft, b, 16), 16)
	}
	words := e.binary(pack, a, b)
	switch {
	case s.Size == 2 && e.lanes == 8: // each half was packed on its own, so the quarters are out of order
		e.write("VMOVUPS {0}, "+address, e.op("VPERMQ $0xd8, {0}, {d}", words))
	case s.Size == 2:
		e.write(e.vex("MOVUPS")+" {0}, "+address, words)
	case e.lanes == 8:
		bytes := e.op("VPACKUSWB {1:x}, {0:x}, {d:x}", words, e.op("VEXTRACTI128 $1, {0}, {d:x}", words))
		e.write("VMOVUPS {0:x}, "+address, e.op("VPSHUFD $0xd8, {0:x}, {d:x}", bytes))
	default:
		e.write(e.vex("MOVQ")+" {0}, "+address, e.binary(mnemonic{sse: "PACKUSWB", avx: "VPACKUSWB"}, words, words))
	}
}

func (e *emitter) storeBlockMax(stream int, address string, v value) {
	largest := e.blockMax[stream]
	if largest == nil {
		largest = e.Carry(e.constant(0))
		e.blockMax[stream] = largest
		e.In(machine.BlockEnd, func() {
			e.write(e.vex("MOVSS")+" {0:x}, "+address, e.horizontalMax(largest))
			e.Update(largest, e.form(and, largest, e.constant(0)))
		})
	}
	e.Update(largest, e.form(maxFloat, largest, v))
}

// horizontalMax leaves the largest lane in the first.
func (e *emitter) horizontalMax(v value) value {
	if e.lanes == 16 {
		v = e.binary(maxFloat, v, e.op("VEXTRACTF64X4 $1, {0}, {d:y}", v))
	}
	if e.lanes >= 8 {
		extract := "VEXTRACTF128"
		if e.level == AVX512 {
			extract = "VEXTRACTF32X4"
		}
		v = e.binary(maxFloat, v, e.op(extract+" $1, {0:y}, {d:x}", v))
	}
	v = e.binary(maxFloat, e.shuffle(v, 0x4e), v)
	return e.binary(maxFloat, e.shuffle(v, 0xb1), v)
}

func (e *emitter) sum(op ir.Op, base string, v value, copyIndex int) {
	upper := map[int]string{
		4:  e.spell("PSHUFD", "VPSHUFD") + " $0x4e, {0}, {d}",
		8:  "VEXTRACTF128 $1, {0}, {d:h}",
		16: "VEXTRACTF64X4 $1, {0}, {d:h}",
	}[e.lanes]
	for half, floats := range []value{v, e.op(upper, v)} {
		terms := e.op(e.vex("CVTPS2PD")+" {0:h}, {d}", floats)
		if op == ir.OpSumSquares {
			terms = e.binary(mnemonic{"MULPD", "VMULPD", true}, terms, terms)
		}
		e.accumulate(base, 2*copyIndex+half, terms)
	}
}

// accumulate adds float64s to one of the vectors of sums in a stream, which stays in a register until the loop ends.
func (e *emitter) accumulate(base string, vector int, terms value) {
	address := fmt.Sprintf("%d(%s)", vector*4*e.lanes, base)
	sums := e.Carry(e.op(e.vex("MOVUPS") + " " + address + ", {d}"))
	e.Update(sums, e.form(mnemonic{"ADDPD", "VADDPD", true}, sums, terms))
	e.In(machine.Finish, func() { e.write(e.vex("MOVUPS")+" {0}, "+address, sums) })
}
