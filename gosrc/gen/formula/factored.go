package formula

import (
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/kernel/call"
)

// FactoredKernels lists Adafactor's loops over a run of one row.
func FactoredKernels() []*ir.Kernel {
	grads := ir.Stream{Index: call.RowGrads, Size: 4, Far: true}
	weights := ir.Stream{Index: call.RowWeights, Size: 4, Far: true}
	columns := ir.Stream{Index: call.Columns, Size: 4}
	tile := ir.Stream{Index: call.RowTile, Size: 4}
	addSquare := func(k *ir.Kernel, sums ir.Stream, x ir.F) { ir.Store(k, sums, sums.Float().Add(x.Mul(x))) }
	direction := func(k *ir.Kernel) ir.F {
		factor, limit := columns.Float().Mul(k.Scalar("Factor")), k.Scalar("Limit")
		return grads.Float().Mul(k.Scalar("GradScale")).Mul(ir.If(limit.Less(factor), limit, factor))
	}

	measure := ir.New[call.Row]("MeasureRow", "MeasureRow",
		"adds each scaled gradient's square to its column's and the row's sums, and each weight's to the tile")
	grad := grads.Float().Mul(measure.Scalar("GradScale"))
	addSquare(measure, columns, grad)
	addSquare(measure, tile, weights.Float())
	measure.SumSquares(ir.Stream{Index: call.RowSums}, grad)

	weigh := ir.New[call.Row]("WeighRow", "WeighRow", "adds the square of each direction to the tile")
	addSquare(weigh, tile, direction(weigh))

	normalise := ir.New[call.Row]("NormaliseRow", "NormaliseRow", "stores each direction in the tile")
	ir.Store(normalise, tile, direction(normalise))

	descend := ir.New[call.Row]("DescendRow", "DescendRow", "is NormaliseRow and the rule Descent in one loop")
	move := direction(descend).Mul(descend.Scalar("StepSize"))
	ir.Store(descend, weights, weights.Float().Mul(descend.Scalar("Decay")).Sub(move))
	return []*ir.Kernel{measure, weigh, normalise, descend}
}
