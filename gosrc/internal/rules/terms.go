package rules

// What several rules share.

import (
	"math"
	"slices"

	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rule"
)

// learningRate may be negative, as in torch's step: a schedule may overshoot zero.
func learningRate(byDefault float64) rule.Value {
	return rule.Value{Name: "lr", Default: byDefault, Range: rule.Finite}
}

func epsilon(byDefault float64) rule.Value {
	return rule.Value{Name: "eps", Default: byDefault, Range: rule.NotNegative}
}

var upToOne = rule.Range{High: 1, Want: "in [0, 1]"}

var (
	weightDecay = rule.Value{Name: "weight_decay", Range: rule.NotNegative}
	decoupled   = rule.Value{Name: "decoupled_weight_decay", Range: rule.Flag}
	maximize    = rule.Value{Name: "maximize", Range: rule.Flag}
)

// descent holds the coefficients that scale the gradient and decay the weight.
type descent[T any] struct {
	GradScale T // multiplies the gradient: loss scaling, clipping and the sign of maximize
	L2        T `rule:"rare"` // adds this much of the weight to the gradient
	Decay     T // multiplies the weight
}

// newDescent reads lr, weight_decay and maximize. Decoupled decay shrinks the weight itself, and the other
// kind joins the gradient.
func newDescent(s *rule.Step, decoupled bool) descent[float64] {
	d := descent[float64]{GradScale: s.GradScale, L2: s.Value("weight_decay"), Decay: 1}
	if s.Flag("maximize") {
		d.GradScale = -s.GradScale
	}
	if decoupled {
		d.L2, d.Decay = 0, 1-float64(s.Value("lr")*d.L2)
	}
	return d
}

// decayedGrad is the scaled gradient with the L2 penalty.
func decayedGrad(e rule.Element, c descent[ir.F]) ir.F {
	grad := e.Grad.Mul(c.GradScale)
	if c.L2.IsZero() {
		return grad
	}
	// Subtracting +0 changes no bit, whereas 0 times an infinite weight would reach the state as NaN.
	zero := ir.Num(0)
	return grad.Sub(ir.If(c.L2.Equal(zero), zero, e.Weight.Mul(zero.Sub(c.L2))))
}

// descend is the decayed weight less an update.
func descend(e rule.Element, c descent[ir.F], update ir.F) ir.F {
	return e.Weight.Mul(c.Decay).Sub(update)
}

// average moves a running mean toward x. gain is 1 - beta.
func average(mean, x, beta, gain ir.F) ir.F { return mean.Mul(beta).Add(x.Mul(gain)) }

// averageSquare moves a running mean toward the square of x.
func averageSquare(mean, x, beta, gain ir.F) ir.F { return mean.Mul(beta).Add(x.Mul(gain).Mul(x)) }

// interpolate is start + share * (end - start). Like torch.lerp it sets out from the nearer point, so both are exact.
func interpolate(start, end, share ir.F) ir.F {
	nearStart := share.Abs().Less(ir.Num(0.5))
	return ir.If(nearStart, start, end).Add(end.Sub(start).Mul(ir.If(nearStart, share, share.Sub(ir.Num(1)))))
}

// maximum is NaN if either value is, as torch.maximum is.
func maximum(a, b ir.F) ir.F { return ir.If(a.IsNaN(), a, a.Max(b)) }

// neverFlush suits a rule that has no eps to hide what flushing would change.
func neverFlush[Numbers any](*Numbers) bool { return false }

// ordinaryScales is what any flushing needs: a gradient scale that is not extreme, and a step size that is not
// zero, which promises untouched weights.
func ordinaryScales(gradScale, stepSize float64) bool {
	const smallestNormal = 0x1p-126
	return math.Abs(stepSize) >= smallestNormal && math.Abs(gradScale) >= smallestNormal && math.Abs(gradScale) <= 0x1p30
}

// hidesSubnormals reports whether an eps added to a root is large enough to hide the flushing of what is under it.
func hidesSubnormals(eps float64) bool { return eps >= 1e-12 }

// weightMixes have 16-bit weights beside float32 state or none, as the classes do by default.
var weightMixes = []rule.Mix{
	{Weights: dtype.BFloat16, State: dtype.Float32, Rounding: rule.Nearest},
	{Weights: dtype.Float16, State: dtype.Float32, Rounding: rule.Nearest},
	{Weights: dtype.BFloat16, State: dtype.Float32, Rounding: rule.Stochastic},
	{Weights: dtype.Float16, State: dtype.Float32, Rounding: rule.Stochastic},
}

// torchsMixes are those of a patched 16-bit step. Through the codecs, a short formula is slower than torch's.
var torchsMixes = []rule.Mix{
	{Weights: dtype.Float16, State: dtype.Float16, Rounding: rule.Cast},
	{Weights: dtype.BFloat16, State: dtype.BFloat16, Rounding: rule.Cast},
}

// narrowMixes are the 16-bit mixes that are common enough to fuse for a rule that many use.
var narrowMixes = slices.Concat(weightMixes, torchsMixes, []rule.Mix{
	{Weights: dtype.BFloat16, State: dtype.Float32, Rounding: rule.Compensated},
	{Weights: dtype.Float16, State: dtype.Float32, Rounding: rule.Compensated},
	{Weights: dtype.Float16, State: dtype.Float16, Rounding: rule.Nearest},
	{Weights: dtype.BFloat16, State: dtype.BFloat16, Rounding: rule.Nearest},
	{Weights: dtype.BFloat16, State: dtype.BFloat16, Rounding: rule.Stochastic},
	{Weights: dtype.BFloat16, State: dtype.BFloat16, Rounding: rule.Unbiased},
})

// int8Mix also serves 16-bit weights, which the codecs widen for it.
var int8Mix = rule.Mix{Weights: dtype.Float32, State: dtype.Int8, Rounding: rule.Nearest}
