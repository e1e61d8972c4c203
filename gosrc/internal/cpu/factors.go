package cpu

// From the sums of squares to Adafactor's variances, and from those to the factors of the rows and columns. A row's
// factor times a column's is the inverse root of the second moment.

import (
	"unsafe"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/kernel/call"
)

// factorWork is about how many elements of an ordinary step cost as much as one factor.
const factorWork = 16

// factors is the scratch memory of a stack. Each array runs through all of its matrices, and is padded for the kernels.
type factors struct {
	rowSlot batch.Role // the columns' is the next
	rowSums []float64  // of each strip in turn; then the first strip's are the variances
	means   []float64  // of each matrix's row variances

	// These have the type of the arithmetic.
	columnSums unsafe.Pointer // of each band in turn; then the first band's are the factors
	rowFactors unsafe.Pointer
}

// withRoom is a length with room for a kernel that starts at any element.
func withRoom(length int64) int64 { return roundUp(length, call.Multiple) + call.Multiple }

func (s *stack) paddedRows() int64 { return withRoom(s.rowCount()) }

func (s *stack) paddedColumns() int64 { return withRoom(s.columnCount()) }

func (f factored[T]) prepare(rowSlot batch.Role, memory *arena) {
	f.units, f.rowSlot = f.layOut(f.Tensors[batch.Weight].Shape, f.length), rowSlot
	f.rowSums, f.means = take[float64](memory, f.strips*f.paddedRows()), take[float64](memory, f.matrices)
	f.rowFactors, f.columnSums = address(take[T](memory, f.paddedRows())), address(take[T](memory, f.bands*f.paddedColumns()))
	f.last.directions = batch.Tensor{Type: dtype.Float64, RowMajor: true}
	if isSingle[T]() {
		f.last.directions.Type = dtype.Float32
	}
}

func (f factored[T]) rows() []T { return unsafe.Slice((*T)(f.rowFactors), f.rowCount()) }

func (s *stack) rowSumsOf(strip int64) []float64 {
	return s.rowSums[strip*s.paddedRows():][:s.rowCount()]
}

func (f factored[T]) columnSumsOf(band int64) []T {
	return unsafe.Slice((*T)(f.columnSums), f.bands*f.paddedColumns())[band*f.paddedColumns():][:f.columnCount()]
}

// clearSums clears those that a unit adds to.
func (f factored[T]) clearSums(unit int64) {
	band, endBand, left, right := f.extent(unit)
	clear(f.rowSumsOf(left / stripWidth)[f.firstRow(band):f.firstRow(endBand)])
	if f.bands == 1 { // the unit's matrices follow one another
		clear(f.columnSumsOf(0)[band*f.width+left : (endBand-1)*f.width+right])
		return
	}
	for ; band < endBand; band++ {
		clear(f.columnSumsOf(band % f.bands)[band/f.bands*f.width:][left:right])
	}
}

// part is one of the consecutive parts of some length that make up a list.
func part[T any](all []T, index, length int64) []T {
	return all[index*length : min((index+1)*length, int64(len(all)))]
}

// advanceRows stores a tile of row variances.
func (a *adafactor) advanceRows(w *worker, tile int64) {
	sums := part(a.rowSumsOf(0), tile, tileLength)
	for strip := int64(1); strip < a.strips; strip++ {
		w.loop(w.kernels.Float64.Add, address(sums), address(part(a.rowSumsOf(strip), tile, tileLength)), len(sums))
	}
	a.advance(w, a.rowSlot, tile*tileLength, sums, a.width)
}

// advanceColumns stores a tile of column variances, and makes their factors.
func (f factored[T]) advanceColumns(w *worker, tile int64) {
	factors := part(f.columnSumsOf(0), tile, tileLength)
	sums := tileOf[float64](w, resultTile)[:len(factors)]
	clear(sums)
	for band := range f.bands {
		w.loop(w.kernels.Float64.Add, address(sums), widened(w, part(f.columnSumsOf(band), tile, tileLength)), len(sums))
	}
	f.advance(w, f.rowSlot+1, tile*tileLength, sums, f.height)
	inverseRoots(w, factors, sums)
}

