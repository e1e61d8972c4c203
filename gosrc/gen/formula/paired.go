package formula

import (
	"slices"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/format"
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rule"
)

const highHalf = 0xffff0000

// pairs reports whether every tensor of the update is bfloat16.
func (u *update) pairs() bool {
	return !slices.ContainsFunc(u.written, func(o operand) bool { return o.Type != dtype.BFloat16 })
}

func pairsOf(role batch.Role) ir.Stream { return ir.Stream{Index: int(role), Size: 4, Far: true} }

// buildPaired holds two elements in a lane, which a shift and a mask take apart, so nothing crosses lanes.
// Every NaN here comes from a bfloat16 or is the default one, and needs no QuietNaN.
func (u *update) buildPaired() {
	u.Paired, u.Unroll = true, 1
	var even, odd rule.Element
	split := func(role batch.Role, low, high *ir.F) {
		pair := pairsOf(role).Uint()
		*low, *high = pair.Shl(16).Float(), pair.And(ir.Int(highHalf)).Float()
	}
	split(batch.Grad, &even.Grad, &odd.Grad)
	for _, o := range u.written {
		split(o.role, o.in(&even), o.in(&odd))
		if u.compensates(o) {
			residuals := pairsOf(batch.Residual).Uint()
			even.Weight = format.JoinBFloat(even.Weight, residuals.Shl(16).Sar(16))
			odd.Weight = format.JoinBFloat(odd.Weight, residuals.Sar(16))
		}
	}
	even, odd = u.apply(even), u.apply(odd)

	spread := format.SpreadRamp(u.Kernel, 2)
	evenHash, oddHash := format.Hash(spread, even.Grad), format.Hash(spread.Add(format.Spread(u.Word("Stride"))), odd.Grad)
	for _, o := range u.written {
		if u.compensates(o) {
			u.splitPair(even.Weight, odd.Weight)
			continue
		}
		round := func(e *rule.Element, hash ir.U) ir.U {
			if !o.Dithers(o.role, u.mix.Rounding) {
				return format.RoundBFloat(*o.in(e), u.roundsAs(o), nil)
			}
			noise := format.Noise(hash, *o.in(e), ir.Int(o.role.Salt(u.rule)))
			return format.RoundBFloat(*o.in(e), u.roundsAs(o), &noise)
		}
		ir.Store(u.Kernel, pairsOf(o.role), round(&even, evenHash).HighHalves(round(&odd, oddHash)))
	}
}

func (u *update) splitPair(even, odd ir.F) {
	evenWeight, evenResidual := format.SplitShortBFloat(even)
	oddWeight, oddResidual := format.SplitShortBFloat(odd)
	ir.Store(u.Kernel, pairsOf(batch.Weight), evenWeight.Shr(16).Or(oddWeight))
	saturated := func(residual ir.U) ir.U { return residual.Min(ir.Int(1<<15 - 1)) }
	ir.Store(u.Kernel, pairsOf(batch.Residual), saturated(evenResidual).And(ir.Int(0xffff)).Or(saturated(oddResidual).Shl(16)))
}
