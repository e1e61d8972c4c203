package cpu

import (
	"unsafe"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/kernel"
	"goptim/gosrc/internal/kernel/call"
)

// table is what a worker needs to step the rows that a sparse gradient names. To the kernels, the summed rows are
// an ordinary gradient.
type table struct {
	prepared
	tiles [batch.Elementwise]rowTile
	rows  [tileLength]int64 // those that the tiles hold
}

// prepared is the part of a table that refers to an update.
type prepared struct {
	source *batch.Update
	sums   rowSums

	param  batch.Param // the source's, with the sums as its gradient
	update batch.Update
	whole  job // whose views are of the whole tensors, but for the gradient
	staged job // whose views are of the tiles

	written      [batch.Elementwise]batch.Role
	writtenCount int
}

// tableScratch is paid for only by the workers that meet a sparse gradient.
func (w *worker) tableScratch() *table {
	if w.table == nil {
		w.table = new(table)
	}
	return w.table
}

// prepare takes an update that has lookups.
func (t *table) prepare(u *batch.Update, kernels *kernel.Set) {
	t.source, t.param, t.update, t.writtenCount = u, *u.Param, *u, 0
	t.sums.prepare(u, kernels)
	t.param.Tensors[batch.Grad], t.update.Param = &t.sums.summed, &t.param

	t.whole = job{Update: &t.update, length: u.Tensors[batch.Weight].Len, consecutive: true}
	t.whole.pickKernel(kernels)
	t.staged = t.whole
	for role, tensor := range t.whole.operands {
		t.staged.views[role] = view{data: unsafe.Pointer(&t.tiles[role]), size: tensor.Type.Size()}
		if role == batch.Grad {
			t.whole.views[role] = t.staged.views[role]
			continue
		}
		t.whole.views[role] = newView(tensor, nil)
		t.whole.consecutive = t.whole.consecutive && t.whole.views[role].dims == nil
		t.written[t.writtenCount] = role
		t.writtenCount++
	}
}

// updateRows steps the rows of some tiles of an update that has lookups.
func (w *worker) updateRows(u *batch.Update, fromTile, toTile int64) {
	t := w.tableScratch()
	if t.source != u {
		t.prepare(u, w.kernels)
	}
	w.load(u.Coefficients) // the sums, too, are taken in the step's float mode
	first, end := t.sums.claim(fromTile, toTile)
	// Noise and blocks follow an element's place in the table, so such rows cannot be packed together.
	if t.whole.dithered || t.whole.block > 0 || t.sums.width > tileLength/2 {
		t.stepInPlace(w, first, end)
	} else {
		t.stepGathered(w, first, end)
	}
}

// prefetch asks for the weight and the state of the row that comes some way after a lookup's.
func (t *table) prefetch(lookup int) {
	lookups, width := t.sums.lookups, t.sums.width
	from := lookups[min(lookup+t.sums.distance, len(lookups)-1)].Row * width
	for _, role := range t.written[:t.writtenCount] {
		v := &t.whole.views[role]
		if row := v.run(from, int(width)); row != nil {
			kernel.Prefetch(row, min(int(width)*v.size, prefetchBytes))
		}
	}
}

// stepInPlace steps one row at a time, where it lies.
func (t *table) stepInPlace(w *worker, lookup, end int) {
	width, sums := t.sums.width, &t.whole.views[batch.Grad]
	for lookup < end {
		t.prefetch(lookup)
		next := lookup
		for column := int64(0); column < width; column += tileLength {
			n := min(width-column, tileLength)
			next = t.sums.sum(w, lookup, column, int(n), sums.data)
			sums.first = t.sums.lookups[lookup].Row*width + column
			w.update(&t.whole, sums.first, sums.first+n)
		}
		lookup = next
	}
}

// gatherLength is short enough that memory is not left idle while a kernel runs.
const gatherLength = tileLength / 2

// stepGathered packs rows into tiles, so that a kernel call takes several, whatever their width.
func (t *table) stepGathered(w *worker, lookup, end int) {
	width := int(t.sums.width)
	capacity := max(gatherLength/width, 1)
	for lookup < end {
		count := 0
		for ; count < capacity && lookup < end; count++ {
			t.prefetch(lookup)
			t.rows[count] = t.sums.lookups[lookup].Row
			t.transfer(count, false)
			lookup = t.sums.sum(w, lookup, 0, width, t.staged.views[batch.Grad].at(int64(count*width)))
		}
		n := count * width
		padded := roundUp(n, call.Multiple)
		if padded > n {
			for role := range t.staged.operands {
				v := &t.staged.views[role]
				clear(unsafe.Slice((*byte)(v.at(int64(n))), (padded-n)*v.size))
			}
		}
		w.update(&t.staged, 0, int64(padded))
		for i := range count {
			t.transfer(i, true)
		}
	}
}

// transfer copies the weight and the state of one of the tiles' rows from the table, or back to it.
func (t *table) transfer(index int, store bool) {
	width := t.sums.width
	from := t.rows[index] * width
	for _, role := range t.written[:t.writtenCount] {
		v := &t.whole.views[role]
		staged := unsafe.Add(unsafe.Pointer(&t.tiles[role]), index*int(width)*v.size)
		switch {
		case v.dims != nil:
			v.transfer(staged, from, int(width), store)
		case store:
			copyBytes(v.at(from), staged, int(width)*v.size)
		default:
			copyBytes(staged, v.at(from), int(width)*v.size)
		}
	}
}
