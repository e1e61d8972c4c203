// Package cpu runs validated work on the CPU: it cuts tensors into tiles and hands them to threads and kernels.
package cpu

import (
	"cmp"
	"fmt"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"

	"goptim/gosrc/internal/kernel"
	"goptim/gosrc/internal/shared"
)

// Threads says how a call may use the CPU. The zero value means goroutines on every core, with the active kernels.
type Threads struct {
	Count int
	// Team calls work on up to count threads at once, and waits for them. Nil means goroutines.
	Team func(count int, work func())
	// Kernels overrides the active instruction set.
	Kernels *kernel.Set
}

// MaxThreads caps Threads.Count.
const MaxThreads = 1024

func goroutines(count int, work func()) {
	var others sync.WaitGroup
	for range count - 1 {
		others.Go(work)
	}
	work()
	others.Wait()
}

// resolve fills in the defaults.
func (t Threads) resolve() (Threads, error) {
	if t.Count <= 0 {
		t.Count = runtime.GOMAXPROCS(0)
	}
	t.Count = min(t.Count, MaxThreads)
	if t.Team == nil {
		t.Team = goroutines
	}
	isa, err := kernel.Active()
	t.Kernels = cmp.Or(t.Kernels, isa.Set)
	return t, err
}

// share is the run of units that one thread starts on.
type share struct {
	next atomic.Int64
	end  int64
	_    [112]byte // keeps threads off each other's cache lines
}

// crew is the threads of one spread. Crews are reused, so that a step makes no garbage.
type crew struct {
	kernels  *kernel.Set
	shares   []share
	grain    int64
	body     func(w *worker, from, to int64)
	arrivals atomic.Int64
	failure  atomic.Pointer[error]
	work     func() // the method join, bound once
}

var crews = sync.Pool{New: func() any {
	c := new(crew)
	c.work = c.join
	return c
}}

// spread calls body on runs of at most grain units that together cover [0, units), which hold some number
// of elements. A thread finishes its own share, so it meets the same memory each step, then helps the others.
func (t Threads) spread(units, grain, elements int64, body func(w *worker, from, to int64)) error {
	if t.Count == 1 || units == 1 || elements < shared.ParallelFrom {
		return guard(t.Kernels, func(w *worker) { body(w, 0, units) })
	}
	c, count := crews.Get().(*crew), int64(t.Count)
	defer crews.Put(c)
	c.kernels, c.body, c.grain = t.Kernels, body, max(min(grain, units/(4*count)), 1)
	c.shares = slices.Grow(c.shares[:0], t.Count)[:count]
	for i := range count {
		c.shares[i].next.Store(units * i / count)
		c.shares[i].end = units * (i + 1) / count
	}
	c.arrivals.Store(0)
	// The team is always whole: GNU OpenMP ends the threads that a smaller one leaves out.
	t.Team(t.Count, c.work)
	c.body = nil
	if err := c.failure.Swap(nil); err != nil {
		return *err
	}
	return nil
}

// join is the work of one thread.
func (c *crew) join() {
	first := int(c.arrivals.Add(1) - 1)
	err := guard(c.kernels, func(w *worker) {
		for i := range c.shares {
			s := &c.shares[(first+i)%len(c.shares)]
			for from := s.next.Add(c.grain) - c.grain; from < s.end; from = s.next.Add(c.grain) - c.grain {
				c.body(w, from, min(from+c.grain, s.end))
			}
		}
	})
	if err != nil {
		c.failure.Store(new(err))
	}
}

// guard lends work a worker, turns its panics and memory faults into an error, and restores the float mode.
func guard(kernels *kernel.Set, work func(*worker)) (err error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	defer kernel.SetFloatMode(false).Restore()
	defer Recover(debug.SetPanicOnFault(true), &err)
	w := workers.Get().(*worker)
	w.kernels, w.flushing = kernels, false
	work(w)
	w.release()
	return nil
}

// Fault reports memory that could not be read or written.
type Fault struct{ Address uintptr }

func (f *Fault) Error() string {
	return fmt.Sprintf("memory fault at %#x: a tensor is unmapped or read-only", f.Address)
}

// Recover, deferred with the result of debug.SetPanicOnFault(true), turns a panic or a fault into an error.
func Recover(panicOnFaultBefore bool, err *error) {
	debug.SetPanicOnFault(panicOnFaultBefore)
	switch cause := recover().(type) {
	case nil:
	case interface{ Addr() uintptr }:
		*err = &Fault{Address: cause.Addr()}
	default:
		*err = fmt.Errorf("internal error: %v", cause)
	}
}
