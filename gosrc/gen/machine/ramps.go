package machine

import "slices"

// Ramps are the values of a kernel that rise by a constant from lane to lane. Each keeps a register.
type Ramps []Ramp

// Ramp is one such value, as the first of the loop's unrolled copies sees it.
type Ramp struct {
	Slope uint32
	Start *Instr // in the first lane; an invariant
	Value *Instr
}

// Find returns a ramp's carried value, which carry makes on the first use.
func (r *Ramps) Find(slope uint32, start *Instr, carry func() *Instr) *Instr {
	i := slices.IndexFunc(*r, func(other Ramp) bool { return other.Slope == slope && other.Start == start })
	if i < 0 {
		i, *r = len(*r), append(*r, Ramp{Slope: slope, Start: start, Value: carry()})
	}
	return (*r)[i].Value
}
