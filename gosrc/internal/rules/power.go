package rules

import "math"

// power is x to the y, with the same bits on every machine. For a fractional y, math.Pow calls Exp, whose last bit
// depends on the processor.
func power(x, y float64) float64 {
	whole, fraction := math.Modf(y)
	if fraction == 0 || !(x > 0) || math.IsInf(x, 0) || math.IsInf(y, 0) {
		return math.Pow(x, y)
	}
	// x^fraction is 2^(exponent*fraction) * mantissa^fraction, and only whole powers of 2 are exact.
	mantissa, exponent := math.Frexp(x)
	twos, rest := math.Modf(float64(float64(exponent) * fraction))
	small := float64(rest*math.Ln2) + float64(fraction*logNearOne(mantissa))
	return math.Pow(x, whole) * math.Ldexp(expNearZero(small), int(twos))
}

// logNearOne takes an x in [1/2, 1), and sums the series of 2 atanh((x - 1) / (x + 1)).
func logNearOne(x float64) float64 {
	ratio := (x - 1) / (x + 1)
	sum := 0.0
	for odd := 37.0; odd >= 1; odd -= 2 {
		sum = float64(sum*ratio*ratio) + 1/odd
	}
	return 2 * ratio * sum
}

// expNearZero takes an x of at most 2 ln 2 in size, and sums its Taylor series.
func expNearZero(x float64) float64 {
	sum := 1.0
	for term := 22.0; term >= 1; term-- {
		sum = 1 + sum*x/term
	}
	return sum
}
