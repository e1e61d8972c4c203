package cpu

import (
	"slices"
	"sync"
	"unsafe"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/kernel"
	"goptim/gosrc/internal/kernel/call"
)

// rowTile holds gathered elements of any type. A codec may run a vector past them, and the rest of the padding
// keeps each tile in its own L1 sets.
type rowTile [tileLength + call.Multiple + 8]uint64

const (
	prefetchDistance = 4   // rows
	prefetchBurst    = 64  // lookups, whose rows' first lines are asked for together
	prefetchBytes    = 512 // of each row. The CPU follows a longer one by itself
)

// rowSums reads a sparse gradient in place, and sums the lookups of each row in their order.
type rowSums struct {
	lookups []batch.Lookup
	width   int64

	row    view // one row of the values
	first  unsafe.Pointer
	stride int64   // in bytes, between the rows of the values
	end    uintptr // of the values in memory
	stored dtype.Type
	summed batch.Tensor // stands for the sums, of which only the type is read
	codecs *kernel.Codecs
}

// lookupsPerTile is the number of lookups that count as one tile of work.
func lookupsPerTile(width int64) int64 { return max(tileLength/width, 1) }

// rowTiles is the number of tiles of work in an update that has lookups.
func rowTiles(u *batch.Update) int64 {
	return ceilDiv(int64(len(u.Lookups)), lookupsPerTile(u.RowWidth()))
}

// prepare takes an update that has lookups.
func (s *rowSums) prepare(u *batch.Update, kernels *kernel.Set) {
	values := u.Tensors[batch.Grad]
	size := int64(values.Type.Size())
	*s = rowSums{
		lookups: u.Lookups, width: u.RowWidth(),
		row:   innerView(values),
		first: values.Data(), stride: values.Stride(0) * size, end: uintptr(values.Base) + uintptr(values.High*size),
		stored: values.Type, summed: batch.Tensor{Type: dtype.Float32}, codecs: &kernels.Codecs[values.Type],
	}
	if values.Type == dtype.Float64 {
		s.summed.Type = dtype.Float64
	}
}

// innerView walks one row of a tensor.
func innerView(t *batch.Tensor) view {
	if t.RowMajor {
		return newView(t, nil)
	}
	order := rowMajorOrder(t)
	return newView(t, order[:len(order)-1])
}

// claim returns the lookups of some tiles. A row belongs to the tile that holds its first lookup, so the result
// starts a row, and its last row may run past the end.
func (s *rowSums) claim(fromTile, toTile int64) (first, end int) {
	perTile := lookupsPerTile(s.width)
	first, end = int(fromTile*perTile), min(int(toTile*perTile), len(s.lookups))
	for first > 0 && first < end && s.lookups[first].Row == s.lookups[first-1].Row {
		first++
	}
	return first, end
}

// sum stores n elements, from a column on, of the sum of the row that starts at a lookup. It may write a vector
// past them. It returns the first lookup of the next row.
func (s *rowSums) sum(w *worker, lookup int, column int64, n int, sums unsafe.Pointer) (next int) {
	row, padded := s.lookups[lookup].Row, roundUp(n, call.Multiple)
	for next = lookup; next < len(s.lookups) && s.lookups[next].Row == row; next++ {
		s.prefetch(next, column, n)
		values := s.fetch(w, next, column, n, padded)
		switch {
		case next == lookup && s.stored == s.summed.Type:
			copyBytes(sums, values, n*s.row.size)
		case next == lookup:
			w.codec(s.codecs.Decode[dtype.Plain], sums, values, nil, padded)
		case s.stored != dtype.Float64:
			w.codec(s.codecs.Accumulate, sums, values, nil, padded)
		default:
			for i := range n {
				*at[float64](sums, 8*i) += *at[float64](values, 8*i)
			}
		}
	}
	return next
}

// read is sum, except that it may leave the values of a row that has one lookup where they are.
func (s *rowSums) read(w *worker, lookup int, column int64, n int, sums unsafe.Pointer) (values unsafe.Pointer, next int) {
	next = lookup + 1
	repeated := next < len(s.lookups) && s.lookups[next].Row == s.lookups[lookup].Row
	if repeated || s.row.dims != nil || s.stored != s.summed.Type {
		return sums, s.sum(w, lookup, column, n, sums)
	}
	s.prefetch(lookup, column, n)
	return s.address(lookup, column), next
}

