package cpu

import (
	"math"
	"unsafe"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/kernel"
	"goptim/gosrc/internal/kernel/call"
	"goptim/gosrc/internal/rules"
)

// factored is Adafactor's step of a stack of matrices. A matrix is cut into bands of rows, each with its own
// column sums, so that threads share none.
type factored[T float] struct {
	*adafactor[T]
	height, width int64 // of a matrix
	bandHeight    int64
	bands         int64 // in a matrix
	bandsPerUnit  int64
	limit         T             // of a row's factor times a column's
	last          *batch.Update // the pass that writes the weights
}

func newFactored[T float](a *adafactor[T]) *factored[T] {
	shape := a.Tensors[batch.Weight].Shape
	f := &factored[T]{adafactor: a, height: shape[len(shape)-2], width: shape[len(shape)-1]}
	// Enough rows that the sums are a small part of the tensor, and few enough that float32 adds them well.
	f.bandHeight = min(max(unitLength/f.width, 64), 512, f.height)
	f.bands = ceilDiv(f.height, f.bandHeight)
	f.bandsPerUnit = max(unitLength/(f.bandHeight*f.width), 1)
	return f
}

// bound is the first element of a unit.
func (f *factored[T]) bound(unit int64) int64 {
	band := unit * f.bandsPerUnit
	return (band/f.bands*f.height + band%f.bands*f.bandHeight) * f.width
}

func (f *factored[T]) step() error {
	matrices := f.length / (f.height * f.width)
	units := ceilDiv(matrices*f.bands, f.bandsPerUnit)
	f.weightSquares, f.directionSquares = zeros(f.weightSquares, units), zeros(f.directionSquares, units)
	f.rows, f.columns = zeros(f.rows, matrices*f.height), zeros(f.columns, matrices*f.bands*f.width)
	if err := f.summing(f.weightSquares, f.measure); err != nil {
		return err
	}
	err := f.threads.spread(matrices, 1024, matrices*(f.height+f.width), func(_ *worker, from, to int64) {
		for matrix := from; matrix < to; matrix++ {
			f.advanceFactors(matrix)
		}
	})
	if err != nil {
		return err
	}
	f.limit = T(1 / f.Hyper.Value("eps1"))
	if err := f.summing(f.directionSquares, f.weigh); err != nil {
		return err
	}
	f.last = f.lastPass(rules.Descent)
	if f.Tensors[batch.Weight].Type == dtype.Float32 && f.views[batch.Weight].dims == nil && unsafe.Sizeof(T(0)) == 4 {
		return f.inUnits(units, f.bound, f.descendInPlace)
	}
	directions := batch.Tensor{Type: dtype.Float32, RowMajor: true}
	if unsafe.Sizeof(T(0)) == 8 {
		directions.Type = dtype.Float64
	}
	f.last.Tensors[batch.Grad] = &directions
	return f.inUnits(units, f.bound, f.descendByRule)
}

// summing runs a pass that adds squares to a tile, element by element. Every so often the tile joins its unit's
// float64 sum, before float32 would lose anything that matters.
func (f *factored[T]) summing(sums []float64, pass func(w *worker, from int64, n int, squares []T)) error {
	const longest = 32 * tileLength
	return f.inUnits(int64(len(sums)), f.bound, func(w *worker, unit, from int64, n int) {
		start, end := f.bound(unit), min(f.bound(unit+1), f.length)
		squares := tileOf[T](w, resultTile)[:min(end-start, tileLength)]
		if (from-start)%longest == 0 {
			clear(squares)
		}
		pass(w, from, n, squares)
		if done := from + int64(n); done == end || (done-start)%longest == 0 {
			sums[unit] += wideSum(squares)
		}
	})
}

// wideSum keeps four sums in registers, so that no addition waits for the one before.
func wideSum[T float](values []T) float64 {
	var a, b, c, d float64
	for ; len(values) >= 4; values = values[4:] {
		a, b, c, d = a+float64(values[0]), b+float64(values[1]), c+float64(values[2]), d+float64(values[3])
	}
	lanes := [...]float64{a, b, c, d}
	for i, value := range values {
		lanes[i] += float64(value)
	}
	return total(lanes[:])
}

// segment is the part of a tile that lies in one row.
type segment struct {
	start, end  int // in the tile
	row, column int64
}

func (f *factored[T]) segments(from int64, n int, each func(segment)) {
	s := segment{row: from / f.width, column: from % f.width}
	for ; s.start < n; s.start, s.row, s.column = s.end, s.row+1, 0 {
		s.end = s.start + int(min(f.width-s.column, int64(n-s.start)))
		each(s)
	}
}

// vectorised runs a kernel on as much of a segment as it can take, and returns how much that is.
func vectorised[T float](w *worker, run kernel.RowKernel, grads, weights, columns, tile []T) int {
	done := len(grads) &^ (call.Multiple - 1)
	if done == 0 || unsafe.Sizeof(T(0)) == 8 {
		return 0
	}
	address := func(values []T) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(values)) }
	w.streams[call.RowGrads], w.streams[call.RowWeights] = address(grads), address(weights)
	w.streams[call.Columns], w.streams[call.RowTile] = address(columns), address(tile)
	w.streams[call.RowSums] = unsafe.Pointer(&w.sums)
	run(&w.streams, &w.row, done)
	return done
}

// square is rounded, so that arm64 cannot fuse it into a sum.
func square[T float](x T) T { return T(x * x) } //nolint:unconvert // the conversion is what rounds it

