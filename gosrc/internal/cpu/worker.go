package cpu

import (
	"sync"
	"unsafe"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/kernel"
	"goptim/gosrc/internal/kernel/call"
	"goptim/gosrc/internal/rng"
	"goptim/gosrc/internal/rule"
)

const tileLength = call.TileLength

// worker is one thread's scratch memory. Kernel arguments live here too, which keeps them off the heap.
type worker struct {
	// A cache line of padding keeps each tile in its own L1 sets.
	gathered     [batch.Elementwise][tileLength + 8]uint64 // elements in their stored type
	singles      call.Tiles
	doubles      [batch.Elementwise][tileLength + 8]float64
	products     [tileLength + call.Multiple]float64 // of Adafactor's factors, in either arithmetic
	sums         [call.SumLanes]float64
	bands        [batch.Elementwise][]byte
	job          job // the update that the worker met last
	staged       job // one whose views are of the bands
	table        *table
	interpreters *interpreters

	kernels     *kernel.Set
	flushing    bool
	loaded      *rule.Coefficients // what args and doubleArgs hold
	streams     call.Streams
	args        call.Update[float32]
	doubleArgs  call.Update[float64]
	noise       rng.Noise
	row         call.Row[float32]
	doubleRow   call.Row[float64]
	average     call.Average
	sweep       call.Sweep[float32]
	doubleSweep call.Sweep[float64]
}

var workers = sync.Pool{New: func() any { return new(worker) }}

// flush sets whether subnormals count as zero until the worker's guard returns.
func (w *worker) flush(on bool) {
	if on != w.flushing {
		kernel.SetFloatMode(on)
		w.flushing = on
	}
}

// load makes the worker's kernels use a step's coefficients.
func (w *worker) load(c *rule.Coefficients) {
	if c != w.loaded {
		w.args.Coefficients, w.doubleArgs.Coefficients, w.loaded = c.Single, c.Double, c
	}
	w.flush(c.MayFlush)
}

// release lets go of the caller's memory.
func (w *worker) release() {
	w.job, w.loaded, w.streams = job{}, nil, call.Streams{}
	if w.table != nil {
		w.table.prepared = prepared{}
	}
	if w.interpreters != nil {
		w.interpreters.single.release()
		w.interpreters.double.release()
	}
	workers.Put(w)
}

// codec runs a codec with the worker's noise.
func (w *worker) codec(run kernel.Codec, values, stored, extra unsafe.Pointer, n int) {
	w.streams[call.Values], w.streams[call.Stored], w.streams[call.Extra] = values, stored, extra
	run(&w.streams, &w.noise, n)
}

// loop runs a loop over n elements, and any more up to a multiple of call.Multiple.
func (w *worker) loop(run kernel.Loop, targets, sources unsafe.Pointer, n int) {
	w.streams[call.Targets], w.streams[call.Sources] = targets, sources
	run(&w.streams, &w.average, roundUp(n, call.Multiple))
}

// fetch returns n elements of a view followed by zeros up to padded: in place if it can, else as a copy
// in the scratch tile of a role.
func (w *worker) fetch(v *view, role batch.Role, from int64, n, padded int) (elements unsafe.Pointer, copied bool) {
	if n == padded {
		if inPlace := v.run(from, n); inPlace != nil {
			return inPlace, false
		}
	}
	tile := unsafe.Pointer(&w.gathered[role])
	v.gather(tile, from, n)
	clear(unsafe.Slice((*byte)(tile), padded*v.size)[n*v.size:])
	return tile, true
}

func ceilDiv[T int | int64](n, by T) T { return (n + by - 1) / by }

func roundUp[T int | int64](n, multiple T) T { return ceilDiv(n, multiple) * multiple }