// prefetch asks for the values of the lookup that comes some way after one.
func (s *rowSums) prefetch(lookup int, column int64, n int) {
	if ahead := lookup + prefetchDistance; ahead < len(s.lookups) && s.row.dims == nil {
		kernel.Prefetch(s.address(ahead, column), min(n*s.row.size, prefetchBytes))
	}
}

// after returns the first lookup of the next row, or the last lookup if there is no such row.
func (s *rowSums) after(lookup int) int {
	for row := s.lookups[lookup].Row; lookup+1 < len(s.lookups) && s.lookups[lookup].Row == row; {
		lookup++
	}
	return lookup
}

// address is where a lookup's row starts, plus a number of elements.
func (s *rowSums) address(lookup int, elements int64) unsafe.Pointer {
	return unsafe.Add(s.first, s.lookups[lookup].Place*s.stride+elements*int64(s.row.size))
}

// fetch returns n elements of a lookup's row, followed by anything up to padded: in place if it can.
func (s *rowSums) fetch(w *worker, lookup int, column int64, n, padded int) unsafe.Pointer {
	if s.row.dims == nil {
		if inPlace := s.address(lookup, column); uintptr(inPlace)+uintptr(padded*s.row.size) <= s.end {
			return inPlace
		}
	}
	s.row.data = s.address(lookup, 0)
	tile := unsafe.Pointer(&w.gathered[batch.Grad])
	s.row.gather(tile, column, n)
	return tile
}

func copyBytes(to, from unsafe.Pointer, n int) {
	copy(unsafe.Slice((*byte)(to), n), unsafe.Slice((*byte)(from), n))
}

// tilesPerSum is fixed, so the norm is the same on any number of threads.
const tilesPerSum = sumLength / tileLength

// rowReduction is the working memory of one SumRowSquares. It is reused, so that clipping makes no garbage.
type rowReduction struct {
	update *batch.Update
	sums   []float64
	body   func(w *worker, from, to int64) // the method reduce, bound once
}

var rowReductions = sync.Pool{New: func() any {
	r := new(rowReduction)
	r.body = r.reduce
	return r
}}

// SumRowSquares adds up, in float64, the squares of the summed rows of an update that has lookups.
func SumRowSquares(u *batch.Update, threads Threads) (float64, error) {
	threads, err := threads.resolve()
	if err != nil {
		return 0, err
	}
	r := rowReductions.Get().(*rowReduction)
	defer rowReductions.Put(r)
	count := ceilDiv(rowTiles(u), tilesPerSum)
	r.update, r.sums = u, slices.Grow(r.sums[:0], int(count))[:count]
	err = threads.spread(count, 1, u.Tensors[batch.Grad].Len, r.body)
	r.update = nil
	return total(r.sums), err
}

func (r *rowReduction) reduce(w *worker, from, to int64) {
	t := w.tableScratch()
	t.sums.prepare(r.update, w.kernels)
	for i := from; i < to; i++ {
		r.sums[i] = t.sums.squares(w, i*tilesPerSum, (i+1)*tilesPerSum, unsafe.Pointer(&t.summed))
	}
}

// squares adds up the squares of the rows of some tiles, which it sums into a rowTile.
func (s *rowSums) squares(w *worker, fromTile, toTile int64, tile unsafe.Pointer) (squares float64) {
	summed := summand{view: view{data: tile, size: s.summed.Type.Size()}, Tensor: &s.summed}
	var filled int64
	for lookup, end := s.claim(fromTile, toTile); lookup < end; {
		next := lookup
		for column := int64(0); column < s.width; column += tileLength {
			n := min(s.width-column, tileLength)
			if filled+n > tileLength {
				squares += w.sumSquares(&summed, 0, filled)
				filled = 0
			}
			next = s.sum(w, lookup, column, int(n), summed.at(filled))
			filled += n
		}
		lookup = next
	}
	return squares + w.sumSquares(&summed, 0, filled)
}
