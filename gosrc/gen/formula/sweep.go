package formula

import (
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/kernel/call"
)

// SweepKernel is the loop of L-BFGS's recursion, in the arithmetic of T.
func SweepKernel[T float32 | float64]() *ir.Kernel {
	direction := ir.Stream{Index: call.SweepDirection, Size: 4}
	added := ir.Stream{Index: call.SweepAdded, Size: 4, Far: true}
	dotted := ir.Stream{Index: call.SweepDotted, Size: 4, Far: true}

	k := ir.New[call.Sweep[T]]("Sweep", "Sweep", "adds a multiple of one vector to the direction, and sums its products with another")
	moved := direction.Float().Add(added.Float().Mul(k.Scalar("Factor")))
	ir.Store(k, direction, moved)
	k.Sum(ir.Stream{Index: call.SweepSums}, moved.Mul(dotted.Float()))
	return k
}
