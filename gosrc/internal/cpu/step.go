package cpu

import (
	"sort"
	"sync"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/kernel/call"
)

// stepGrain is the number of tiles that a thread claims at once.
const stepGrain = 64

// sequence numbers the tiles of several updates as one run, so that one huge tensor and many tiny ones both
// fill every thread. Sequences are reused, so that a step makes no garbage.
type sequence struct {
	entries         []entry
	tiles, elements int64
	wave            wave                            // the updates that need sums first
	adafactors      adafactors                      // which take passes of their own
	body            func(w *worker, from, to int64) // the method step, bound once
}

type entry struct {
	update    *batch.Update
	firstTile int64
}

var sequences = sync.Pool{New: func() any {
	s := new(sequence)
	s.body, s.wave.body = s.step, s.wave.measureUnits
	return s
}}

// Step applies the updates. Those that share no memory run together, and then the others, one by one.
func Step(updates []batch.Update, threads Threads) error {
	threads, err := threads.resolve()
	if err != nil {
		return err
	}
	s := sequences.Get().(*sequence)
	defer sequences.Put(s)
	for i := range updates {
		if u := &updates[i]; !runsAlone(u) {
			s.add(u)
		}
		if s.wave.full(threads) {
			if err := s.run(threads); err != nil {
				return err
			}
		}
	}
	err = s.run(threads)
	for i := 0; i < len(updates) && err == nil; i++ {
		if u := &updates[i]; runsAlone(u) {
			alone := threads
			if u.Serial {
				alone.Count = 1
			}
			s.add(u)
			err = s.run(alone)
		}
	}
	return err
}

func runsAlone(u *batch.Update) bool { return u.Ordered || u.Serial }

func (s *sequence) add(u *batch.Update) {
	if u.Hyper.Rule.Reduces && u.Hyper.Rule.Program != nil {
		s.wave.add(u)
	}
	length, p := u.Tensors[batch.Grad].Len, u.Hyper.Rule.Program
	if length == 0 || p != nil && len(p.Write.Steps) == 0 {
		return
	}
	if u.Hyper.Rule.LastPass != nil {
		s.adafactors.updates = append(s.adafactors.updates, u)
		return
	}
	s.entries = append(s.entries, entry{update: u, firstTile: s.tiles})
	s.elements += length
	if u.Indices != nil {
		s.tiles += rowTiles(u)
	} else {
		s.tiles += ceilDiv(length, tileLength)
	}
}

// run steps the updates and empties the sequence.
func (s *sequence) run(threads Threads) error {
	defer func() {
		clear(s.entries)
		s.entries, s.tiles, s.elements = s.entries[:0], 0, 0
		s.wave.reset()
	}()
	if err := s.adafactors.step(threads); err != nil {
		return err
	}
	if err := s.wave.measure(threads); err != nil {
		return err
	}
	return threads.spread(s.tiles, stepGrain, s.elements, s.body)
}

func (s *sequence) step(w *worker, from, to int64) {
	next := sort.Search(len(s.entries), func(i int) bool { return s.entries[i].firstTile > from })
	for _, e := range s.entries[max(next-1, 0):] {
		if e.firstTile >= to {
			return
		}
		if e.update.Indices != nil {
			w.updateRows(e.update, max(from-e.firstTile, 0), to-e.firstTile)
			continue
		}
		j := &w.job
		if j.Update != e.update {
			j.prepare(e.update, w.kernels)
		}
		first, end := max(from-e.firstTile, 0)*tileLength, min((to-e.firstTile)*tileLength, j.length)
		if j.banded {
			w.updateInBands(j, first, end)
		} else {
			w.update(j, first, end)
		}
	}
}

// longestRun bounds one kernel call, which lets the Go scheduler in.
const longestRun = 1 << 20

// update steps elements [from, to) of a job. If the job has blocks, from starts one.
func (w *worker) update(j *job, from, to int64) {
	w.load(j.Coefficients)
	if p := j.Hyper.Rule.Program; p != nil {
		w.interpret(j, &p.Write)
	}
	for start := from; from < to; {
		left := min(to-from, longestRun)
		if j.dithered {
			left = min(left, w.aimNoise(j, from, from == start))
		}
		n := int(left) &^ (call.Multiple - 1)
		if j.direct && j.consecutive && n > 0 {
			for role := range j.operands {
				w.streams[role] = j.views[role].at(from)
			}
			j.kernel(&w.streams, &w.args, n)
		} else {
			n = int(min(left, tileLength))
			w.tile(j, from, n)
		}
		from += int64(n)
	}
}

// aimNoise sets the worker's noise for a run that starts at an element, and returns how long the run may be.
func (w *worker) aimNoise(j *job, from int64, needsKeys bool) (longest int64) {
	index, stride := j.First+from, int64(1)
	longest = sameKeys(index)
	if dims := j.indexes.dims; dims != nil {
		index, stride, longest = j.First+j.indexes.offset(from), dims[0].stride, dims[0].size-from%dims[0].size
	}
	if needsKeys || uint32(index) == 0 {
		w.noise = j.Noise.At(index)
	}
	w.noise.Index, w.noise.Stride = uint32(index), uint32(stride)
	w.args.Noise = w.noise
	return longest
}
