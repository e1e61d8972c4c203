// Package kernel holds the generated loops of every instruction set, and picks a set for this CPU.
package kernel

import (
	"unsafe"

	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/kernel/call"
	"goptim/gosrc/internal/program"
	"goptim/gosrc/internal/rng"
	"goptim/gosrc/internal/rule"
)

type (
	// Update steps n elements in float32 arithmetic.
	Update = func(streams *call.Streams, args *call.Update[float32], n int)
	// RowKernel takes n elements of a stack of matrices.
	RowKernel[T float32 | float64] = func(streams *call.Streams, args *call.Row[T], n int)
	// Sweep is n elements of one pass of L-BFGS's recursion.
	Sweep[T float32 | float64] = func(streams *call.Streams, args *call.Sweep[T], n int)
	// Loop writes n elements of one array, from its own and another's.
	Loop = func(streams *call.Streams, args *call.Average, n int)
	// Codec converts or reduces n elements.
	Codec = func(streams *call.Streams, noise *rng.Noise, n int)
	// MaskKernel draws n words, or n elements of a mask.
	MaskKernel = func(streams *call.Streams, args *rng.Chance, n int)
)

// Primitives are the loops that programs run on, in the arithmetic of T.
type Primitives[T float32 | float64] [program.PrimitiveCount]func(streams *call.Streams, args *call.Operands[T], n int)

// Codecs convert between float32 and one format. Those that the format has no use for are nil.
type Codecs struct {
	Decode, Nearest, Stochastic [dtype.QuantityCount]Codec
	Measure                     Codec // block scales, before the values are stored
	Join, Split                 Codec // compensated weights
	SumSquares                  Codec
	Accumulate                  Codec // the repeated rows of a sparse gradient
}

const (
	weightTypes = dtype.BFloat16 + 1
	stateTypes  = dtype.Int8 + 1
)

// Set is every kernel of one instruction set.
type Set struct {
	// Update is indexed by a rule's code and the three parts of a rule.Mix.
	Update [rule.MaxCodes][weightTypes][stateTypes][rule.RoundingCount]Update
	// Row is a lazy rule's float32 Update without its prefetches, by code.
	Row    [rule.MaxCodes]Update
	Codecs [stateTypes]Codecs
	Samplers
	Primitives Primitives[float32]

	Twist MaskKernel
	Mask  [4 + 1]MaskKernel // by the bytes in an element

	Factored   Factored[float32]
	MeasureRow RowKernel[float32]
	Sweep      Sweep[float32]

	Float64 Float64
}

// Factored are Adafactor's loops.
type Factored[T float32 | float64] struct {
	AddSquares, MultiplyRow, Weigh, Normalise, Descend RowKernel[T]
}

// Fused returns the kernel that steps a mix of types in one loop, or nil.
func (s *Set) Fused(r *rule.Rule, m rule.Mix) Update {
	if m.Weights >= weightTypes || m.State >= stateTypes {
		return nil
	}
	return s.Update[r.Code][m.Weights][m.State][r.Simplest(m).Rounding]
}

// Float64 is the kernels in float64 arithmetic.
type Float64 struct {
	Update     [rule.MaxCodes]func(streams *call.Streams, args *call.Update[float64], n int) // by code
	Factored   Factored[float64]
	Sweep      Sweep[float64]
	Primitives Primitives[float64]

	Widen, Narrow, Add, InverseRoots, DivideInto, Average, Mean Loop
}

// at and pick serve the portable loops.

func at[T any](base unsafe.Pointer, i int) *T {
	return (*T)(unsafe.Add(base, i*int(unsafe.Sizeof(*new(T)))))
}

func pick[T any](condition bool, then, otherwise T) T {
	if condition {
		return then
	}
	return otherwise
}
