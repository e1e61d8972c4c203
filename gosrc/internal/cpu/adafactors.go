package cpu

// Adafactor's step size depends on sums over the whole tensor, so it reads the gradient before it writes.
// Several tensors take each phase together, so that small ones fill the threads and large ones stay in the cache.

import (
	"slices"
	"sort"
	"unsafe"

	"goptim/gosrc/internal/batch"
)

// phase is a part of a step that must end on every thread before the next starts.
type phase int

const (
	measuring   phase = iota // the squares of the weights and the gradients
	advancing                // the variances of the rows and columns
	averaging                // the rows' variances over each matrix
	normalising              // each row's variance by that mean
	weighing                 // the squares of the directions
	descending
	phaseCount
)

// passes are the phases of one tensor.
type passes interface {
	// pieces counts the parts of a phase that threads can take, and its work, in elements of an ordinary step.
	pieces(p phase) (count, work int64)
	run(w *worker, p phase, piece int64)
}

// A cohort takes tensors until each thread has this much to do, or until it has the most.
const (
	unitsPerThread    = 4
	elementsPerThread = 1 << 17
	largestCohort     = 128
)

// adafactors steps the updates that it is given, cohort by cohort. It is reused, so that a step makes little garbage.
type adafactors struct {
	updates     []*batch.Update
	cohort      []adafactor
	memory      arena
	phase       phase
	firstPieces []int64                         // of each tensor in the phase, and then their number
	body        func(w *worker, from, to int64) // the method runPieces, bound once
}

// arena is scratch memory in proportion to the state.
type arena []float64

// take returns n values that are not cleared.
func take[T float](a *arena, n int64) []T {
	used, words := len(*a), int(ceilDiv(n*int64(unsafe.Sizeof(T(0))), 8))
	*a = slices.Grow(*a, words)[:used+words]
	return unsafe.Slice((*T)(unsafe.Pointer(&(*a)[used])), n)
}

// step applies the updates, which must have elements, and forgets them.
func (s *adafactors) step(threads Threads) error {
	if s.body == nil {
		s.body = s.runPieces
	}
	defer func() {
		clear(s.updates)
		s.updates = s.updates[:0]
	}()
	for left := s.updates; len(left) > 0; {
		left = left[s.enrol(left, int64(threads.Count)):]
		if err := s.stepCohort(threads); err != nil {
			return err
		}
	}
	return nil
}

// enrol makes a cohort of the first few updates, and returns how many.
func (s *adafactors) enrol(updates []*batch.Update, threads int64) int {
	updates = updates[:min(len(updates), largestCohort)]
	s.cohort, s.memory = slices.Grow(s.cohort[:0], len(updates)), s.memory[:0] // each member points into itself
	var units, elements int64
	for i, u := range updates {
		s.cohort = s.cohort[:i+1]
		a := &s.cohort[i]
		a.prepare(u, &s.memory)
		units, elements = units+a.units, elements+a.length
		if units >= unitsPerThread*threads && elements >= elementsPerThread*threads {
			break
		}
	}
	return len(s.cohort)
}

func (s *adafactors) stepCohort(threads Threads) error {
	defer clear(s.cohort)
	for s.phase = range phaseCount {
		var pieces, work int64
		s.firstPieces = append(s.firstPieces[:0], 0)
		for i := range s.cohort {
			a := &s.cohort[i]
			if s.phase == descending {
				a.prepareLastPass()
			}
			count, cost := a.passes.pieces(s.phase)
			pieces, work = pieces+count, work+cost
			s.firstPieces = append(s.firstPieces, pieces)
		}
		if pieces == 0 {
			continue
		}
		if err := threads.spread(pieces, max(unitLength*pieces/work, 1), work, s.body); err != nil {
			return err
		}
	}
	return nil
}

func (s *adafactors) runPieces(w *worker, from, to int64) {
	i := sort.Search(len(s.cohort), func(i int) bool { return s.firstPieces[i+1] > from })
	for piece := from; piece < to; piece++ {
		for piece == s.firstPieces[i+1] {
			i++
		}
		s.cohort[i].passes.run(w, s.phase, piece-s.firstPieces[i])
	}
}
