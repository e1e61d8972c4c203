package engine

import (
	"cmp"
	"fmt"
	"math/bits"
	"slices"

	"goptim/gosrc/internal/batch"
)

// span is the addresses that one tensor lies within.
type span struct {
	low, high uint64
	update    int32
	written   bool
}

// spanOf places each Metal buffer at a scattered address above the CPU's. Two that collided would only
// be stepped in order for no reason.
func spanOf(t *batch.Tensor) span {
	base, size := uint64(uintptr(t.Base)), int64(t.Type.Size())
	if t.Device == batch.Metal {
		base = 1<<63 | base*0x9E3779B97F4A7C15>>2
	}
	return span{low: base + uint64(t.Low*size), high: base + uint64(t.High*size)}
}

// aliasFinder finds the updates whose memory may overlap.
type aliasFinder struct {
	spans, spare []span
	// disjoint is an earlier list of spans, unsorted, of which none overlapped. Steps often meet the same
	// addresses again, and then need no sort. These are only numbers, and never lead to memory.
	disjoint []span
}

// sort orders the spans by their start. With many small tensors a comparison sort would take longer than the kernels.
func (f *aliasFinder) sort() {
	if len(f.spans) < 64 {
		slices.SortFunc(f.spans, func(a, b span) int { return cmp.Compare(a.low, b.low) })
		return
	}
	var varying uint64
	for _, s := range f.spans {
		varying |= s.low ^ f.spans[0].low
	}
	f.spare = slices.Grow(f.spare[:0], len(f.spans))[:len(f.spans)]
	for ; varying != 0; f.spans, f.spare = f.spare, f.spans {
		shift := bits.TrailingZeros64(varying)
		varying &^= 0xff << shift
		var next [256]int
		for _, s := range f.spans {
			next[byte(s.low>>shift)]++
		}
		start := 0
		for digit, count := range next {
			next[digit], start = start, start+count
		}
		for _, s := range f.spans {
			digit := byte(s.low >> shift)
			f.spare[next[digit]] = s
			next[digit]++
		}
	}
}

// mark sets Ordered and Serial on validated updates. It refuses an update whose own tensors surely collide.
func (f *aliasFinder) mark(updates []batch.Update) error {
	f.spans = f.spans[:0]
	for i := range updates {
		for role, t := range updates[i].Tensors[:batch.Counter] {
			if t == nil || t.Len == 0 {
				continue
			}
			s := spanOf(t)
			s.update, s.written = int32(i), batch.Role(role) != batch.Grad
			f.spans = append(f.spans, s)
			if s.written && !t.Distinct() {
				updates[i].Serial = true
			}
		}
	}
	if slices.Equal(f.spans, f.disjoint) {
		return nil
	}
	f.disjoint = append(f.disjoint[:0], f.spans...)
	f.sort()
	for rest := f.spans; len(rest) > 0; {
		n, high := 1, rest[0].high
		for ; n < len(rest) && rest[n].low < high; n++ {
			high = max(high, rest[n].high)
		}
		if n > 1 {
			f.disjoint = f.disjoint[:0]
			if err := markCluster(updates, rest[:n]); err != nil {
				return err
			}
		}
		rest = rest[n:]
	}
	return nil
}

// markCluster handles spans that overlap in a chain.
func markCluster(updates []batch.Update, cluster []span) error {
	if !slices.ContainsFunc(cluster, func(s span) bool { return s.written }) {
		return nil
	}
	shared := slices.ContainsFunc(cluster, func(s span) bool { return s.update != cluster[0].update })
	for _, s := range cluster {
		u := &updates[s.update]
		u.Ordered = u.Ordered || shared
		if err := checkOwnOverlap(u); err != nil {
			return &batch.Error{Index: int(s.update), Cause: err}
		}
	}
	return nil
}

func checkOwnOverlap(u *batch.Update) error {
	for later, b := range u.Tensors[:batch.Counter] {
		for earlier, a := range u.Tensors[:later] {
			if a == nil || b == nil {
				continue
			}
			x, y := spanOf(a), spanOf(b)
			switch {
			case a.Device == batch.Metal && a.Base != b.Base, x.high <= y.low || y.high <= x.low:
			case batch.Role(later) == batch.Grad && u.Indices == nil && x == y && a.Type == b.Type && a.SameLayout(b):
				// A weight that is its own gradient is read before it is written, element by element.
			case x.low == y.low || a.Dense() && b.Dense():
				return fmt.Errorf("%s and %s share memory", u.Name(batch.Role(earlier)), u.Name(batch.Role(later)))
			default: // interleaved, most likely without touching
				u.Serial = true
			}
		}
	}
	return nil
}
