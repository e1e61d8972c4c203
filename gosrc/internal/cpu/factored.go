package cpu

import (
	"unsafe"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/kernel"
	"goptim/gosrc/internal/kernel/call"
	"goptim/gosrc/internal/rules"
)

// factored is Adafactor's passes over a stack of matrices, in the arithmetic of T.
type factored[T float] struct{ *adafactor }

func (f factored[T]) pieces(p phase) (count, work int64) {
	rows, columns := f.rowCount(), f.columnCount()
	switch p {
	case advancing:
		return ceilDiv(rows, tileLength) + ceilDiv(columns, tileLength), factorWork*(rows+columns) + f.bands*columns
	case averaging:
		return ceilDiv(f.matrices, f.matricesPerTile()), rows + factorWork*f.matrices
	case normalising:
		return ceilDiv(rows, tileLength), factorWork * rows
	default:
		return f.units, f.length
	}
}

func (f factored[T]) run(w *worker, p phase, piece int64) {
	switch p {
	case measuring:
		f.clearSums(piece)
		f.weightSquares[piece] = f.sumOver(w, p, piece)
	case advancing:
		if rowTiles := ceilDiv(f.rowCount(), tileLength); piece < rowTiles {
			f.advanceRows(w, piece)
		} else {
			f.advanceColumns(w, piece-rowTiles)
		}
	case averaging:
		f.averageRows(w, piece)
	case normalising:
		f.normaliseRows(w, piece)
	case weighing:
		f.directionSquares[piece] = f.sumOver(w, p, piece)
	default:
		f.descend(w, piece)
	}
}

// loops returns the kernels of T's arithmetic, and the place of their scalars.
func loops[T float](w *worker) (*kernel.Factored[T], *call.Row[T]) {
	if isSingle[T]() {
		return (*kernel.Factored[T])(unsafe.Pointer(&w.kernels.Factored)), (*call.Row[T])(unsafe.Pointer(&w.row))
	}
	return (*kernel.Factored[T])(unsafe.Pointer(&w.kernels.Float64.Factored)), (*call.Row[T])(unsafe.Pointer(&w.doubleRow))
}

func address[T any](values []T) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(values)) }

// tiles calls each on the tiles of a unit, with the views of the worker's job ready to read them.
func (f factored[T]) tiles(w *worker, p phase, unit int64, each func(from int64, n int)) {
	_, args := loops[T](w)
	args.GradScale, args.Limit = T(f.GradScale), T(1/f.Floor)
	w.job.views = f.views
	f.runs(unit, func(from, to int64) {
		for ; from < to; from += bandLength {
			end := min(from+bandLength, to)
			for role := range batch.Elementwise {
				if f.views[role].needsBand() && f.walks(p, role) {
					w.job.views[role] = w.stage(&f.views[role], role, from, int(end-from))
				}
			}
			for at := from; at < end; at += tileLength {
				each(at, int(min(end-at, tileLength)))
			}
			for role := range batch.Elementwise {
				if p == descending && role != batch.Grad && f.views[role].needsBand() && f.walks(p, role) {
					f.views[role].scatter(w.job.views[role].data, from, int(end-from))
				}
			}
		}
	})
}

// walks reports whether a pass reads a tensor element by element.
func (a *adafactor) walks(p phase, role batch.Role) bool {
	if role.IsSlot() {
		return p == descending && role < a.rowSlot
	}
	return role == batch.Grad || p != weighing
}

// sumOver runs a pass that adds squares to a tile, element by element. Every so often the tile joins a float64 sum,
// before float32 would lose anything that matters.
func (f factored[T]) sumOver(w *worker, p phase, unit int64) (sum float64) {
	const mostTerms = 32
	squares, terms := tileOf[T](w, resultTile)[:roundUp(int(min(f.length, tileLength)), call.Multiple)], 0
	clear(squares)
	f.tiles(w, p, unit, func(from int64, n int) {
		if terms == mostTerms {
			sum, terms = sum+wideSum(squares), 0
			clear(squares)
		}
		if terms++; p == measuring {
			f.measure(w, from, n, squares)
		} else {
			kernels, _ := loops[T](w)
			f.withDirections(w, kernels.Weigh, from, n, address(squares))
		}
	})
	return sum + wideSum(squares)
}

// wideSum keeps four sums in registers, so that no addition waits for the one before.
func wideSum[T float](values []T) float64 {
	var a, b, c, d float64
	for ; len(values) >= 4; values = values[4:] {
		a, b, c, d = a+float64(values[0]), b+float64(values[1]), c+float64(values[2]), d+float64(values[3])
	}
	return a + b + c + d
}