func (f *factored[T]) measure(w *worker, from int64, n int, weightSquares []T) {
	allGrads, allWeights := f.load(w, batch.Grad, gradTile, from, n), f.load(w, batch.Weight, otherTile, from, n)
	scale := T(f.GradScale)
	w.row.GradScale = float32(scale)
	f.segments(from, n, func(s segment) {
		band := s.row/f.height*f.bands + s.row%f.height/f.bandHeight
		grads, weights, squares := allGrads[s.start:s.end], allWeights[s.start:], weightSquares[s.start:]
		columns := f.columns[band*f.width+s.column:]
		done, sum := 0, 0.0
		if len(grads) >= call.Multiple {
			clear(w.sums[:])
			done = vectorised(w, w.kernels.MeasureRow, grads, weights, columns, squares)
			sum = total(w.sums[:])
		}
		for i := done; i < len(grads); i++ {
			scaled := grads[i] * scale
			columns[i] += square(scaled)
			squares[i] += square(weights[i])
			sum += square(float64(scaled))
		}
		f.rows[s.row] += sum
	})
}

// advanceFactors stores one matrix's new row and column variances. In place of its sums it leaves factors, whose
// products are the inverse roots of the second moment.
func (f *factored[T]) advanceFactors(matrix int64) {
	rows := f.rows[matrix*f.height:][:f.height]
	for i, sum := range rows {
		rows[i] = f.advanceVariance(batch.Slot(0), matrix*f.height+int64(i), sum/float64(f.width))
	}
	mean := max(total(rows)/float64(f.height), f.Hyper.Value("eps1"))
	for i, variance := range rows {
		rows[i] = 1 / math.Sqrt(variance/mean)
	}
	columns := f.columns[matrix*f.bands*f.width:][:f.bands*f.width]
	for column := range f.width {
		sum := 0.0
		for band := range f.bands {
			sum += float64(columns[band*f.width+column])
		}
		columns[column] = T(1 / math.Sqrt(f.advanceVariance(batch.Slot(1), matrix*f.width+column, sum/float64(f.height))))
	}
}

// advanceVariance returns the new value as it is stored.
func (f *factored[T]) advanceVariance(role batch.Role, index int64, meanSquare float64) float64 {
	element := f.views[role].run(index, 1)
	if element == nil {
		v := &f.views[role]
		element = unsafe.Add(v.data, v.offset(index)*int64(v.size))
	}
	if f.Tensors[role].Type == dtype.Float64 {
		stored := (*float64)(element)
		*stored = f.averaged(*stored, meanSquare)
		return *stored
	}
	stored := (*float32)(element)
	*stored = float32(f.averaged(float64(*stored), meanSquare))
	return float64(*stored)
}

// directions takes a tile's directions: by a kernel where it can, and otherwise one by one, by their place in the tile.
func (f *factored[T]) directions(
	w *worker, from int64, n int, run kernel.RowKernel, weights, tile []T, each func(at int, direction T),
) {
	allGrads, scale := f.load(w, batch.Grad, gradTile, from, n), T(f.GradScale)
	w.row.GradScale, w.row.Limit = float32(scale), float32(f.limit)
	f.segments(from, n, func(s segment) {
		grads, factor := allGrads[s.start:s.end], T(f.rows[s.row])
		columns := f.columns[s.row/f.height*f.bands*f.width+s.column:]
		w.row.Factor = float32(factor)
		done := vectorised(w, run, grads, weights[min(s.start, len(weights)):], columns, tile[min(s.start, len(tile)):])
		for i := done; i < len(grads); i++ {
			each(s.start+i, grads[i]*scale*min(columns[i]*factor, f.limit))
		}
	})
}

func (f *factored[T]) weigh(w *worker, from int64, n int, squares []T) {
	f.directions(w, from, n, w.kernels.WeighRow, nil, squares, func(at int, direction T) { squares[at] += square(direction) })
}

// descendInPlace gives the bits of descendByRule, for float32 weights in row-major order.
func (f *factored[T]) descendInPlace(w *worker, _, from int64, n int) {
	weights := unsafe.Slice((*T)(f.views[batch.Weight].at(from)), n)
	decay, stepSize := rules.DescentStep(f.last.Coefficients)
	w.row.Decay, w.row.StepSize = decay, stepSize
	f.directions(w, from, n, w.kernels.DescendRow, weights, nil, func(at int, direction T) {
		weights[at] = T(float32(weights[at]*T(decay)) - float32(direction*T(stepSize)))
	})
}

// descendByRule passes the directions to an element-wise rule as its gradient, for any layout, type and rounding.
func (f *factored[T]) descendByRule(w *worker, _, from int64, n int) {
	tile := tileOf[T](w, resultTile)
	f.directions(w, from, n, w.kernels.NormaliseRow, nil, tile, func(at int, direction T) { tile[at] = direction })
	j := &w.job
	if j.Update != f.last {
		j.Update, j.length, j.indexes, j.views = f.last, f.length, view{}, f.views
		j.pickKernel(w.kernels)
		j.consecutive = j.views[batch.Weight].dims == nil && j.views[batch.Residual].dims == nil
	}
	j.views[batch.Grad] = view{data: unsafe.Pointer(&tile[0]), size: int(unsafe.Sizeof(T(0))), first: from}
	w.update(j, from, from+int64(n))
}
