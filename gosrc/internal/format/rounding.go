package format

import (
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/ir"
)

const (
	signBit          = 0x80000000
	highHalf         = 0xffff0000
	smallestHalf     = 0x1p-24
	smallestNormHalf = 0x1p-14
	quietNaN         = 0x7fc00000
)

func withSignOf(x, magnitude ir.F) ir.F {
	return magnitude.Bits().Or(x.Bits().And(ir.Int(signBit))).Float()
}

// keepPositive raises positive values to at least floor, so that the next update is not divided by eps alone.
func keepPositive(x, floor ir.F) ir.F {
	zero := ir.Num(0)
	return ir.If(x.Equal(zero), zero, floor.Max(x))
}

// RoundBFloat returns a word whose high half is x as a bfloat16: the nearest if noise is nil, else one of
// the two neighbours, by their distance. A NaN must have nothing in its low half: see QuietNaN.
func RoundBFloat(x ir.F, q dtype.Quantity, noise *ir.U) ir.U {
	if q == dtype.SecondMoment {
		x = keepPositive(x, ir.Int(1<<16).Float())
	}
	bits := x.Bits()
	if noise != nil {
		return bits.Add(noise.Shr(16))
	}
	return bits.Add(ir.Int(0x7fff)).Add(bits.Shr(16).And(ir.Int(1)))
}

// QuietNaN replaces any NaN with one that rounding cannot carry into the sign or down to infinity.
func QuietNaN(x ir.F) ir.F { return ir.If(x.IsNaN(), ir.Int(quietNaN).Float(), x) }

// RoundHalf rounds x to a float16: the nearest if noise is nil, else one of the two neighbours, by their distance.
func RoundHalf(x ir.F, q dtype.Quantity, noise *ir.U) ir.H {
	switch {
	case noise != nil && q == dtype.SecondMoment:
		return ditherHalf(keepPositive(x, ir.Num(smallestHalf)).Abs(), *noise).Half()
	case noise != nil:
		return withSignOf(x, ditherHalf(x.Abs(), *noise)).Half()
	case q == dtype.Plain:
		return x.Half()
	}
	// Among the subnormal halves, a moment changes by less than the spacing in a step. Rounded to nearest,
	// a second moment would stay too small for good, and a first moment would never decay to zero.
	tiny := x.Abs().Less(ir.Num(smallestNormHalf))
	units := ir.If(tiny, x, ir.Num(0)).Mul(ir.Num(1 / smallestHalf))
	whole := units.Trunc().Convert()
	if q == dtype.SecondMoment {
		whole = whole.Add(ir.If(whole.Less(units), ir.Num(1), ir.Num(0)))
	}
	return ir.If(tiny, whole.Mul(ir.Num(smallestHalf)), x).Half()
}

// ditherHalf moves a magnitude to a neighbouring float16 value, of which infinity is the last.
func ditherHalf(magnitude ir.F, noise ir.U) ir.F {
	magnitude = magnitude.Bits().Min(ir.Int(quietNaN)).Float() // so that no noise carries a NaN into the sign
	// Lifting subnormal halves into the first normal binade gives them the same 13 bits to drop.
	lift := ir.If(magnitude.Less(ir.Num(smallestNormHalf)), ir.Num(smallestNormHalf), ir.Num(0))
	return magnitude.Add(lift).Bits().Add(noise.Shr(19)).And(ir.Int(0xffffe000)).Float().Sub(lift)
}

// A residual is a signed 16-bit count of 1/65536ths of the weight's spacing. It stops short of half the
// spacing, so a weight that the user overwrites is still the nearest value to its master.
const largestResidual = 32767

// JoinBFloat rebuilds the float32 master of a bfloat16 weight.
func JoinBFloat(weight ir.F, residual ir.U) ir.F {
	master := weight.Bits().Add(residual).Float()
	// A stale residual under a weight since set to zero or infinity would make a NaN.
	return ir.If(master.IsNaN(), weight, master)
}

// SplitBFloat returns the nearest bfloat16 to master, in the low half of a word, and the residual, which the
// caller must store with saturation.
func SplitBFloat(master ir.F) (weight, residual ir.U) {
	weight, residual = SplitShortBFloat(QuietNaN(master))
	return weight.Shr(16), residual
}

// SplitShortBFloat is SplitBFloat for a master that needs no QuietNaN. It leaves the weight in the high half.
func SplitShortBFloat(master ir.F) (weight, residual ir.U) {
	rounded := RoundBFloat(master, dtype.Plain, nil).And(ir.Int(highHalf))
	return rounded, master.Bits().Sub(rounded).Max(ir.Int(1<<32 - largestResidual))
}

// residualUnit is the exponent field of 1/65536th of the spacing of halves around a float32, given as bits.
func residualUnit(bits ir.U) ir.U {
	binade := bits.And(ir.Int(0x7f800000)).Float().Max(ir.Num(smallestNormHalf)).Min(ir.Num(32768))
	return binade.Bits().Sub(ir.Int((10 + 16) << 23))
}

// JoinHalf rebuilds the float32 master of a float16 weight.
func JoinHalf(weight ir.F, residual ir.U) ir.F {
	// A master nearer to zero than a power of two lies in the binade below, where the spacing is half.
	towardZero := residual.Xor(weight.Bits()).Sar(31)
	unit := residualUnit(weight.Abs().Bits().Add(towardZero).Max(ir.Int(0)))
	return weight.Add(residual.Convert().Mul(unit.Float()))
}

// SplitHalf returns the nearest float16 to master, and the residual.
func SplitHalf(master ir.F) (weight ir.H, residual ir.U) {
	weight = master.Half()
	perUnit := ir.Int(254 << 23).Sub(residualUnit(master.Bits())).Float()
	const limit = largestResidual &^ 7 // float32 resolves only every eighth unit
	dropped := master.Sub(weight.Widen()).Mul(perUnit).Min(ir.Num(limit)).Max(ir.Num(-limit))
	// Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
	return weight, dropped.Add(ir.Num(0x1.8p23)).Bits().Sub(ir.Num(0x1.8p23).Bits())
}
