package cpu

import (
	"slices"
	"sync/atomic"
)

// relay runs many short passes, each of which needs the whole of the one before. Starting the team for each would
// take longer than the pass, so the threads stay, and poll. None depends on another's being there: it takes any part
// that nobody has begun, and leaves if it has waited long. The thread that completes a pass always goes on.
type relay struct {
	passes   int64
	patience int64 // in polls
	run      func(w *worker, pass, part int64, given float64)
	prepare  func(pass, part int64)   // may start before the pass before is complete
	complete func(pass int64) float64 // runs alone, and returns what the next pass is given

	begun    []counter // by part, the number of passes in which a thread has taken it
	_        counter
	finished counter // parts, in all passes
	given    float64 // beside the number of its pass, so that both arrive together
	pass     counter
}

type counter struct {
	atomic.Int64
	_ [120]byte // keeps threads off each other's cache lines
}

// A poll takes about a cycle, and an element a few. So a thread waits some 100 us, and several times a part's work.
const (
	leastPolls      = 1 << 18
	pollsPerElement = 16
)

// start returns when all passes are complete. Each has some parts, and some elements in all.
func (r *relay) start(t Threads, passes, parts, elements int64) error {
	r.passes, r.patience = passes, leastPolls+pollsPerElement*elements/parts
	r.begun = slices.Grow(r.begun[:0], int(parts))[:parts]
	clear(r.begun)
	r.finished.Store(0)
	r.given = 0
	r.pass.Store(0)
	return t.spread(parts, 1, passes*elements, r.join)
}

func (r *relay) join(w *worker, ownPart, _ int64) {
	parts := int64(len(r.begun))
	for pass := r.pass.Load(); pass < r.passes; pass = r.after(pass) {
		for i := range parts {
			part := (ownPart + i) % parts
			if begun := &r.begun[part]; begun.Load() != pass || !begun.CompareAndSwap(pass, pass+1) {
				continue
			}
			r.run(w, pass, part, r.given)
			if r.finished.Add(1) == (pass+1)*parts {
				r.given = r.complete(pass)
				r.pass.Store(pass + 1)
				break
			}
		}
		if pass+1 < r.passes {
			r.prepare(pass+1, ownPart)
		}
	}
}

// after waits for a later pass. If none comes, it returns the number that ends the thread's work.
func (r *relay) after(pass int64) int64 {
	for range r.patience {
		if now := r.pass.Load(); now != pass {
			return now
		}
	}
	return r.passes
}
