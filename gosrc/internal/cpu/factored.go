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
	if err := f.inUnits(units, f.bound, f.measure); err != nil {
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
	limit := T(1 / f.Hyper.Value("eps1"))
	err = f.inUnits(units, f.bound, func(w *worker, unit, from int64, n int) {
		f.directionSquares[unit] += f.normalise(w, from, n, limit)
	})
	if err != nil {
		return err
	}
	last := f.lastPass(rules.Descent)
	directions := batch.Tensor{Type: dtype.Float32, RowMajor: true}
	if unsafe.Sizeof(T(0)) == 8 {
		directions.Type = dtype.Float64
	}
	last.Tensors[batch.Grad] = &directions
	return f.inUnits(units, f.bound, func(w *worker, _, from int64, n int) {
		f.normalise(w, from, n, limit)
		j := &w.job
		if j.Update != last {
			j.Update, j.length, j.indexes, j.views = last, f.length, view{}, f.views
			j.pickKernel(w.kernels)
			j.consecutive = j.views[batch.Weight].dims == nil && j.views[batch.Residual].dims == nil
		}
		tile := unsafe.Pointer(&tileOf[T](w, directionTile)[0])
		j.views[batch.Grad] = view{data: tile, size: directions.Type.Size(), first: from}
		w.update(j, from, from+int64(n))
	})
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

// vectorised runs a kernel on as much of a segment as it can take. It returns how much, and the sum of squares.
func vectorised[T float](w *worker, run kernel.RowKernel, grads, columns, directions []T) (done int, sum float64) {
	done = len(grads) &^ (call.Multiple - 1)
	if done == 0 || unsafe.Sizeof(T(0)) == 8 {
		return 0, 0
	}
	clear(w.sums[:])
	w.streams[call.RowGrads], w.streams[call.Columns] = unsafe.Pointer(&grads[0]), unsafe.Pointer(&columns[0])
	w.streams[call.Directions] = unsafe.Pointer(unsafe.SliceData(directions))
	w.streams[call.RowSums] = unsafe.Pointer(&w.sums)
	run(&w.streams, &w.row, done)
	return done, total(w.sums[:])
}

func (f *factored[T]) measure(w *worker, unit, from int64, n int) {
	f.measureWeights(w, unit, from, n)
	tile, scale := f.load(w, batch.Grad, gradTile, from, n), T(f.GradScale)
	w.row.GradScale = float32(scale)
	f.segments(from, n, func(s segment) {
		band := s.row/f.height*f.bands + s.row%f.height/f.bandHeight
		grads, columns := tile[s.start:s.end], f.columns[band*f.width+s.column:]
		done, sum := vectorised(w, w.kernels.MeasureRow, grads, columns, nil)
		for i := done; i < len(grads); i++ {
			scaled := grads[i] * scale
			columns[i] += T(scaled * scaled) //nolint:unconvert // it stops arm64 fusing the product into the sum
			sum += float64(float64(scaled) * float64(scaled))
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

// normalise leaves a tile's directions in the worker's scratch, and returns the sum of their squares.
func (f *factored[T]) normalise(w *worker, from int64, n int, limit T) (squares float64) {
	tile, out, scale := f.load(w, batch.Grad, gradTile, from, n), tileOf[T](w, directionTile), T(f.GradScale)
	w.row.GradScale, w.row.Limit = float32(scale), float32(limit)
	f.segments(from, n, func(s segment) {
		grads, directions := tile[s.start:s.end], out[s.start:s.end]
		columns, factor := f.columns[s.row/f.height*f.bands*f.width+s.column:], T(f.rows[s.row])
		w.row.Factor = float32(factor)
		done, sum := vectorised(w, w.kernels.NormaliseRow, grads, columns, directions)
		for i := done; i < len(grads); i++ {
			directions[i] = grads[i] * scale * min(columns[i]*factor, limit)
			sum += float64(float64(directions[i]) * float64(directions[i]))
		}
		squares += sum
	})
	return squares
}
