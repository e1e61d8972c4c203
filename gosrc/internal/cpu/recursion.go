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

// dotLength is the number of elements in one partial dot product. It is fixed, so the result is the same on any
// number of threads.
const dotLength = 2 * tileLength

// bytesAhead is how far in front of itself the kernel asks for the history, which seldom fits a core's own caches.
const bytesAhead = 2048

// recursion is the working memory of one TwoLoops. Each pass adds a multiple of one vector to the direction, and
// takes the dot product with another that the next pass needs. So a history of m entries takes 2m+1 passes.
type recursion struct {
	*batch.Recursion
	rhos, alphas []float64
	dots         []float64 // by block
	relay
}

var recursions = sync.Pool{New: func() any {
	r := new(recursion)
	r.prepare, r.run, r.complete = r.prefetch, r.sweep, r.nextFactor
	return r
}}

// TwoLoops runs a checked recursion.
func TwoLoops(of *batch.Recursion, threads Threads) error {
	threads, err := threads.resolve()
	if err != nil || of.Direction.Len == 0 {
		return err
	}
	r := recursions.Get().(*recursion)
	defer r.release()
	entries, blocks := len(of.Steps), ceilDiv(of.Direction.Len, dotLength)
	r.Recursion, r.dots = of, slices.Grow(r.dots[:0], int(blocks))[:blocks]
	r.alphas, r.rhos = slices.Grow(r.alphas[:0], entries)[:entries], r.rhos[:0]
	for _, rho := range of.Rhos {
		r.rhos = append(r.rhos, rho.Number())
	}
	err = r.start(threads, int64(2*entries+1), min(int64(threads.Count), blocks), of.Direction.Len)
	writeFloats(of.Alphas, r.alphas)
	return err
}

func (r *recursion) release() {
	r.Recursion = nil
	recursions.Put(r)
}

// vectors goes from the newest entry to the oldest, and back. The first pass adds with a factor of 0, and nothing
// needs the last one's dot product.
func (r *recursion) vectors(pass int64) (added, dotted *batch.Tensor) {
	entries := int64(len(r.Steps))
	switch {
	case pass < entries:
		return r.Changes[min(entries-pass, entries-1)], r.Steps[entries-pass-1]
	case pass == entries:
		return r.Changes[0], r.Changes[0]
	default:
		return r.Steps[pass-entries-1], r.Changes[min(pass-entries, entries-1)]
	}
}

func (r *recursion) nextFactor(pass int64) float64 {
	entries, dot := int64(len(r.Steps)), total(r.dots)
	switch {
	case pass < entries:
		i := entries - pass - 1
		r.alphas[i] = dot * r.rhos[i]
		return -r.alphas[i]
	case pass < 2*entries:
		return r.alphas[pass-entries] - float64(dot*r.rhos[pass-entries])
	default:
		return 0
	}
}

func (r *recursion) firstBlock(part int64) int64 {
	return int64(len(r.dots)) * part / int64(len(r.begun))
}

// prefetch asks for the start of a part, which is too near for the kernel to ask for in time.
func (r *recursion) prefetch(pass, part int64) {
	added, dotted := r.vectors(pass)
	offset := r.firstBlock(part) * dotLength * int64(added.Type.Size())
	kernel.Prefetch(unsafe.Add(added.Data(), offset), bytesAhead)
	kernel.Prefetch(unsafe.Add(dotted.Data(), offset), bytesAhead)
}

func (r *recursion) sweep(w *worker, pass, part int64, factor float64) {
	w.sweep.Factor, w.doubleSweep.Factor = float32(factor), factor
	for block := r.firstBlock(part); block < r.firstBlock(part+1); block++ {
		if r.Direction.Type == dtype.Float64 {
			r.dots[block] = sweepBlock(r, w, pass, block, w.kernels.Float64.Sweep, &w.doubleSweep)
		} else {
			r.dots[block] = sweepBlock(r, w, pass, block, w.kernels.Sweep, &w.sweep)
		}
	}
}

// sweepBlock gives the kernel whole vectors, in every pass but the one that ends the first loop and so scales.
func sweepBlock[T float32 | float64](r *recursion, w *worker, pass, block int64, run kernel.Sweep[T], args *call.Sweep[T]) (dot float64) {
	from, to := block*dotLength, min((block+1)*dotLength, r.Direction.Len)
	addedVector, dottedVector := r.vectors(pass)
	direction, added, dotted := sliceOf[T](r.Direction)[from:to], sliceOf[T](addedVector)[from:to], sliceOf[T](dottedVector)[from:to]
	scale, done := T(r.Scale), 0
	if pass != int64(len(r.Steps)) {
		scale, done = 1, len(direction)&^(call.Multiple-1)
		clear(w.sums[:])
		w.streams[call.SweepDirection], w.streams[call.SweepSums] = unsafe.Pointer(&direction[0]), unsafe.Pointer(&w.sums)
		w.streams[call.SweepAdded], w.streams[call.SweepDotted] = unsafe.Pointer(&added[0]), unsafe.Pointer(&dotted[0])
		run(&w.streams, args, done)
		dot = total(w.sums[:])
	}
	//nolint:unconvert // the conversions forbid fusing a product with a sum
	for i := done; i < len(direction); i++ {
		direction[i] = T((direction[i] + T(added[i]*args.Factor)) * scale)
		dot += float64(T(direction[i] * dotted[i]))
	}
	return dot
}

func sliceOf[T float32 | float64](t *batch.Tensor) []T { return unsafe.Slice((*T)(t.Data()), t.Len) }

func writeFloats(t *batch.Tensor, values []float64) {
	if t.Type == dtype.Float64 {
		copy(sliceOf[float64](t), values)
		return
	}
	for i, value := range values {
		sliceOf[float32](t)[i] = float32(value)
	}
}
