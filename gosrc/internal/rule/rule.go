// Package rule says what the declaration of an update rule holds. The declarations are in package rules.
package rule

import (
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/program"
)

// The limits of a declaration. The first two are part of the C ABI.
const (
	MaxSlots        = 4
	MaxScalars      = 2
	MaxValues       = 16
	MaxCoefficients = 16
	MaxCodes        = 64
)

// Rule declares an element-wise update. Its kernels, shaders, checks, C constants and Python table derive from it.
type Rule struct {
	Name string // in snake case: Python's key and, in capitals, the C constant
	Code int32  // part of the C ABI, so it never changes
	Doc  string // one short line, for the C header

	Values  []Value  // the hyperparameters, in the order of the C ABI
	Slots   []Slot   // the state that has one element per weight
	Scalars []Scalar // the state that has one element per tensor

	Counter bool // the state counts its steps, and the formula may read their number
	Int8    bool // its moments, if it has any, may be stored in 8 bits
	Lazy    bool // it is sound to step only the rows that have a gradient
	Private bool // absent from the C header and the Go API
	Partial bool // it is only the element-wise pass of a step, whose other passes are the caller's
	Reduces bool // it takes sums over the whole tensor, so it has no kernel: its passes are a Program's, or written by hand

	// Output, if set, is what errors call the tensor in the weight's place, which is written but never read.
	Output string
	// Fused lists the mixes that get a kernel of their own, besides Float32. Any other goes through the codecs.
	Fused   []Mix
	Formula Formula
	// Program, if set, is the arithmetic of a rule that was recorded at run time, which has no kernel.
	Program *program.Program

	// LastPass, for a rule that takes Adafactor's passes, gives the settings of the element-wise rule that ends them.
	// That rule takes this one's leading slots.
	LastPass func(*Hyper, *Coefficients, Sums) Hyper
	// Advance, if set, moves on the Values that count a group's iterations. Whoever holds them calls it once after
	// each iteration that was not skipped.
	Advance func(*Hyper)
	// Switch, if set, gives the settings of a private rule that puts the weights in their form for training, or for
	// evaluation. That rule takes this one's leading slots, and ignores its gradient.
	Switch func(h *Hyper, train bool) Hyper
}

// Slot is a state tensor with one element per weight.
type Slot struct {
	Name     string // torch's key
	Quantity dtype.Quantity
	Start    Start
	Wide     bool // never narrower than float32
	Reduced  int  // -1 or -2 if it has one element along that dimension of the weight, counted from the last
	Squeezed bool // its shape leaves that dimension out
	// SharesNoise rounds it with the noise of the slot before, which keeps a running maximum above its values.
	SharesNoise bool
}

// Scalar is a number that a rule keeps for each tensor.
type Scalar struct {
	Name   string // torch's key
	Start  Start
	Output bool // a step stores it but never reads it, so it may hold anything
}

// Start is the first value of some state: Number, unless From is set. Whoever makes the state fills it in.
type Start struct {
	Number float64
	From   string // FromWeight, or the name of a Value
}

// FromWeight starts a slot as a copy of the weight.
const FromWeight = "weight"

// SaltWeight and the slots' salts are odd multipliers that give each operand of an element its own rounding noise.
const SaltWeight = 0x846CA68B

var salts = [MaxSlots]uint32{0xC2B2AE35, 0x735A2D97, 0x85EBCA6B, 0xD35A2D95}

// Salt gives a slot its own rounding noise.
func (r *Rule) Salt(slot int) uint32 {
	if r.Slots[slot].SharesNoise {
		return r.Salt(slot - 1)
	}
	return salts[slot]
}
