package machine

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/kernel/call"
)

const (
	// PrefetchDistance is how many bytes ahead a loop asks for its far streams.
	PrefetchDistance = 2048
	// CacheLine is the number of bytes that one prefetch brings.
	CacheLine = 64
)

// Copies is the number of vectors that one iteration of a kernel's loop takes.
func Copies(k *ir.Kernel, lanes int) int {
	if k.Has(ir.OpSum, ir.OpSumSquares) {
		return call.SumLanes / lanes
	}
	return k.Unroll
}

// File is one assembly file, with the constants that its functions share.
type File struct {
	text      strings.Builder
	constants []uint32
	doubles   []uint64
	slopes    []uint32
}

const rampLength = 16

// Constant is the address of a 32-bit constant.
func (f *File) Constant(value uint32) string {
	if !slices.Contains(f.constants, value) {
		f.constants = append(f.constants, value)
	}
	return fmt.Sprintf("constants<>+%d(SB)", 4*slices.Index(f.constants, value))
}

// DoubleConstant is the address of a 64-bit constant.
func (f *File) DoubleConstant(value uint64) string {
	if !slices.Contains(f.doubles, value) {
		f.doubles = append(f.doubles, value)
	}
	return fmt.Sprintf("doubles<>+%d(SB)", 8*slices.Index(f.doubles, value))
}

// Widened is the bits of a float32 constant as a float64.
func Widened(bits uint32) uint64 { return math.Float64bits(float64(math.Float32frombits(bits))) }

// Ramp is the address of the first 16 multiples of a slope.
func (f *File) Ramp(slope uint32) string {
	if !slices.Contains(f.slopes, slope) {
		f.slopes = append(f.slopes, slope)
	}
	return fmt.Sprintf("ramps<>+%d(SB)", 4*rampLength*slices.Index(f.slopes, slope))
}

// Function starts a kernel with a stack frame of some bytes.
// Without NO_LOCAL_POINTERS the runtime could not unwind it after a memory fault.
func (f *File) Function(name string, frame int) {
	fmt.Fprintf(&f.text, "\nTEXT ·%s(SB), 0, $%d-24\n\tNO_LOCAL_POINTERS\n", name, frame)
}

// Label marks the next line.
func (f *File) Label(name string) { fmt.Fprintf(&f.text, "\n%s:\n", name) }

// Line adds one instruction.
func (f *File) Line(format string, args ...any) { fmt.Fprintf(&f.text, "\t"+format+"\n", args...) }

// Lines adds allocated code.
func (f *File) Lines(lines []string) {
	for _, line := range lines {
		f.Line("%s", line)
	}
}

func (f *File) String() string {
	var ramps []uint32
	for _, slope := range f.slopes {
		for i := range uint32(rampLength) {
			ramps = append(ramps, i*slope)
		}
	}
	var doubles []uint32
	for _, bits := range f.doubles {
		doubles = append(doubles, uint32(bits), uint32(bits>>32))
	}
	return "#include \"funcdata.h\"\n#include \"textflag.h\"\n" + table("ramps<>", ramps) + table("constants<>", f.constants) +
		table("doubles<>", doubles) + f.text.String()
}

func table(symbol string, words []uint32) string {
	var text strings.Builder
	for i, word := range words {
		fmt.Fprintf(&text, "\nDATA %s+%d(SB)/4, $0x%08x", symbol, 4*i, word)
	}
	fmt.Fprintf(&text, "\nGLOBL %s(SB), RODATA|NOPTR, $%d\n", symbol, 4*len(words))
	return text.String()
}
