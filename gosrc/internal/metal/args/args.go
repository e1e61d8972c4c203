// Package args defines the arguments of the shaders. The generator declares the same types in Metal.
package args

import (
	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/rng"
	"goptim/gosrc/internal/rule"
)

const (
	// Index is the operand that has no buffer: its offset is the element's row-major index.
	// The operands before it are a dispatch's tensors.
	Index    = int(batch.Elementwise)
	Operands = Index + 1
	MaxRank  = 8
	// SumLanes is the number of threads that share a reduction.
	SumLanes = 1 << 16
)

// Axis is one dimension of a Walk.
type Axis struct {
	Size   uint32
	Stride [Operands]uint32 // in elements
}

// Walk maps the positions of a dispatch to an element of each operand.
type Walk struct {
	Count, Rank uint32
	Axes        [MaxRank]Axis // innermost first
}

// Storage says how the elements of one operand are stored and rounded.
type Storage struct {
	Type, Quantity uint32
	Rounding       rule.Rounding
	Salt           uint32
}

// Coefficients are the numbers that a rule's formula reads, in its order.
type Coefficients struct{ Of [rule.MaxCoefficients]float32 }

// Update holds the scalars of a step.
type Update struct {
	Coefficients Coefficients
	Noise        rng.Noise
	Code         int32 // of the rule
	SlotCount    uint32
	Stored       [batch.Residual]Storage // by role
}

// Sum is a compensated sum, whose value is Total - Excess.
type Sum struct{ Total, Excess float32 }

// Squares is one lane of a reduction. Metal has no float64, so magnitudes whose squares would leave
// float32's range are scaled first: those under 1/RangeLimit up by RangeScale, those over RangeLimit down.
type Squares struct{ Small, Medium, Large Sum }

// The ranges of Squares.
const (
	RangeLimit = 0x1p40
	RangeScale = 0x1p84
)

// Fill holds the scalars of a draw. Its walk is in row-major order.
type Fill struct {
	Scalars   rng.Scalars
	Transform uint32
	Runs      uint32
	Stored    Storage
	Skipped   uint32 // elements of the first group that lie before the walk
}
