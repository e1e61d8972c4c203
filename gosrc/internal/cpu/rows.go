package cpu

import (
	"unsafe"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/kernel"
	"goptim/gosrc/internal/kernel/call"
)

// packedLength is short enough that memory is not left idle while a kernel runs on packed rows.
const packedLength = tileLength / 2

// table is what a worker needs to step the rows that a sparse gradient names. To the kernels, the summed rows are
// an ordinary gradient.
type table struct {
	prepared
	summed rowTile
	packed [batch.Elementwise]rowTile
	places [packedLength]int64 // in the table, of each packed run's first element
}

// prepared is the part of a table that refers to an update.
type prepared struct {
	source *batch.Update
	sums   rowSums

	param  batch.Param // the source's, with the sums as its gradient
	update batch.Update
	whole  job // whose views are of the whole tensors, but for the gradient
	staged job // whose views are of the packed tiles

	roles   [batch.Elementwise]batch.Role
	written []batch.Role // the weight and its state
	room    [batch.Counter]rowArray
	arrays  []rowArray // those of them, and of their scales, that are contiguous

	rowKernel kernel.Update
	inPlace   int64 // the leading elements of each row that rowKernel steps where they lie
	started   int   // the first lookup after the last burst
	ahead     int   // the lookup whose row is prefetched next
}

// rowArray is a tensor whose rows follow one another in memory.
type rowArray struct {
	role       batch.Role
	first      unsafe.Pointer
	stride     int64 // in bytes
	prefetched int   // bytes of each row
}

func (a *rowArray) row(row int64) unsafe.Pointer { return unsafe.Add(a.first, row*a.stride) }

// tableScratch is paid for only by the workers that meet a sparse gradient.
func (w *worker) tableScratch() *table {
	if w.table == nil {
		w.table = new(table)
	}
	return w.table
}

// prepare takes an update that has lookups.
func (t *table) prepare(u *batch.Update, kernels *kernel.Set) {
	t.source, t.param, t.update, t.written = u, *u.Param, *u, t.roles[:0]
	t.arrays = t.room[:0]
	t.sums.prepare(u, kernels)
	t.param.Tensors[batch.Grad], t.update.Param = &t.sums.summed, &t.param

	t.whole = job{Update: &t.update, length: u.Tensors[batch.Weight].Len, consecutive: true}
	t.whole.pickKernel(kernels)
	t.staged = t.whole
	allFloat32 := true
	for role, tensor := range t.whole.operands {
		allFloat32 = allFloat32 && tensor.Type == dtype.Float32
		t.staged.views[role] = view{data: unsafe.Pointer(&t.packed[role]), size: tensor.Type.Size()}
		if role == batch.Grad {
			t.whole.views[role] = view{data: unsafe.Pointer(&t.summed), size: tensor.Type.Size()}
			continue
		}
		t.whole.views[role] = newView(tensor, nil)
		t.whole.consecutive = t.whole.consecutive && t.whole.views[role].dims == nil
		t.written = append(t.written, role)
	}
	rows := t.whole.length / t.sums.width
	for role, tensor := range t.param.Tensors[:batch.Counter] {
		if tensor != nil && tensor.RowMajor && batch.Role(role) != batch.Grad {
			stride := tensor.Len / rows * int64(tensor.Type.Size())
			t.arrays = append(t.arrays, rowArray{
				role: batch.Role(role), first: tensor.Data(), stride: stride, prefetched: int(min(stride, prefetchBytes)),
			})
		}
	}

	t.rowKernel, t.inPlace = kernels.Row[u.Hyper.Rule.Code], 0
	// A call of its own pays only if it leaves little of the row to be packed.
	if rest := t.sums.width % call.Multiple; allFloat32 && t.rowKernel != nil && len(t.arrays) == len(t.written) && 4*rest < t.sums.width {
		t.inPlace = t.sums.width - rest
	}
}

