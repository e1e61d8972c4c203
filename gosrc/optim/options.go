package optim

import (
	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/config"
	"goptim/gosrc/internal/optimizer"
	"goptim/gosrc/internal/rule"
)

// Option changes one of an optimizer's defaults. Of two that set the same thing, the later wins.
// One that sets a hyperparameter that the rule lacks is a *RangeError.
type Option = config.Option

// With sets a hyperparameter by its name in Rule.Defaults, such as "momentum". A flag is 0 or 1.
func With(name string, value float64) Option { return func(c *config.Config) { c.Set(name, value) } }

func withFlag(name string, on bool) Option {
	if on {
		return With(name, 1)
	}
	return With(name, 0)
}

// WithBetas sets the decay rates of the two moments. Adam's are in [0, 1), and are 0.9 and 0.999 by default.
func WithBetas(beta1, beta2 float64) Option {
	return func(c *config.Config) {
		c.Set("beta1", beta1)
		c.Set("beta2", beta2)
	}
}

// WithEps sets what is added to the denominator. Adam's default is 1e-8.
func WithEps(eps float64) Option { return With("eps", eps) }

// WithWeightDecay sets the weight decay. The default is 0.01 for AdamW, and 0 for Adam and Adamax.
func WithWeightDecay(decay float64) Option { return With("weight_decay", decay) }

// WithAMSGrad makes Adam or AdamW divide by the largest second moment so far. Other rules refuse it.
func WithAMSGrad(on bool) Option { return func(c *config.Config) { c.AMSGrad = on } }

// WithMaximize makes steps go up the gradient.
func WithMaximize(on bool) Option { return withFlag("maximize", on) }

// WithBiasCorrection sets whether the moments are corrected for starting at zero. By default they are.
func WithBiasCorrection(on bool) Option { return withFlag("bias_correction", on) }

// WithMaxGradNorm clips the gradients of each step together to this L2 norm, without writing to them, and
// skips a step whose norm is not finite. The default, 0, means no clipping.
func WithMaxGradNorm(norm float64) Option { return func(c *config.Config) { c.MaxGradNorm = norm } }

// WithThreads sets the most threads that a step uses. The default, 0, means GOMAXPROCS.
func WithThreads(count int) Option { return func(c *config.Config) { c.Threads = count } }

type (
	// RuleError reports a name that is not among Rules. Its field is Name.
	RuleError = config.RuleError

	// RangeError reports a hyperparameter out of range. Its fields are Name, Value and Want.
	RangeError = rule.RangeError

	// LengthError reports a wrong length. Its fields are Name ("params" or "grads"), Index (-1 for the
	// list itself), Len and Want.
	LengthError = optimizer.LengthError

	// ParamError reports a parameter that partly overlaps its gradient. Its fields are Index and Cause.
	ParamError = batch.Error

	// LoadError reports saved bytes that are damaged, of a later version, or of another rule. Its field is Reason.
	LoadError = optimizer.LoadError
)

// ErrZeroOptimizer is what a nil or zero Optimizer returns.
var ErrZeroOptimizer = optimizer.ErrZeroOptimizer

// ErrEvaluating is what Step returns between Eval and Train.
var ErrEvaluating = optimizer.ErrEvaluating
