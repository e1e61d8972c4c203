package formula

import (
	"math"
	"slices"

	"goptim/gosrc/internal/ir"
)

// The elementary functions of the samplers. Each polynomial is a minimax fit whose relative error, under
// 3e-8, is less than float32's rounding.

const mantissaBits = 23

// polynomial takes its coefficients from the constant term up.
func polynomial(x ir.F, coefficients ...float32) ir.F {
	last := len(coefficients) - 1
	sum := ir.Num(coefficients[last])
	for _, c := range slices.Backward(coefficients[:last]) {
		sum = sum.Mul(x).Add(ir.Num(c))
	}
	return sum
}

// sinPi is sin(pi t), for t in [-1/2, 1/2].
func sinPi(t ir.F) ir.F {
	return polynomial(t.Mul(t), 3.1415927, -5.1677203, 2.550259, -0.599367, 0.07969464).Mul(t)
}

// sinPiWide is sin(pi t), for t in [-1/2, 3/2].
func sinPiWide(t ir.F) ir.F { return sinPi(t.Min(ir.Num(1).Sub(t))) }

// cosPi is cos(pi t), for t in [0, 1].
func cosPi(t ir.F) ir.F { return sinPi(ir.Num(0.5).Sub(t)) }

// sinCosPi is sin(pi t) and cos(pi t), for t in [-1/2, 1/2], from one short polynomial for the half angle.
// The cosine's error is absolute: near its zeros it is less precise than cosPi.
func sinCosPi(t ir.F) (sin, cos ir.F) {
	half := polynomial(t.Mul(t), 2.2214415, -0.9135331, 0.11271256, -0.006579458).Mul(t) // sqrt(2) sin(pi t / 2)
	versine := half.Mul(half)
	return ir.Num(2).Sub(versine).Sqrt().Mul(half), ir.Num(1).Sub(versine)
}

// splitExponent writes a positive normal x as 2^exponent * (1 + fraction), with 1 + fraction within a factor of
// sqrt(2) of 1.
func splitExponent(x ir.F) (exponent ir.U, fraction ir.F) {
	lowest := ir.Num(math.Sqrt2 / 2).Bits()
	above := x.Bits().Sub(lowest)
	return above.Sar(mantissaBits), above.And(ir.Int(1<<mantissaBits - 1)).Add(lowest).Float().Sub(ir.Num(1))
}

// log2Parts is the base-2 logarithm of what splitExponent took apart, from the series of atanh.
func log2Parts(exponent ir.U, fraction ir.F) ir.F {
	s := fraction.Div(fraction.Add(ir.Num(2)))
	return polynomial(s.Mul(s), 2.88539, 0.9618218, 0.5746041, 0.47997206).Mul(s).Add(exponent.Convert())
}

// log2 is the base-2 logarithm of a positive normal x.
func log2(x ir.F) ir.F { return log2Parts(splitExponent(x)) }

// exp2Parts writes 2^x as 2^exponent * (1 + fraction), for |x| under 2^22. A small fraction keeps its precision.
func exp2Parts(x ir.F) (exponent ir.U, fraction ir.F) {
	// Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
	rounder := ir.Num(0x1.8p23)
	rounded := x.Add(rounder)
	f := x.Sub(rounded.Sub(rounder))
	fraction = polynomial(f, 0.6931472, 0.24022649, 0.055503674, 0.00961831, 0.0013387384, 0.00015382533).Mul(f)
	return rounded.Bits().Sub(rounder.Bits()), fraction
}

// powerOfTwo is 2^exponent, for a signed exponent in [-126, 127].
func powerOfTwo(exponent ir.U) ir.F { return exponent.Add(ir.Int(127)).Shl(mantissaBits).Float() }

func clampSigned(x ir.U, limit uint32) ir.U { return x.Max(ir.Int(-limit)).Min(ir.Int(limit)) }

// ldexp is x * 2^exponent for a signed exponent, which it limits to +-252. It makes no NaN of a finite x.
func ldexp(x ir.F, exponent ir.U) ir.F {
	exponent = clampSigned(exponent, 2*126)
	half := exponent.Sar(1)
	return x.Mul(powerOfTwo(half)).Mul(powerOfTwo(exponent.Sub(half)))
}
