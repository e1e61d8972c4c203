package formula

import (
	"goptim/gosrc/gen/ir"
	"goptim/gosrc/internal/kernel/call"
)

// FactoredKernels lists Adafactor's loops over a run of one row.
func FactoredKernels() []*ir.Kernel {
	grads := ir.Stream{Index: call.RowGrads, Size: 4, Far: true}
	columns := ir.Stream{Index: call.Columns, Size: 4}
	sums := ir.Stream{Index: call.RowSums}

	measure := ir.New[call.Row]("MeasureRow", "MeasureRow",
		"adds the square of each scaled gradient to its column's sum, and to the row's float64 sums")
	grad := grads.Float().Mul(measure.Scalar("GradScale"))
	ir.Store(measure, columns, columns.Float().Add(grad.Mul(grad)))
	measure.SumSquares(sums, grad)

	normalise := ir.New[call.Row]("NormaliseRow", "NormaliseRow",
		"multiplies each scaled gradient by its row's and its column's factors, and sums the squares of the results")
	factor, limit := columns.Float().Mul(normalise.Scalar("Factor")), normalise.Scalar("Limit")
	direction := grads.Float().Mul(normalise.Scalar("GradScale")).Mul(ir.If(limit.Less(factor), limit, factor))
	ir.Store(normalise, ir.Stream{Index: call.Directions, Size: 4}, direction)
	normalise.SumSquares(sums, direction)
	return []*ir.Kernel{measure, normalise}
}