// updateRows steps the rows of some tiles of an update that has lookups.
func (w *worker) updateRows(u *batch.Update, fromTile, toTile int64) {
	t := w.tableScratch()
	if t.source != u {
		t.prepare(u, w.kernels)
	}
	first, end := t.sums.claim(fromTile, toTile)
	if first >= end {
		return
	}
	w.load(u.Coefficients) // the sums, too, are taken in the step's float mode
	t.ahead, t.started = first, first
	for range prefetchDistance {
		t.ahead = t.sums.after(t.ahead)
	}
	// Noise and blocks follow an element's place in the table, so such rows cannot be packed together.
	if t.whole.dithered || t.whole.block > 0 || t.sums.width > tileLength || t.sums.width-t.inPlace > packedLength {
		t.stepSingly(w, first, end)
	} else {
		t.stepPacked(w, first, end)
	}
}

// prefetch asks for the weight and the state of the rows that come after a lookup's, and moves on by a row.
func (t *table) prefetch(lookup int) {
	if t.started < lookup+2*prefetchDistance {
		t.startRows(max(t.started, lookup))
	}
	row := t.sums.lookups[t.ahead].Row
	t.ahead = t.sums.after(t.ahead)
	for i := range t.arrays {
		a := &t.arrays[i]
		kernel.Prefetch(a.row(row), a.prefetched)
	}
}

// startRows asks for the first line of everything that a burst of lookups needs.
func (t *table) startRows(from int) {
	t.started = from + prefetchBurst
	count := min(prefetchBurst, len(t.sums.lookups)-from)
	if count <= 0 {
		return
	}
	first := &t.sums.lookups[from]
	for _, a := range t.arrays {
		kernel.PrefetchStarts(a.first, a.stride, &first.Row, count)
	}
	kernel.PrefetchStarts(t.sums.first, t.sums.stride, &first.Place, count)
}

// stepSingly steps each row as a piece of a dense update.
func (t *table) stepSingly(w *worker, lookup, end int) {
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

// stepPacked steps the start of each row in place, and packs the rest into tiles, so that a kernel call takes
// several whatever their width. Either part may be empty.
func (t *table) stepPacked(w *worker, lookup, end int) {
	width, rest := t.sums.width, t.sums.width-t.inPlace
	grads := &t.staged.views[batch.Grad]
	var count int64
	for lookup < end {
		t.prefetch(lookup)
		row := t.sums.lookups[lookup].Row
		grad, next := t.sums.read(w, lookup, 0, int(width), unsafe.Pointer(&t.summed))
		lookup = next
		if t.inPlace > 0 {
			w.streams[batch.Grad] = grad
			for i := range t.arrays {
				a := &t.arrays[i]
				w.streams[a.role] = a.row(row)
			}
			t.rowKernel(&w.streams, &w.args, int(t.inPlace))
		}
		if rest == 0 {
			continue
		}
		copyBytes(grads.at(count*rest), unsafe.Add(grad, int(t.inPlace)*grads.size), int(rest)*grads.size)
		t.places[count] = row*width + t.inPlace
		t.transfer(count, rest, false)
		count++
		if (count+1)*rest > packedLength || lookup >= end {
			t.stepTiles(w, count, rest)
			count = 0
		}
	}
}

// stepTiles steps the packed runs, and puts them back.
func (t *table) stepTiles(w *worker, count, length int64) {
	n := int(count * length)
	padded := roundUp(n, call.Multiple)
	for role := range t.staged.operands {
		v := &t.staged.views[role]
		clear(unsafe.Slice((*byte)(v.at(int64(n))), (padded-n)*v.size))
	}
	w.update(&t.staged, 0, int64(padded))
	for index := range count {
		t.transfer(index, length, true)
	}
}

// transfer copies the weight and the state of one packed run from the table, or back to it.
func (t *table) transfer(index, length int64, store bool) {
	from := t.places[index]
	for _, role := range t.written {
		v, packed := &t.whole.views[role], t.staged.views[role].at(index*length)
		switch {
		case v.dims != nil:
			v.transfer(packed, from, int(length), store)
		case store:
			copyBytes(v.at(from), packed, int(length)*v.size)
		default:
			copyBytes(packed, v.at(from), int(length)*v.size)
		}
	}
}
