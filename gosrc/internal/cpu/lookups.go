package cpu

import (
	"fmt"
	"math"
	"math/bits"
	"slices"
	"unsafe"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
)

// MaxLookups bounds the rows of one sparse gradient, which the sort counts in 32 bits.
const MaxLookups = math.MaxUint32

const (
	widestDigit   = 11   // bits: the counts of one digit fit the L1 cache beside the lines being filled
	shortestChunk = 8192 // lookups: fewer are not worth a thread
)

// IndexError reports a sparse gradient's index that lies outside the weight.
type IndexError struct {
	Index, Size, Place int64
	Dim                int
}

func (e *IndexError) Error() string {
	if e.Dim == 0 {
		return fmt.Sprintf("the gradient names row %d (at lookup %d), but the weight has %d rows", e.Index, e.Place, e.Size)
	}
	return fmt.Sprintf("the gradient names index %d of dimension %d (at lookup %d), but that has size %d",
		e.Index, e.Dim, e.Place, e.Size)
}

// Sorter orders the lookups of sparse gradients by row, and those of one row by their place. It is a radix sort,
// in which each thread counts and then moves one chunk, so skewed indices load the threads as evenly as any.
// Its memory is reused, and follows the number of lookups. The zero value is ready.
type Sorter struct {
	kept, spare []batch.Lookup
	chunks      []chunk

	param                *batch.Param
	from, to             []batch.Lookup
	shift, digitBits     int
	read, count, scatter func(w *worker, from, to int64) // the methods of one pass, bound once
}

// chunk is the lookups that one thread takes in a pass.
type chunk struct {
	first, end int64
	outside    *IndexError
	next       [1 << widestDigit]uint32 // for each digit: a count, and then where its next lookup goes
}

// Reset lets later sorts reuse the memory of earlier results.
func (s *Sorter) Reset() { s.kept, s.param = s.kept[:0], nil }

// Sort copies the indices of a checked parameter, which stay valid until Reset. A weight without elements has no
// lookups. The error is an *IndexError if an index lies outside the weight.
func (s *Sorter) Sort(p *batch.Param, threads Threads) ([]batch.Lookup, error) {
	threads, err := threads.resolve()
	count := p.LookupCount()
	if err != nil || count == 0 {
		return nil, err
	}
	passes := s.begin(p, count, int64(threads.Count))
	chunks := int64(len(s.chunks))
	if err := threads.spread(chunks, 1, count, s.read); err != nil {
		return nil, err
	}
	for i := range s.chunks {
		if outside := s.chunks[i].outside; outside != nil {
			return nil, outside
		}
	}
	if p.Tensors[batch.Weight].Len == 0 {
		return nil, nil
	}
	for pass := range passes {
		if pass > 0 {
			if err := threads.spread(chunks, 1, count, s.count); err != nil {
				return nil, err
			}
		}
		s.placeDigits()
		if err := threads.spread(chunks, 1, count, s.scatter); err != nil {
			return nil, err
		}
		s.from, s.to, s.shift = s.to, s.from, s.shift+s.digitBits
	}
	return s.from, nil
}

// begin lays out a sort so that its last pass fills the memory that is kept, and returns the number of passes.
func (s *Sorter) begin(p *batch.Param, count, threads int64) (passes int) {
	if s.read == nil {
		s.read, s.count, s.scatter = s.readChunks, s.countChunks, s.scatterChunks
	}
	s.param, s.shift, s.digitBits = p, 0, 0
	if length := p.Tensors[batch.Weight].Len; length > 0 {
		rowBits := bits.Len64(uint64(length/p.RowWidth() - 1))
		passes = ceilDiv(rowBits, min(max(bits.Len64(uint64(count)), 4), widestDigit))
		s.digitBits = ceilDiv(rowBits, max(passes, 1))
	}

	used := len(s.kept)
	s.kept = slices.Grow(s.kept, int(count))[:used+int(count)]
	s.spare = slices.Grow(s.spare[:0], int(count))[:count]
	s.from, s.to = s.kept[used:], s.spare
	if passes%2 == 1 {
		s.from, s.to = s.to, s.from
	}

	chunks := min(threads, ceilDiv(count, shortestChunk))
	s.chunks = slices.Grow(s.chunks[:0], int(chunks))[:chunks]
	for i := range chunks {
		c := &s.chunks[i]
		c.first, c.end, c.outside = count*i/chunks, count*(i+1)/chunks, nil
	}
	return passes
}

func (s *Sorter) readChunks(w *worker, from, to int64) {
	for i := from; i < to; i++ {
		c := &s.chunks[i]
		lookups := s.from[c.first:c.end]
		for k := range lookups {
			lookups[k] = batch.Lookup{Place: c.first + int64(k)}
		}
		for dim := 0; dim < s.param.IndexedDims() && c.outside == nil; dim++ {
			if s.param.Indices.Type == dtype.Int32 {
				c.outside = addDimension[int32](lookups, s.param, dim)
			} else {
				c.outside = addDimension[int64](lookups, s.param, dim)
			}
		}
	}
	s.countChunks(w, from, to)
}

// addDimension takes one more dimension into the lookups' rows, or returns the first index outside it.
func addDimension[T int32 | int64](lookups []batch.Lookup, p *batch.Param, dim int) *IndexError {
	indices, size := p.Indices, p.Tensors[batch.Weight].Shape[dim]
	bytes := int64(indices.Type.Size())
	first := unsafe.Add(indices.Data(), int64(dim)*indices.Stride(0)*bytes)
	stride := indices.Stride(len(indices.Shape)-1) * bytes
	for k := range lookups {
		l := &lookups[k]
		index := int64(*(*T)(unsafe.Add(first, l.Place*stride)))
		if uint64(index) >= uint64(size) {
			return &IndexError{Index: index, Size: size, Place: l.Place, Dim: dim}
		}
		l.Row = l.Row*size + index
	}
	return nil
}

// digit returns the shift and the mask that take this pass's digit from a row.
func (s *Sorter) digit() (shift uint, mask int64) {
	return uint(s.shift) % 64, (1<<s.digitBits - 1) & (1<<widestDigit - 1)
}

func (s *Sorter) countChunks(_ *worker, from, to int64) {
	shift, mask := s.digit()
	for i := from; i < to; i++ {
		c := &s.chunks[i]
		clear(c.next[:mask+1])
		for _, l := range s.from[c.first:c.end] {
			c.next[l.Row>>shift&mask]++
		}
	}
}

// placeDigits turns the counts into places, with earlier chunks first, which keeps the sort stable.
func (s *Sorter) placeDigits() {
	var place uint32
	for digit := range 1 << s.digitBits {
		for i := range s.chunks {
			next := &s.chunks[i].next[digit]
			*next, place = place, place+*next
		}
	}
}

func (s *Sorter) scatterChunks(_ *worker, from, to int64) {
	shift, mask := s.digit()
	sorted := s.to
	for i := from; i < to; i++ {
		c := &s.chunks[i]
		for _, l := range s.from[c.first:c.end] {
			next := &c.next[l.Row>>shift&mask]
			sorted[*next] = l
			*next++
		}
	}
}
