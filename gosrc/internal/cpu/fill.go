package cpu

import (
	"sync"
	"unsafe"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/kernel/call"
	"goptim/gosrc/internal/rng"
)

// fillGrain is the number of groups that a thread claims at once.
const fillGrain = 64

// A group must fit a tile.
const _ = uint(tileLength - rng.MaxRuns*rng.RunLength)

// plans hold each thread's own counter.
var plans = sync.Pool{New: func() any { return new(rng.Plan) }}

// Fill writes a valid draw to a measured Float32, Float16 or BFloat16 tensor whose elements do not overlap.
// Subnormals are not flushed, since CPUs differ in which results they flush.
func Fill(out *batch.Tensor, draw *rng.Draw, threads Threads) error {
	threads, err := threads.resolve()
	if err != nil || out.Len == 0 {
		return err
	}
	elements, groupLength := newView(out, nil), draw.Transform().GroupLength()
	return threads.spread(ceilDiv(out.Len, groupLength), fillGrain, out.Len, func(w *worker, from, to int64) {
		plan := plans.Get().(*rng.Plan)
		defer plans.Put(plan)
		*plan = draw.Plan(out.Type) // here, where the caller's float mode cannot reach it
		for group := from; group < to; group++ {
			plan.Scalars.StartAt(group)
			first := group * groupLength
			w.fillGroup(plan, &elements, out.Type, first, int(min(groupLength, out.Len-first)))
		}
	})
}

// fillGroup writes the first n elements of the plan's group, which starts at element first.
func (w *worker) fillGroup(plan *rng.Plan, elements *view, of dtype.Type, first int64, n int) {
	inPlace := elements.run(first, n)
	stored := inPlace
	if inPlace == nil || int64(n) < plan.Transform.GroupLength() {
		stored = unsafe.Pointer(&w.gathered[0])
	}
	values := stored
	if of.IsNarrow() {
		values = unsafe.Pointer(&w.singles[0])
	}

	for run := range plan.Transform.Runs() {
		w.streams[run] = unsafe.Add(values, run*rng.RunLength*dtype.Float32.Size())
	}
	padded := roundUp(n, call.Multiple)
	w.kernels.Sample[plan.Transform](&w.streams, &plan.Scalars, min(padded, rng.RunLength))
	if of.IsNarrow() {
		w.codec(w.kernels.Codecs[of].Nearest[dtype.Plain], values, stored, nil, padded)
	}
	if stored != inPlace {
		elements.scatter(stored, first, n)
	}
}
