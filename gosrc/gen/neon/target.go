// Package neon emits Go assembly for ARM's 128-bit vectors.
//
// Go's assembler lacks most vector float instructions, so arithmetic is written as encoded words. Each has
// its GNU spelling in a comment, which a test compares with a disassembler's.
package neon

import (
	"fmt"
	"strconv"
	"strings"

	"goptim/gosrc/gen/machine"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/ir"
)

// General registers: R0 counts lanes up to R2, R1 is the scalars, R3 scratch, R4 the stack slots,
// and R5 onward the streams, which advance as the loop goes.
const (
	firstStreamRegister = 5
	lanes               = 4
)

// Assemble returns the text of an assembly file with one function per kernel.
func Assemble(kernels []*ir.Kernel, name func(*ir.Kernel) string) string {
	var file machine.File
	for _, k := range kernels {
		e := emitter{
			target: target{k.Double}, Program: machine.NewProgram(), file: &file,
			streams: append(k.Streams(), k.Hints...), blockMax: map[int]value{},
		}
		e.function(k, name(k))
	}
	return file.String()
}

func (e *emitter) base(s *ir.Stream) string {
	return fmt.Sprintf("R%d", firstStreamRegister+s.Among(e.streams))
}

func (e *emitter) function(k *ir.Kernel, name string) {
	e.ramps = machine.Ramps{
		Program: e.Program, Lanes: lanes, Constant: e.constant,
		Counting: func() value { return e.Emit(machine.Instr{Text: "MOVD $" + e.file.Ramp(1) + ", R3\nFMOVQ (R3), F{d}"}) },
		Times:    func(a, b value) value { return e.op(direct[ir.OpIntMul], a, b) },
		Plus:     func(a, b value) machine.Instr { return intAdd.of(a, b) },
	}
	copies := machine.Copies(k, lanes)
	stride := copies * lanes
	machine.Lower(k, copies, true, e.lower)
	e.ramps.Advance(copies)
	code, f := e.Allocate(e.target), e.file

	frame := 16 * (code.Slots + 1)
	f.Function(name, frame)
	f.Line("MOVD streams+0(FP), R0")
	for _, s := range e.streams {
		f.Line("MOVD %d(R0), %s", 8*s.Index, e.base(&s))
	}
	f.Line("MOVD args+8(FP), R1")
	f.Line("MOVD n+16(FP), R2")
	if k.Paired {
		f.Line("LSR $1, R2")
	}
	if k.Double {
		f.Line("LSL $1, R2")
	}
	f.Line("MOVD $slots-%d(SP), R4", frame)
	f.Line("MOVD ZR, R0")
	f.Lines(code.Lines[machine.Setup])
	f.Line("B test")

	blocks, next := k.Has(ir.OpLoadBlock, ir.OpStoreBlockMax), "loop"
	if blocks {
		next = "block"
		f.Label(next)
		f.Lines(code.Lines[machine.BlockStart])
	}
	f.Label("loop")
	f.Lines(code.Lines[machine.Body])
	for _, s := range e.streams {
		if s.Far {
			f.Line("PRFM %d(%s), PLDL1KEEP", machine.PrefetchDistance, e.base(&s))
		}
		if s.Size > 0 {
			f.Line("ADD $%d, %s", stride*s.Size, e.base(&s))
		}
	}
	f.Line("ADD $%d, R0", stride)
	if blocks {
		f.Line("TST $%d, R0", dtype.QuantBlock-1)
		f.Line("BNE loop")
		f.Lines(code.Lines[machine.BlockEnd])
		for _, s := range e.streams {
			if s.Size == 0 {
				f.Line("ADD $4, %s", e.base(&s))
			}
		}
	}

	f.Label("test")
	f.Lines([]string{"CMP R2, R0", "BLT " + next})
	f.Lines(code.Lines[machine.Finish])
	f.Line("RET")
}

type target struct{ double bool }

func (target) Registers() int { return 32 }

func (target) Register(number int, _ string) string { return strconv.Itoa(number) }

func (target) Slot(number int) string { return fmt.Sprintf("%d(R4)", 16*number) }

func (target) Move(to, from int) string { return fmt.Sprintf("VMOV V%d.B16, V%d.B16", from, to) }

func (target) Reload(register int, slot string) string {
	return fmt.Sprintf("FMOVQ %s, F%d", slot, register)
}

func (target) Spill(slot string, register int) string {
	return fmt.Sprintf("FMOVQ F%d, %s", register, slot)
}

func (t target) Encode(in *machine.Instr, text string, result int, args []int) string {
	if in.Word == 0 {
		return text
	}
	if in.Tied {
		args = args[1:]
	}
	word := in.Word | uint32(result)
	if t.double && strings.HasPrefix(text, "f") { // one bit makes any float instruction's lanes 64 bits wide
		word, text = word|1<<22, strings.ReplaceAll(text, ".4s", ".2d")
	}
	for i, register := range args {
		word |= uint32(register) << []int{5, 16}[i]
	}
	return fmt.Sprintf("WORD $0x%08x // %s", word, text)
}