// measure adds the squares of a tile's weights to a tile, and those of its gradients to their rows and columns.
func (f factored[T]) measure(w *worker, from int64, n int, weightSquares []T) {
	kernels, args := loops[T](w)
	weights := load[T](f.adafactor, w, batch.Weight, otherTile, from, n)
	w.streams[call.RowWeights], w.streams[call.RowTile] = address(weights), address(weightSquares)
	kernels.AddSquares(&w.streams, args, len(weights))

	tile := load[T](f.adafactor, w, batch.Grad, gradTile, from, n)
	f.blocks(from, n, func(b block) {
		grads, rows, columns := tile[b.at:], f.rowSumsOf(b.strip)[b.row:], f.columnSumsOf(b.band)[b.column:]
		if b.columns == 1 && b.rows >= call.Multiple && isSingle[T]() {
			for m := range b.matrices {
				measureColumn(w, grads[m*b.rows:][:b.rows], rows[m*b.rows:], columns[m:][:1])
			}
			return
		}
		vectors := b.columns &^ (call.Multiple - 1)
		if vectors == 0 || !isSingle[T]() {
			addSquares(b, grads, args.GradScale, rows, columns)
			return
		}
		w.streams[call.RowSums] = unsafe.Pointer(&w.sums)
		for m := range b.matrices {
			columns := columns[m*b.columns:]
			for r := m * b.rows; r < (m+1)*b.rows; r++ {
				grads := grads[r*b.columns:][:b.columns]
				clear(w.sums[:])
				w.streams[call.RowGrads], w.streams[call.Columns] = address(grads), address(columns)
				w.kernels.MeasureRow(&w.streams, &w.row, vectors)
				rows[r] += addAlongRow(grads[vectors:], args.GradScale, total(w.sums[:]), columns[vectors:])
			}
		}
	})
}

// measureColumn takes float32 rows of one element as a row, with the parts of the two sums swapped.
func measureColumn[T float](w *worker, grads []T, rows []float64, column []T) {
	vectors := len(grads) &^ (call.Multiple - 1)
	squares := tileOf[T](w, otherTile)[:vectors]
	clear(squares)
	clear(w.sums[:])
	w.streams[call.RowGrads], w.streams[call.Columns] = address(grads), address(squares)
	w.streams[call.RowSums] = unsafe.Pointer(&w.sums)
	w.kernels.MeasureRow(&w.streams, &w.row, vectors)
	w.loop(w.kernels.Float64.Add, address(rows), widened(w, squares), vectors)
	column[0] += T(total(w.sums[:]))
	addDownColumns(grads[vectors:], T(w.row.GradScale), rows[vectors:len(grads)], column)
}

// shortestVector is the number of columns from which a row's products are worth a kernel call.
const shortestVector = 20

// withDirections runs a kernel that computes a tile's directions, from its gradients and the products of its factors.
func (f factored[T]) withDirections(w *worker, run kernel.RowKernel[T], from int64, n int, results unsafe.Pointer) {
	kernels, args := loops[T](w)
	products := unsafe.Slice((*T)(unsafe.Pointer(&w.products)), len(w.products))
	f.blocks(from, n, func(b block) {
		products, rows, columns := products[b.at:], f.rows()[b.row:], f.columnSumsOf(0)[b.column:]
		if b.columns == 1 { // a column lies in memory as a row does
			b.rows, b.columns, rows, columns = 1, b.rows, columns, rows
		}
		if b.columns < shortestVector {
			multiplyOut(b, products, rows, columns)
			return
		}
		for m := range b.matrices {
			w.streams[call.Columns] = address(columns[m*b.columns:])
			for r := m * b.rows; r < (m+1)*b.rows; r++ { // each overwrites what the last wrote past its end
				args.Factor, w.streams[call.RowTile] = rows[r], address(products[r*b.columns:])
				kernels.MultiplyRow(&w.streams, args, roundUp(b.columns, call.Multiple))
			}
		}
	})
	grads := load[T](f.adafactor, w, batch.Grad, gradTile, from, n)
	clear(products[n:len(grads)])
	w.streams[call.RowGrads], w.streams[call.Columns] = address(grads), address(products)
	w.streams[call.RowTile], w.streams[call.RowWeights] = results, results
	run(&w.streams, args, len(grads))
}

// descend passes the directions to an element-wise rule as its gradient, for any layout, type and rounding.
func (f factored[T]) descend(w *worker, unit int64) {
	kernels, args := loops[T](w)
	j, directions := &w.job, address(tileOf[T](w, resultTile))
	*j = job{Update: &f.last.Update, length: f.length}
	j.pickKernel(w.kernels)
	fuses := f.last.hyper.Rule == rules.Descent && f.Tensors[batch.Weight].Type == f.last.directions.Type
	if fuses {
		decay, stepSize := rules.DescentStep(&f.last.coefficients)
		args.Decay, args.StepSize = T(decay), T(stepSize)
	}
	f.tiles(w, descending, unit, func(from int64, n int) {
		if weights := j.views[batch.Weight].run(from, n); fuses && weights != nil && n%call.Multiple == 0 {
			f.withDirections(w, kernels.Descend, from, n, weights) // for the same bits
			return
		}
		f.withDirections(w, kernels.Normalise, from, n, directions)
		grads := j.views[batch.Grad]
		j.views[batch.Grad] = view{data: directions, size: int(unsafe.Sizeof(T(0))), first: from}
		w.update(j, from, from+int64(n))
		j.views[batch.Grad] = grads
	})
}
