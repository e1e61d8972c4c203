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
	digitBits     = 8
	shortestChunk = 8192 // lookups: fewer are not worth a thread
	shortestRadix = 24   // lookups: fewer are sorted by insertion
	usualBucket   = 128  // lookups, unless that would take more than one digit
)

// counts holds, for each value of a digit, how many lookups have it, and then where the next of them goes.
type counts [1 << digitBits]uint32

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

// Sorter orders the lookups of sparse gradients by row, and those of one row by their place. Threads first deal
// chunks of them into buckets by the leading bits of the row. Each bucket is then sorted within one thread's cache,
// so a lookup crosses between cores once. Its memory is reused, and follows the number of lookups. The zero value
// is ready.
type Sorter struct {
	kept, spare []batch.Lookup
	chunks      []chunk
	starts      [1<<digitBits + 1]uint32 // of the buckets

	param              *batch.Param
	sorted             []batch.Lookup                  // the end of kept
	lowBits            uint                            // of a row, below those that choose its bucket
	read, deal, finish func(w *worker, from, to int64) // the methods of the three phases, bound once
}

// chunk is the lookups that one thread reads and deals.
type chunk struct {
	first, end int64
	outside    *IndexError
	next       counts
	_          [64]byte // keeps threads off each other's cache lines
}

// Reset lets later sorts reuse the memory of earlier results.
func (s *Sorter) Reset() { s.kept, s.sorted, s.param = s.kept[:0], nil, nil }

// Sort copies the indices of a checked parameter, which stay valid until Reset. A weight without elements has no
// lookups. The error is an *IndexError if an index lies outside the weight.
func (s *Sorter) Sort(p *batch.Param, threads Threads) ([]batch.Lookup, error) {
	threads, err := threads.resolve()
	count := p.LookupCount()
	if err != nil || count == 0 {
		return nil, err
	}
	buckets := s.begin(p, count, int64(threads.Count))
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
	s.placeBuckets(buckets)
	if err := threads.spread(chunks, 1, count, s.deal); err != nil {
		return nil, err
	}
	return s.sorted, threads.spread(buckets, 4, count, s.finish)
}

// begin lays out a sort, and returns its number of buckets.
func (s *Sorter) begin(p *batch.Param, count, threads int64) (buckets int64) {
	if s.read == nil {
		s.read, s.deal, s.finish = s.readChunks, s.dealChunks, s.sortBuckets
	}
	var lastRow int64
	if length := p.Tensors[batch.Weight].Len; length > 0 {
		lastRow = length/p.RowWidth() - 1
	}
	bucketBits := min(bits.Len64(uint64(count/usualBucket)), digitBits)
	s.param, s.lowBits = p, uint(max(bits.Len64(uint64(lastRow))-bucketBits, 0))

	used := len(s.kept)
	s.kept = slices.Grow(s.kept, int(count))[:used+int(count)]
	s.spare = slices.Grow(s.spare[:0], int(count))[:count]
	s.sorted = s.kept[used:]

	chunks := min(threads, ceilDiv(count, shortestChunk))
	s.chunks = slices.Grow(s.chunks[:0], int(chunks))[:chunks]
	for i := range chunks {
		s.chunks[i] = chunk{first: count * i / chunks, end: count * (i + 1) / chunks}
	}
	return lastRow>>s.lowBits + 1
}

func (s *Sorter) readChunks(_ *worker, from, to int64) {
	for i := from; i < to; i++ {
		c := &s.chunks[i]
		lookups := s.spare[c.first:c.end]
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
		c.next.count(lookups, s.lowBits, math.MaxUint8)
	}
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

// placeBuckets turns the chunks' counts into places, with earlier chunks first, which keeps the sort stable.
func (s *Sorter) placeBuckets(buckets int64) {
	var place uint32
	for bucket := range buckets {
		for i := range s.chunks {
			next := &s.chunks[i].next[bucket]
			*next, place = place, place+*next
		}
		s.starts[bucket+1] = place
	}
}

func (s *Sorter) dealChunks(_ *worker, from, to int64) {
	for i := from; i < to; i++ {
		c := &s.chunks[i]
		c.next.move(s.sorted, s.spare[c.first:c.end], s.lowBits, math.MaxUint8)
	}
}

// sortBuckets needs spare memory only for the bucket at hand, and takes it from the start of its own buckets' share,
// which so stays in the cache.
func (s *Sorter) sortBuckets(_ *worker, from, to int64) {
	spare := s.spare[s.starts[from]:]
	for bucket := from; bucket < to; bucket++ {
		lookups := s.sorted[s.starts[bucket]:s.starts[bucket+1]]
		if len(lookups) < shortestRadix {
			insertionSort(lookups)
		} else {
			radixSort(lookups, spare[:len(lookups)], s.lowBits)
		}
	}
}

func insertionSort(lookups []batch.Lookup) {
	for i := range lookups {
		for k := i; k > 0 && lookups[k-1].Row > lookups[k].Row; k-- {
			lookups[k-1], lookups[k] = lookups[k], lookups[k-1]
		}
	}
}

// radixSort orders lookups whose rows differ only in some low bits.
func radixSort(lookups, spare []batch.Lookup, lowBits uint) {
	passes := ceilDiv(int(lowBits), digitBits)
	from, to := lookups, spare
	for pass := range passes {
		width := uint(ceilDiv(int(lowBits), passes))
		shift, mask := uint(pass)*width, uint8(1<<width-1)
		var next counts
		next.count(from, shift, mask)
		var place uint32
		for digit, count := range next[:int(mask)+1] {
			next[digit], place = place, place+count
		}
		next.move(to, from, shift, mask)
		from, to = to, from
	}
	if passes%2 == 1 {
		copy(lookups, spare)
	}
}

func (c *counts) count(lookups []batch.Lookup, shift uint, mask uint8) {
	for _, l := range lookups {
		c[uint8(l.Row>>(shift%64))&mask]++
	}
}

func (c *counts) move(to, from []batch.Lookup, shift uint, mask uint8) {
	for _, l := range from {
		next := &c[uint8(l.Row>>(shift%64))&mask]
		to[*next] = l
		*next++
	}
}
