package machine

import "slices"

// Ramps are the values of a kernel that rise evenly from lane to lane. Each keeps a register.
type Ramps struct {
	*Program
	Lanes int
	// These make a target's instructions. Counting is 0, 1, 2 and so on across the lanes.
	Counting func() *Instr
	Constant func(uint32) *Instr
	Times    func(a, b *Instr) *Instr
	Plus     func(a, b *Instr) Instr

	list []ramp
}

type ramp struct{ start, slope, carried *Instr }

// At is a ramp of two invariants, as one of the loop's unrolled copies sees it.
func (r *Ramps) At(start, slope *Instr, copyIndex int) *Instr {
	i := slices.IndexFunc(r.list, func(other ramp) bool { return other.start == start && other.slope == slope })
	if i < 0 {
		first := r.Emit(r.Plus(r.Times(r.Counting(), slope), start))
		i, r.list = len(r.list), append(r.list, ramp{start: start, slope: slope, carried: r.Carry(first)})
	}
	if copyIndex == 0 {
		return r.list[i].carried
	}
	return r.Emit(r.after(r.list[i], copyIndex))
}

// Advance ends an iteration of some copies.
func (r *Ramps) Advance(copies int) {
	for _, each := range r.list {
		r.Update(each.carried, r.after(each, copies))
	}
}

func (r *Ramps) after(each ramp, vectors int) Instr {
	return r.Plus(each.carried, r.Times(each.slope, r.Constant(uint32(vectors*r.Lanes))))
}
