package formula

import (
	"slices"

	"goptim/gosrc/gen/ir"
	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/format"
	"goptim/gosrc/internal/rule"
)

const highHalf = 0xffff0000

// pairs reports whether every tensor of the update is bfloat16.
func (u *update) pairs() bool {
	return !slices.ContainsFunc(u.written, func(o operand) bool { return o.Type != dtype.BFloat16 || u.compensates(o) })
}

// buildPaired holds two elements in a lane, which a shift and a mask take apart, so nothing crosses lanes.
// Every NaN here comes from a bfloat16 or is the default one, and needs no QuietNaN.
func (u *update) buildPaired() {
	u.Paired, u.Unroll = true, 1
	pairs := func(role batch.Role) ir.Stream { return ir.Stream{Index: int(role), Size: 4, Far: true} }
	var even, odd rule.Element
	split := func(role batch.Role, low, high *ir.F) {
		pair := pairs(role).Uint()
		*low, *high = pair.Shl(16).Float(), pair.And(ir.Int(highHalf)).Float()
	}
	split(batch.Grad, &even.Grad, &odd.Grad)
	for _, o := range u.written {
		split(o.role, o.in(&even), o.in(&odd))
	}
	even, odd = u.apply(even), u.apply(odd)

	evenHash, oddHash := format.HashAt(u.Kernel, ir.Ramp(2), 0), format.HashAt(u.Kernel, ir.Ramp(2), 1)
	for _, o := range u.written {
		round := func(e *rule.Element, hash ir.U) ir.U {
			if !o.Dithers(o.role, u.mix.Rounding) {
				return format.RoundBFloat(*o.in(e), o.role.Quantity(u.rule), nil)
			}
			noise := format.Noise(hash, ir.Int(o.role.Salt(u.rule)))
			return format.RoundBFloat(*o.in(e), o.role.Quantity(u.rule), &noise)
		}
		ir.Store(u.Kernel, pairs(o.role), round(&even, evenHash).Shr(16).Or(round(&odd, oddHash).And(ir.Int(highHalf))))
	}
}
