// Package x86 emits Go assembly for SSE2, AVX, AVX2 and AVX-512.
package x86

import (
	"fmt"
	"regexp"

	"goptim/gosrc/gen/machine"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/ir"
)

// Level is an x86 instruction set. Each includes those before it.
type Level int

// The instruction sets. AVX2 comes with F16C, and AVX512 is the F, VL and DQ parts.
const (
	SSE2 Level = iota
	AVX
	AVX2
	AVX512
)

// General registers: AX counts lanes up to CX, DX is the block, SI the scalars, DI the aligned stack slots,
// and these the streams. A shared library needs R15 to reach constants.
var streamRegisters = []string{"R8", "R9", "R10", "R11", "R12", "R13", "R14", "BX"}

type target struct {
	level  Level
	lanes  int // of 32 bits
	double bool
}

func (l Level) targetFor(k *ir.Kernel) target {
	switch {
	case l == AVX512:
		return target{l, 16, k.Double}
	case l == AVX2, l == AVX && !usesIntegers(k):
		return target{l, 8, k.Double}
	default: // AVX has 256-bit float operations but only 128-bit integer ones.
		return target{l, 4, k.Double}
	}
}

func usesIntegers(k *ir.Kernel) bool {
	for _, n := range k.Nodes() {
		if n.Kind != ir.Float {
			return true
		}
	}
	return false
}

// Assemble returns the text of an assembly file with one function per kernel.
func (l Level) Assemble(kernels []*ir.Kernel, name func(*ir.Kernel) string) string {
	var file machine.File
	for _, k := range kernels {
		e := emitter{
			target: l.targetFor(k), Program: machine.NewProgram(), file: &file,
			streams: append(k.Streams(), k.Hints...), blockMax: map[int]value{},
		}
		if len(e.streams) > len(streamRegisters) {
			panic(fmt.Sprintf("%s has more than %d streams, so its mix cannot be fused", k.Name, len(streamRegisters)))
		}
		e.function(k, name(k))
	}
	return file.String()
}

func (e *emitter) function(k *ir.Kernel, name string) {
	e.ramps = machine.Ramps{
		Program: e.Program, Lanes: e.lanes, Constant: e.constant,
		Counting: func() value { return e.multiples(1) },
		Times:    func(a, b value) value { return e.multiply(&ir.Node{Op: ir.OpIntMul}, a, b) },
		Plus:     func(a, b value) machine.Instr { return e.form(intAdd, a, b) },
	}
	e.copies = machine.Copies(k, e.lanes)
	stride := e.copies * e.lanes
	machine.Lower(k, e.copies, e.level >= AVX2, e.lower)
	e.ramps.Advance(e.copies)
	code, f := e.Allocate(e.target), e.file

	f.Function(name, code.Slots*4*e.lanes+64)
	f.Line("MOVQ streams+0(FP), AX")
	for _, s := range e.streams {
		f.Line("MOVQ %d(AX), %s", 8*s.Index, e.base(&s))
	}
	f.Line("MOVQ args+8(FP), SI")
	f.Line("MOVQ n+16(FP), CX")
	if k.Paired {
		f.Line("SHRQ $1, CX")
	}
	if k.Double {
		f.Line("SHLQ $1, CX")
	}
	f.Lines([]string{"LEAQ 63(SP), DI", "ANDQ $-64, DI", "XORL AX, AX", "XORL DX, DX"})
	f.Lines(code.Lines[machine.Setup])
	f.Lines([]string{"JMP test", "PCALIGN $32"})

	blocks, next := k.Has(ir.OpLoadBlock, ir.OpStoreBlockMax), "loop"
	if blocks {
		next = "block"
		f.Label(next)
		f.Lines(code.Lines[machine.BlockStart])
	}
	f.Label("loop")
	for _, s := range e.streams {
		for offset := 0; s.Far && offset < stride*s.Size; offset += machine.CacheLine {
			f.Line("PREFETCHT0 %d(%s)(AX*%d)", machine.PrefetchDistance+offset, e.base(&s), s.Size)
		}
	}
	f.Lines(code.Lines[machine.Body])
	f.Line("ADDQ $%d, AX", stride)
	if blocks {
		f.Line("TESTQ $%d, AX", dtype.QuantBlock-1)
		f.Line("JNE loop")
		f.Lines(code.Lines[machine.BlockEnd])
		f.Line("INCQ DX")
	}

	f.Label("test")
	f.Lines([]string{"CMPQ AX, CX", "JLT " + next})
	f.Lines(code.Lines[machine.Finish])
	if e.level >= AVX {
		f.Line("VZEROUPPER")
	}
	f.Line("RET")
}

func (t target) Registers() int {
	if t.level == AVX512 {
		return 32
	}
	return 16
}

// Register names a whole vector, or with a suffix its low half (h), 128 bits (x) or 256 bits (y).
func (t target) Register(number int, suffix string) string {
	lanes := map[string]int{"": t.lanes, "h": max(t.lanes/2, 4), "x": 4, "y": 8}[suffix]
	return fmt.Sprintf("%s%d", map[int]string{4: "X", 8: "Y", 16: "Z"}[lanes], number)
}

func (t target) Slot(number int) string { return fmt.Sprintf("%d(DI)", number*4*t.lanes) }

func (t target) Move(to, from int) string { return t.Reload(to, t.Register(from, "")) }

func (t target) Reload(register int, slot string) string {
	return fmt.Sprintf("%s %s, %s", t.vex("MOVAPS"), slot, t.Register(register, ""))
}

func (t target) Spill(slot string, register int) string {
	return fmt.Sprintf("%s %s, %s", t.vex("MOVAPS"), t.Register(register, ""), slot)
}

// singles matches the instructions that read a vector as float32s. Moves and bitwise ones serve float64 as they are.
var singles = regexp.MustCompile(`(ADD|SUB|MUL|DIV|SQRT|MAX|MIN|CMP|BLENDM|BLENDV)PS`)

func (t target) Encode(_ *machine.Instr, text string, _ int, _ []int) string {
	if t.double {
		return singles.ReplaceAllString(text, "${1}PD")
	}
	return text
}

// vex spells an instruction whose AVX name is its SSE name after a V.
func (t target) vex(name string) string { return t.spell(name, "V"+name) }

func (t target) spell(sse, avx string) string {
	if t.level == SSE2 {
		return sse
	}
	return avx
}
