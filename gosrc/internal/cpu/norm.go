package cpu

import (
	"slices"
	"sort"
	"sync"
	"unsafe"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/kernel"
	"goptim/gosrc/internal/kernel/call"
)

// sumLength is the number of elements in one partial sum. It is fixed, so the result is the same on any
// number of threads.
const sumLength = 64 * tileLength

// A tensor of farBytes or more is seldom in a core's own cache, so its pages are opened, openedBytes at a time.
const (
	farBytes    = 1 << 20
	openedBytes = 2048
)

// summand is a tensor whose partial sums start at an index.
type summand struct {
	view
	*batch.Tensor
	firstSum int64
}

// reduction is the working memory of one SumSquares. It is reused, so that clipping makes no garbage.
type reduction struct {
	summands []summand
	sums     []float64
	body     func(w *worker, from, to int64) // the method reduce, bound once
}

var reductions = sync.Pool{New: func() any {
	r := new(reduction)
	r.body = r.reduce
	return r
}}

// SumSquares adds up the squares of the elements of measured float tensors, in float64.
func SumSquares(tensors []*batch.Tensor, threads Threads) (float64, error) {
	threads, err := threads.resolve()
	if err != nil {
		return 0, err
	}
	r := reductions.Get().(*reduction)
	defer r.release()
	// Another order changes the sum's last bits. A float32 step rounds those away, but a float64 one shows them.
	rowMajor := slices.ContainsFunc(tensors, func(t *batch.Tensor) bool { return t.Type == dtype.Float64 })
	var count, elements int64
	for _, t := range tensors {
		if t.Len > 0 {
			var order []int
			if !rowMajor {
				order = memoryOrder(t)
			}
			r.summands = append(r.summands, summand{newView(t, order), t, count})
			count += ceilDiv(t.Len, sumLength)
			elements += t.Len
		}
	}
	r.sums = slices.Grow(r.sums[:0], int(count))[:count]
	err = threads.spread(count, 4, elements, r.body)
	return total(r.sums), err
}

func (r *reduction) reduce(w *worker, from, to int64) {
	k := sort.Search(len(r.summands), func(k int) bool { return r.summands[k].firstSum > from }) - 1
	for i := from; i < to; i++ {
		if k+1 < len(r.summands) && r.summands[k+1].firstSum == i {
			k++
		}
		s := &r.summands[k]
		start := (i - s.firstSum) * sumLength
		r.sums[i] = w.sumSquares(s, start, min(start+sumLength, s.Len))
	}
}

func (r *reduction) release() {
	clear(r.summands)
	r.summands = r.summands[:0]
	reductions.Put(r)
}

func (w *worker) sumSquares(s *summand, from, to int64) float64 {
	clear(w.sums[:])
	for from < to {
		n := int(to-from) &^ (call.Multiple - 1)
		if s.dims != nil || n == 0 {
			n = int(min(to-from, tileLength))
		} else if s.Len*int64(s.size) >= farBytes {
			n = min(n, openedBytes/s.size)
			kernel.OpenPages(s.at(from), openedBytes)
		}
		padded := roundUp(n, call.Multiple)
		elements, _ := w.fetch(&s.view, batch.Grad, from, n, padded)
		if s.Type == dtype.Float64 {
			for i, x := range unsafe.Slice((*float64)(elements), n) {
				w.sums[uint(i)%call.SumLanes] += float64(x * x)
			}
		} else {
			w.codec(w.kernels.Codecs[s.Type].SumSquares, nil, elements, unsafe.Pointer(&w.sums), padded)
		}
		from += int64(n)
	}
	return total(w.sums[:])
}

func total(sums []float64) (all float64) {
	for _, sum := range sums {
		all += sum
	}
	return all
}
