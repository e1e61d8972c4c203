// Package optim provides AdamW, SGD, Lion and every other element-wise rule of goptim over float32 slices, in
// vector code on GOMAXPROCS threads. It needs no cgo.
//
// Defaults and formulas are those of torch.optim. A step gives the same bits on every CPU and thread count,
// and the same as goptim's Python and C interfaces.
package optim

import (
	"unsafe"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/config"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/optimizer"
)

// Optimizer owns the state and the step count of each parameter, which it knows by its index in the list.
// One goroutine may use it at a time.
type Optimizer optimizer.Optimizer

func (o *Optimizer) core() *optimizer.Optimizer { return (*optimizer.Optimizer)(o) }

var onCPU = &optimizer.Device{
	Allocate: func(length int) (*optimizer.Memory, error) {
		values := make([]float32, length)
		return &optimizer.Memory{Values: values, Whole: *batch.Slice(values, dtype.Float32), Free: func() {}}, nil
	},
	Locate: func(t *batch.Tensor, slice []float32) error {
		t.Base, t.Bytes = unsafe.Pointer(unsafe.SliceData(slice)), int64(len(slice)*dtype.Float32.Size())
		return nil
	},
}

// Rule describes an update rule that New takes.
type Rule struct {
	Name     string
	Doc      string             // one line
	Defaults map[string]float64 // of its hyperparameters, by the names that With takes
}

// Rules lists the update rules.
func Rules() []Rule {
	var all []Rule
	for _, r := range config.Rules() {
		defaults := map[string]float64{}
		for _, value := range r.Values {
			defaults[value.Name] = value.Default
		}
		all = append(all, Rule{Name: r.Name, Doc: r.Doc, Defaults: defaults})
	}
	return all
}

// New returns an optimizer for one of Rules, such as "lion", or else a *RuleError or a *RangeError.
func New(rule string, lr float64, options ...Option) (*Optimizer, error) {
	o, err := optimizer.New(onCPU, rule, lr, options)
	return (*Optimizer)(o), err
}

// NewAdamW returns Adam with decoupled weight decay (Loshchilov and Hutter, 2019), or a *RangeError.
func NewAdamW(lr float64, options ...Option) (*Optimizer, error) {
	return NewAdam(lr, config.AsAdamW(options)...)
}

// NewAdam returns Adam (Kingma and Ba, 2015), whose weight decay is an L2 penalty, or a *RangeError.
func NewAdam(lr float64, options ...Option) (*Optimizer, error) { return New("adam", lr, options...) }

// NewAdamax returns the variant of Adam that divides by an infinity norm, or a *RangeError.
func NewAdamax(lr float64, options ...Option) (*Optimizer, error) {
	return New("adamax", lr, options...)
}

// Step updates each params[i] in place from grads[i]. A nil gradient skips its parameter, whose step count
// stays as it is. The list may grow from one step to the next, and a new parameter starts at step 0.
//
// After a *LengthError or a *ParamError, nothing has changed.
func (o *Optimizer) Step(params, grads [][]float32) error { return o.core().Step(params, grads) }

// Eval gives params the values to evaluate and to save, for a rule that keeps an average apart from the
// weights that it trains, as schedule-free does. For any other rule it does nothing.
func (o *Optimizer) Eval(params [][]float32) error { return o.core().Switch(params, false) }

// Train reverses Eval. A new optimizer is already training.
func (o *Optimizer) Train(params [][]float32) error { return o.core().Switch(params, true) }

// Reset forgets every parameter's state, step count and length. The hyperparameters stay.
func (o *Optimizer) Reset() { o.core().Reset() }

// LR is the learning rate.
func (o *Optimizer) LR() float64 { return o.core().LR() }

// SetLR sets the learning rate of later steps. One that is negative or not finite is a *RangeError.
func (o *Optimizer) SetLR(lr float64) error { return o.core().SetLR(lr) }

// GradNorm is the norm of the last step's gradients before clipping, or 0 without WithMaxGradNorm.
func (o *Optimizer) GradNorm() float64 { return o.core().GradNorm() }

// SkippedSteps counts the steps that changed nothing, because WithMaxGradNorm found a norm that was not finite.
func (o *Optimizer) SkippedSteps() int64 { return o.core().SkippedSteps() }

// MarshalBinary saves the rule, the hyperparameters and all state, in a versioned format with a checksum.
// The weights are the caller's to save.
func (o *Optimizer) MarshalBinary() ([]byte, error) { return o.core().Save() }

// UnmarshalBinary replaces the hyperparameters and all state with those saved, on the CPU or on a GPU. The thread
// count stays. A zero Optimizer takes any rule, and another only its own. After a *LoadError nothing has changed.
func (o *Optimizer) UnmarshalBinary(data []byte) error { return o.core().Load(onCPU, data) }

// MarshalJSON is MarshalBinary as a base64 string. Its receiver is a value, so that a copy is saved too.
func (o Optimizer) MarshalJSON() ([]byte, error) { return o.core().SaveJSON() }

// UnmarshalJSON reverses MarshalJSON, as UnmarshalBinary does.
func (o *Optimizer) UnmarshalJSON(text []byte) error { return o.core().LoadJSON(onCPU, text) }
