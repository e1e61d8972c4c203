package formula

import (
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/kernel/call"
)

var (
	rowGrads   = ir.Stream{Index: call.RowGrads, Size: 4, Far: true}
	rowWeights = ir.Stream{Index: call.RowWeights, Size: 4, Far: true}
	columns    = ir.Stream{Index: call.Columns, Size: 4}
	rowTile    = ir.Stream{Index: call.RowTile, Size: 4}
)

func addSquare(k *ir.Kernel, sums ir.Stream, x ir.F) { ir.Store(k, sums, sums.Float().Add(x.Mul(x))) }

// FactoredKernels lists Adafactor's loops in the arithmetic of T.
func FactoredKernels[T float32 | float64]() []*ir.Kernel {
	start := func(name, doc string) *ir.Kernel { return ir.New[call.Row[T]]("Factored"+name, "Factored."+name, doc) }
	direction := func(k *ir.Kernel) ir.F {
		product, limit := columns.Float(), k.Scalar("Limit")
		return rowGrads.Float().Mul(k.Scalar("GradScale")).Mul(ir.If(limit.Less(product), limit, product))
	}

	addSquares := start("AddSquares", "adds the square of each weight to the tile")
	addSquare(addSquares, rowTile, rowWeights.Float())

	multiply := start("MultiplyRow", "stores each column's factor times the row's in the tile")
	ir.Store(multiply, rowTile, columns.Float().Mul(multiply.Scalar("Factor")))

	weigh := start("Weigh", "adds the square of each direction to the tile")
	addSquare(weigh, rowTile, direction(weigh))

	normalise := start("Normalise", "stores each direction in the tile")
	ir.Store(normalise, rowTile, direction(normalise))

	descend := start("Descend", "is Normalise and the rule Descent in one loop")
	move := direction(descend).Mul(descend.Scalar("StepSize"))
	ir.Store(descend, rowWeights, rowWeights.Float().Mul(descend.Scalar("Decay")).Sub(move))
	return []*ir.Kernel{addSquares, multiply, weigh, normalise, descend}
}

// MeasureRow is in float32 arithmetic only.
func MeasureRow() *ir.Kernel {
	k := ir.New[call.Row[float32]]("MeasureRow", "MeasureRow", "adds each scaled gradient's square to its column's and the row's sums")
	grad := rowGrads.Float().Mul(k.Scalar("GradScale"))
	addSquare(k, columns, grad)
	k.SumSquares(ir.Stream{Index: call.RowSums}, grad)
	return k
}

// Float64Loops lists the loops over one or two arrays that are in float64 arithmetic only.
func Float64Loops() []*ir.Kernel {
	far := func(index, size int) ir.Stream { return ir.Stream{Index: index, Size: size, Far: true} }
	targets, sources := far(call.Targets, 4), far(call.Sources, 4)
	narrowTargets, narrowSources := far(call.Targets, 2), far(call.Sources, 2)
	var kernels []*ir.Kernel
	loop := func(name, doc string, to ir.Stream, value func(k *ir.Kernel) ir.F) {
		k := ir.New[call.Average](name, name, doc)
		ir.Store(k, to, value(k))
		kernels = append(kernels, k)
	}
	loop("Widen", "converts float32s", targets, func(*ir.Kernel) ir.F { return narrowSources.Float() })
	loop("Narrow", "rounds to float32", narrowTargets, func(*ir.Kernel) ir.F { return sources.Float() })
	loop("Add", "adds the sources", targets, func(*ir.Kernel) ir.F { return targets.Float().Add(sources.Float()) })
	loop("InverseRoots", "stores those of the sources", targets, func(*ir.Kernel) ir.F { return ir.Num(1).Div(sources.Float().Sqrt()) })
	loop("DivideInto", "divides the sources by the targets", targets, func(*ir.Kernel) ir.F { return sources.Float().Div(targets.Float()) })
	loop("Average", "moves the sources toward the means of the targets, which are sums", targets, func(k *ir.Kernel) ir.F {
		mean := targets.Float().Div(k.Scalar("Terms")).Add(k.Scalar("Offset"))
		return sources.Float().Mul(k.Scalar("Beta")).Add(mean.Mul(k.Scalar("Gain")))
	})
	loop("Mean", "makes the sources, which are sums, into means of at least the offset", targets, func(k *ir.Kernel) ir.F {
		return k.Scalar("Offset").Max(sources.Float().Div(k.Scalar("Terms")))
	})
	return kernels
}
