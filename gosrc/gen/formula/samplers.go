package formula

import (
	"math"

	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rng"
)

// Scalars finds a field of rng.Scalars by name.
type Scalars func(name string) ir.F

// Sampler is one transform of random words into values.
type Sampler struct {
	Transform rng.Transform
	Name      string // of the constant in package rng
	// values turns the words of one counter into Transform.Runs() values, which may have overflowed.
	values func(words [4]ir.U, c Scalars) []ir.F
}

// Samplers lists every transform.
var Samplers = []Sampler{
	{rng.UnitInterval, "UnitInterval", fromEachWord(unitInterval)},
	{rng.BoxMuller, "BoxMuller", fromEachPair(boxMuller)},
	{rng.Inversion, "Inversion", fromEachWord(inversion)},
	{rng.ChambersMallowsStuck, "ChambersMallowsStuck", fromEachPair(chambersMallowsStuck)},
}

// Values returns one value for each run of a group, from the counter that lies a distance past the one in
// the kernel's arguments, which are an rng.Scalars. Rounded to nearest, they are in range in the output's type.
func (s Sampler) Values(k *ir.Kernel, distance ir.U) []ir.F {
	counter := [4]ir.U{distance.Add(k.Word("Counter0")), k.Word("Counter1"), k.Word("Counter2"), k.Word("Counter3")}
	values := s.values(philox(counter, k.Word("Key0"), k.Word("Key1")), k.Scalar)
	for run, x := range values {
		values[run] = k.Scalar("Highest").Min(k.Scalar("Lowest").Max(x))
	}
	return values
}

// SamplerKernels lists the random samplers. Each takes one counter per lane and writes one stream per run.
func SamplerKernels() []*ir.Kernel {
	var kernels []*ir.Kernel
	for _, s := range Samplers {
		k := ir.New[rng.Scalars]("Sample"+s.Name, "Sample[rng."+s.Name+"]", "draws float32 values from consecutive counters")
		for run, x := range s.Values(k, ir.Lane()) {
			ir.Store(k, ir.Stream{Index: run, Size: 4}, x)
		}
		kernels = append(kernels, k)
	}
	return kernels
}

// philox is rng.Philox.
func philox(counter [4]ir.U, key0, key1 ir.U) [4]ir.U {
	for round := range uint32(rng.PhiloxRounds) {
		high0, low0 := counter[0].MulWide(ir.Int(rng.PhiloxMultiplier0))
		third := high0.Xor(counter[3].Xor(key1.Add(ir.Int(round * rng.PhiloxKeyStep1))))
		high1, low1 := counter[2].MulWide(ir.Int(rng.PhiloxMultiplier1))
		first := high1.Xor(counter[1].Xor(key0.Add(ir.Int(round * rng.PhiloxKeyStep0))))
		counter = [4]ir.U{first, low1, third, low0}
	}
	return counter
}

func fromEachWord(value func(ir.U, Scalars) ir.F) func([4]ir.U, Scalars) []ir.F {
	return func(w [4]ir.U, c Scalars) []ir.F {
		return ir.Interleave(4, func(i int) []ir.F { return []ir.F{value(w[i], c)} })
	}
}

func fromEachPair(values func(a, b ir.U, c Scalars) []ir.F) func([4]ir.U, Scalars) []ir.F {
	return func(w [4]ir.U, c Scalars) []ir.F {
		return ir.Interleave(2, func(i int) []ir.F { return values(w[2*i], w[2*i+1], c) })
	}
}

// fromNearerEnd takes a word as u = (word + 1/2) / 2^32 and returns u, or u - 1 past one half. Both ends of
// the unit interval then have all 32 bits, where a float32 u would have 24 near 1.
func fromNearerEnd(word ir.U) ir.F { return word.Convert().Add(ir.Num(0.5)).Mul(ir.Num(0x1p-32)) }

// log2Uniform is log2 of (word + 1/2) / 2^32, from -33 to just under 0.
func log2Uniform(word ir.U) ir.F {
	offset := fromNearerEnd(word)
	exponent, fraction := splitExponent(offset.Add(word.Sar(31).And(ir.Num(1).Bits()).Float()))
	return log2Parts(exponent, ir.If(exponent.Equal(ir.Int(0)), offset, fraction))
}

func unitInterval(word ir.U, _ Scalars) ir.F {
	return word.Shr(1).Convert().Add(ir.Num(1)).Mul(ir.Num(0x1p-31))
}

func inversion(word ir.U, c Scalars) ir.F { return log2Uniform(word).Mul(c("Scale")) }

// boxMuller takes its angle from a half circle, and the sign of the cosine from the bit that is left.
func boxMuller(radiusWord, angleWord ir.U, c Scalars) []ir.F {
	radius := log2(unitInterval(radiusWord, c)).Mul(ir.Num(-2 * math.Ln2)).Sqrt()
	sin, cos := sinCosPi(angleWord.Convert().Mul(ir.Num(0x1p-32)))
	cos = cos.Bits().Xor(angleWord.Shl(31)).Float()
	place := func(x ir.F) ir.F { return x.Mul(radius).Mul(c("Scale")).Add(c("Loc")) }
	return []ir.F{place(cos), place(sin)}
}

// chambersMallowsStuck evaluates the formula that rng.Stable derives.
func chambersMallowsStuck(angleWord, exponentialWord ir.U, c Scalars) []ir.F {
	w := log2Uniform(exponentialWord).Mul(ir.Num(-math.Ln2))
	t := fromNearerEnd(angleWord).Abs()
	side := func(name string) ir.F { return ir.If(angleWord.Less(ir.Int(0)), c("Right"+name), c("Left"+name)) }
	sin := sinPi(t)

	skewed := t.Mul(c("Epsilon"))
	base := sinPiWide(skewed.Add(side("BasePhase")).Abs()).Mul(side("BaseGain")).Div(w.Mul(sin))
	const pastEveryFloat = 2048
	logPower := log2(base).Mul(c("Power"))
	exponent, fraction := exp2Parts(ir.Num(pastEveryFloat).Min(ir.Num(-pastEveryFloat).Max(logPower)))

	half := skewed.Mul(ir.Num(0.5))
	shift := cosPi(t.Sub(half)).Mul(sinPi(half)).Mul(c("Zeta"))
	factor := sinPiWide(t.Mul(c("Alpha")).Sub(side("Phase"))).Mul(side("Gain")).Sub(shift.Add(shift)).Div(sin)

	// factor * D + Zeta * (D - 1), over 2^exponent. Wherever the clamp acts, Zeta is 0.
	excess := ir.Num(1).Sub(powerOfTwo(ir.Int(0).Sub(clampSigned(exponent, 64)))).Add(fraction)
	x := factor.Mul(fraction).Add(factor).Add(excess.Mul(c("Zeta"))).Mul(c("Scale"))
	return []ir.F{ldexp(x, exponent.Add(c("ScaleExponent").Trunc())).Add(c("Loc"))}
}
