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
	// Team calls work on up to count threads at once, and waits for them. It gives each its number in the team, or
	// Unnumbered. Nil means goroutines.
	Team func(count int, work func(number int))
	// Kernels overrides the active instruction set.
	Kernels *kernel.Set

	keepShares bool // a thread that has finished its share does not help the others
}

// Unnumbered is the number of a thread whose team has none to give. Such threads count in order of arrival.
const Unnumbered = -1

// MaxThreads caps Threads.Count.
const MaxThreads = 1024

func goroutines(count int, work func(number int)) {
	var others sync.WaitGroup
	for number := 1; number < count; number++ {
		others.Go(func() { work(number) })
	}
	work(0)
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

// claim takes a run of at most grain units, which is empty once the share is used up.
func (s *share) claim(grain int64) (from, to int64) {
	// Every thread ends by visiting every share. Reading leaves the line in all their caches, and adding would not.
	if s.next.Load() >= s.end {
		return 0, 0
	}
	from = s.next.Add(grain) - grain
	return from, min(from+grain, s.end)
}

// crew is the threads of one spread. Crews are reused, so that a step makes no garbage.
type crew struct {
	kernels  *kernel.Set
	shares   []share
	grain    int64
	body     func(w *worker, from, to int64)
	arrivals atomic.Int64
	failure  atomic.Pointer[error]
	helping  bool             // a thread goes on to the others' shares
	work     func(number int) // the method join, bound once
}

var crews = sync.Pool{New: func() any {
	c := new(crew)
	c.work = c.join
	return c
}}

// spread calls body on runs of at most grain units that together cover [0, units), which hold some number
// of elements. A thread finishes the share of its number, so it meets the same memory each step, then helps the others.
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
	c.helping = !t.keepShares
	// The team is always whole: GNU OpenMP ends the threads that a smaller one leaves out.
	t.Team(t.Count, c.work)
	if !c.helping { // a team may be smaller than was asked for
		c.helping = true
		c.join(0)
	}
	c.body = nil
	if err := c.failure.Swap(nil); err != nil {
		return *err
	}
	return nil
}

// join is the work of one thread.
func (c *crew) join(number int) {
	if number < 0 {
		number = int(c.arrivals.Add(1) - 1)
	}
	err := guard(c.kernels, func(w *worker) {
		for i := 0; i == 0 || c.helping && i < len(c.shares); i++ {
			s := &c.shares[(number+i)%len(c.shares)]
			for from, to := s.claim(c.grain); from < to; from, to = s.claim(c.grain) {
				c.body(w, from, to)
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
