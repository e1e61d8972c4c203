// Package program reads a rule that was recorded at run time, checks it, and turns it into passes of vector
// primitives. Package cpu runs those, and python/goptim/_program records the rules.
package program

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"
)

// The limits of a program.
const (
	MaxLength  = 4096 // instructions
	MaxSums    = 64
	MaxSlots   = 4
	MaxReports = 2
)

// The tensors of a parameter, as Load and Store number them.
const (
	Weight = iota
	Grad
	Slot0
	Tensors = Slot0 + MaxSlots
)

// Op is what an instruction does. Comparisons give 1 or 0.
type Op uint16

// The operations. Those from Sum to Least are the sums: they take a whole tensor, and give one number.
const (
	Load   Op = iota // the tensor that Number names
	Number           // Number itself
	Neg
	Abs
	Sign // 0 for NaN
	Sqrt
	Add
	Mul
	Div
	Max // NaN if either is
	Min
	Less
	LessEqual
	Equal
	Where // the second argument where the first is not 0, else the third
	Sum
	Mean
	Squares // their sum
	Norm
	Greatest
	Least
	Store  // into the tensor that Number names
	Report // a number, into the scalar that Number names
	OpCount
)

var ops = [OpCount]struct {
	name  string
	arity int
}{
	Load: {"load", 0}, Number: {"number", 0}, Neg: {"neg", 1}, Abs: {"abs", 1}, Sign: {"sign", 1}, Sqrt: {"sqrt", 1},
	Add: {"add", 2}, Mul: {"mul", 2}, Div: {"div", 2}, Max: {"max", 2}, Min: {"min", 2},
	Less: {"less", 2}, LessEqual: {"less_equal", 2}, Equal: {"equal", 2}, Where: {"where", 3},
	Sum: {"sum", 1}, Mean: {"mean", 1}, Squares: {"squares", 1}, Norm: {"norm", 1},
	Greatest: {"greatest", 1}, Least: {"least", 1}, Store: {"store", 1}, Report: {"report", 1},
}

func (o Op) String() string { return ops[o].name }

// Arity is the number of its arguments.
func (o Op) Arity() int { return ops[o].arity }

// IsSum reports whether it takes a whole tensor.
func (o Op) IsSum() bool { return o >= Sum && o <= Least }

// Instruction computes one value from earlier ones, which its arguments number.
type Instruction struct {
	Op     Op
	Args   [3]uint16
	Number float64
}

func (in *Instruction) args() []uint16 { return in.Args[:in.Op.Arity()] }

// Slot is a tensor of state.
type Slot struct {
	Name    string
	Squared bool // never negative
	Wide    bool // never narrower than float32
}

// Source is a program as it was recorded.
type Source struct {
	Slots        []Slot
	Counter      bool // the state counts its steps
	Instructions []Instruction
}

// The encoding is little-endian. Its header has the number of instructions in 2 bytes, that of the slots and
// Counter in one each, and a byte of flags for each of MaxSlots. The instructions follow, as laid out in memory,
// and then each slot's name with a 0 after it.
const (
	headerSize      = 4 + MaxSlots
	instructionSize = 16
	squaredFlag     = 1
	wideFlag        = 2
)

var errTruncated = errors.New("the program is cut short")

// Encode is the inverse of Program.Decode, in a whole number of 8-byte words.
func (s *Source) Encode() []byte {
	data := make([]byte, headerSize)
	binary.LittleEndian.PutUint16(data, uint16(len(s.Instructions)))
	data[2], data[3] = byte(len(s.Slots)), byte(truth(s.Counter))
	data, _ = binary.Append(data, binary.LittleEndian, s.Instructions) // it fails only for a type of no fixed size
	for i, slot := range s.Slots {
		data[4+i] = byte(truth(slot.Squared)*squaredFlag + truth(slot.Wide)*wideFlag)
		data = append(append(data, slot.Name...), 0)
	}
	return append(data, make([]byte, -len(data)&7)...)
}

func (s *Source) decode(data []byte) error {
	if len(data) < headerSize {
		return errTruncated
	}
	length, slots, flags := int(binary.LittleEndian.Uint16(data)), int(data[2]), data[4:headerSize]
	s.Counter, data = data[3] != 0, data[headerSize:]
	switch {
	case length > MaxLength:
		return fmt.Errorf("the program has %d instructions, but may have at most %d", length, MaxLength)
	case slots > MaxSlots:
		return fmt.Errorf("the program has %d slots, but may have at most %d", slots, MaxSlots)
	case len(data) < length*instructionSize:
		return errTruncated
	}
	s.Instructions = resized(s.Instructions, length)
	for i := range s.Instructions {
		half := func(at int) uint16 { return binary.LittleEndian.Uint16(data[2*at:]) }
		number := math.Float64frombits(binary.LittleEndian.Uint64(data[8:]))
		s.Instructions[i] = Instruction{Op: Op(half(0)), Args: [3]uint16{half(1), half(2), half(3)}, Number: number}
		data = data[instructionSize:]
	}
	s.Slots = slices.Grow(s.Slots[:0], MaxSlots)[:slots]
	for i := range s.Slots {
		name, rest, ended := bytes.Cut(data, []byte{0})
		if !ended {
			return errTruncated
		}
		slot := &s.Slots[i]
		if slot.Name != string(name) { // the last step's usually serves, which makes no garbage
			slot.Name = string(name)
		}
		slot.Squared, slot.Wide, data = flags[i]&squaredFlag != 0, flags[i]&wideFlag != 0, rest
	}
	return nil
}

// resized returns n zeros, in a list's memory if that is large enough.
func resized[T any](list []T, n int) []T {
	list = slices.Grow(list[:0], n)[:n]
	clear(list)
	return list
}

func truth(b bool) float64 {
	if b {
		return 1
	}
	return 0
}