// widened is the address of padded values as float64s: in place, or in a scratch tile.
func widened[T float](w *worker, values []T) unsafe.Pointer {
	if !isSingle[T]() {
		return address(values)
	}
	wide := address(tileOf[float64](w, otherTile))
	w.loop(w.kernels.Float64.Widen, wide, address(values), len(values))
	return wide
}

// advance replaces padded sums of some number of squares with the new variances, as a slot stores them.
func (a *adafactor) advance(w *worker, slot batch.Role, from int64, sums []float64, terms int64) {
	kernels, n := &w.kernels.Float64, len(sums)
	w.average = call.Average{Terms: float64(terms), Offset: a.Offset, Beta: 1 - a.Gain, Gain: a.Gain}
	variances, copied := w.fetch(&a.views[slot], slot, from, n, roundUp(n, call.Multiple))
	if a.Tensors[slot].Type == dtype.Float64 {
		w.loop(kernels.Average, address(sums), variances, n)
		copy(unsafe.Slice((*float64)(variances), n), sums)
	} else {
		w.loop(kernels.Average, address(sums), widened(w, unsafe.Slice((*float32)(variances), n)), n)
		w.loop(kernels.Narrow, variances, address(sums), n)
		w.loop(kernels.Widen, address(sums), variances, n)
	}
	if copied {
		a.views[slot].scatter(variances, from, n)
	}
}

// matricesPerTile is how many matrices' rows one thread averages at a time.
func (s *stack) matricesPerTile() int64 { return max(tileLength/s.height, 1) }

func (a *adafactor) averageRows(w *worker, tile int64) {
	means, variances := part(a.means, tile, a.matricesPerTile()), a.rowSums[tile*a.matricesPerTile()*a.height:]
	sums, height := tileOf[float64](w, resultTile)[:len(means)], int(a.height)
	if height == 1 {
		copy(sums, variances)
	} else {
		long := height &^ (call.Multiple - 1)
		for i := range sums {
			rows := variances[i*height:][:height]
			sums[i] = wideSum(rows[:long]) + total(rows[long:])
		}
	}
	w.average = call.Average{Terms: float64(height), Offset: a.Floor}
	w.loop(w.kernels.Float64.Mean, address(sums), address(sums), len(sums))
	copy(means, sums)
}

// normaliseRows makes the factors of a tile of rows.
func (f factored[T]) normaliseRows(w *worker, tile int64) {
	variances, first := part(f.rowSumsOf(0), tile, tileLength), tile*tileLength
	ratios := tileOf[float64](w, resultTile)[:len(variances)]
	repeatEach(ratios, f.means[first/f.height:], int(f.height), int(first%f.height))
	w.loop(w.kernels.Float64.DivideInto, address(ratios), address(variances), len(ratios))
	inverseRoots(w, part(f.rows(), tile, tileLength), ratios)
}

// repeatEach fills a list with each value some number of times, less a few of the first.
func repeatEach(list, values []float64, times, skipped int) {
	if times == 1 {
		copy(list, values)
		return
	}
	for i := 0; len(list) > 0; i, skipped = i+1, 0 {
		run, value := list[:min(times-skipped, len(list))], values[i]
		for k := range run[:min(len(run), call.Multiple)] {
			run[k] = value
		}
		for done := call.Multiple; done < len(run); done *= 2 {
			copy(run[done:], run[:done])
		}
		list = list[len(run):]
	}
}

// inverseRoots may overwrite its values. Both lists are padded.
func inverseRoots[T float](w *worker, results []T, values []float64) {
	kernels := &w.kernels.Float64
	if !isSingle[T]() {
		w.loop(kernels.InverseRoots, address(results), address(values), len(values))
		return
	}
	w.loop(kernels.InverseRoots, address(values), address(values), len(values))
	w.loop(kernels.Narrow, address(results), address(values), len(values))
}
