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
	// RowKernel takes n elements of one row of a matrix.
	RowKernel = func(streams *call.Streams, args *call.Row, n int)
	// Codec converts or reduces n elements.
	Codec = func(streams *call.Streams, noise *rng.Noise, n int)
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

	MeasureRow, WeighRow, NormaliseRow, DescendRow RowKernel
}

// Fused returns the kernel that steps a mix of types in one loop, or nil.
func (s *Set) Fused(r *rule.Rule, m rule.Mix) Update {
	if m.Weights >= weightTypes || m.State >= stateTypes {
		return nil
	}
	return s.Update[r.Code][m.Weights][m.State][r.Simplest(m).Rounding]
}

// Float64Updates are the rules in float64 arithmetic, by code.
type Float64Updates struct {
	Update     [rule.MaxCodes]func(streams *call.Streams, args *call.Update[float64], n int)
	Primitives Primitives[float64]
}

// Float64 serves every instruction set, and takes any n.
var Float64 = float64Kernels()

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
