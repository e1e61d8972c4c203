// Package optimizer implements the optimizers of packages optim and metal, which document its methods.
// It knows a rule only by its declaration.
package optimizer

import (
	"errors"
	"runtime"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/config"
	"goptim/gosrc/internal/cpu"
	"goptim/gosrc/internal/engine"
)

// Optimizer owns the state of each parameter, which it knows by its index. A nil or zero one holds nothing.
type Optimizer struct {
	device     *Device
	config     *config.Config
	states     []*state // nil for a parameter that has had no gradient yet
	skipped    int64
	gradNorm   float64
	evaluating bool        // only for a rule with a Switch
	batch      batch.Batch // reused, so that a step makes no garbage for each parameter
}

// New returns an optimizer that has seen no parameter.
func New(device *Device, name string, lr float64, options []config.Option) (*Optimizer, error) {
	c, err := config.New(name, lr, options)
	if err != nil {
		return nil, err
	}
	return &Optimizer{device: device, config: c}, nil
}

func (o *Optimizer) isZero() bool { return o == nil || o.config == nil }

// Step updates the parameters that have a gradient.
func (o *Optimizer) Step(params, grads [][]float32) error {
	if o.isZero() {
		return ErrZeroOptimizer
	}
	if o.evaluating {
		return ErrEvaluating
	}
	if err := o.checkLengths(params, grads); err != nil {
		return err
	}
	var made []*state // kept only if the step is taken
	defer func() { freeAll(made) }()
	defer o.releaseSlices()
	for i, grad := range grads {
		if grad == nil {
			continue
		}
		s := o.stateOf(i)
		fresh := s == nil
		if fresh {
			var err error
			if s, err = newState(o.device, o.config.Hyper.Rule, len(grad)); err != nil {
				return err
			}
			made = append(made, s)
		}
		param := batch.Param{Tensors: s.tensors, Hyper: &o.config.Hyper, Position: uint32(i), Fresh: fresh}
		if err := o.add(&param, params[i], grad); err != nil {
			return err
		}
		if fresh {
			s.start(&o.config.Hyper, params[i])
		}
	}
	if err := o.run(o.config.MaxGradNorm); err != nil {
		return err
	}
	o.gradNorm = o.batch.Norm
	if o.batch.Skipped {
		o.skipped++
		return nil
	}
	o.keep(made, len(params))
	made = nil
	if advance := o.config.Hyper.Rule.Advance; advance != nil {
		advance(&o.config.Hyper)
	}
	return nil
}

func (o *Optimizer) stateOf(index int) *state {
	if index < len(o.states) {
		return o.states[index]
	}
	return nil
}

func (o *Optimizer) checkLengths(params, grads [][]float32) error {
	switch {
	case len(grads) != len(params):
		return &LengthError{Name: "grads", Index: -1, Len: len(grads), Want: len(params)}
	case len(params) < len(o.states):
		return &LengthError{Name: "params", Index: -1, Len: len(params), Want: len(o.states)}
	}
	for i, grad := range grads {
		switch s := o.stateOf(i); {
		case grad == nil:
		case s != nil && len(params[i]) != s.length:
			return &LengthError{Name: "params", Index: i, Len: len(params[i]), Want: s.length}
		case len(grad) != len(params[i]):
			return &LengthError{Name: "grads", Index: i, Len: len(grad), Want: len(params[i])}
		}
	}
	return nil
}

// add puts a parameter in the batch, and points it at the caller's slices.
func (o *Optimizer) add(p *batch.Param, weights, grad []float32) error {
	o.batch.Params = append(o.batch.Params, *p)
	for role, slice := range [...][]float32{batch.Weight: weights, batch.Grad: grad} {
		if err := o.device.Locate(p.Tensors[role], slice); err != nil {
			return &batch.Error{Index: int(p.Position), Cause: err}
		}
	}
	return nil
}

// run hands the batch to the engine.
func (o *Optimizer) run(maxNorm float64) error {
	o.batch = batch.Batch{Params: o.batch.Params, GradScale: 1, MaxNorm: maxNorm}
	threads := cpu.Threads{Count: min(o.config.Threads, runtime.GOMAXPROCS(0))}
	err := engine.Engine{Threads: threads, GPU: o.device.GPU}.Step(&o.batch)
	if bad, ok := errors.AsType[*batch.Error](err); ok {
		bad.Index = int(o.batch.Params[bad.Index].Position) // the batch lacks the skipped parameters
	}
	return err
}

// keep files the states that were made for the batch, which are in its order.
func (o *Optimizer) keep(made []*state, count int) {
	o.states = append(o.states, make([]*state, count-len(o.states))...)
	for i := range o.batch.Params {
		if p := &o.batch.Params[i]; p.Fresh {
			o.states[p.Position], made = made[0], made[1:]
		}
	}
}

// releaseSlices empties the batch, which lets the collector have the caller's slices.
func (o *Optimizer) releaseSlices() {
	for i := range o.batch.Params {
		tensors := &o.batch.Params[i].Tensors
		tensors[batch.Weight].Base, tensors[batch.Grad].Base = nil, nil
	}
	clear(o.batch.Params)
	o.batch.Params = o.batch.Params[:0]
}

// Reset forgets every parameter, and frees its state.
func (o *Optimizer) Reset() {
	if !o.isZero() {
		freeAll(o.states)
		rewind(&o.config.Hyper)
		*o = Optimizer{device: o.device, config: o.config}
	}
}

// LR is the learning rate.
func (o *Optimizer) LR() float64 {
	if o.isZero() {
		return 0
	}
	return o.config.Hyper.Value("lr")
}

// SetLR sets the learning rate of later steps.
func (o *Optimizer) SetLR(lr float64) error {
	if o.isZero() {
		return ErrZeroOptimizer
	}
	return o.config.SetLR(lr)
}

// GradNorm is the norm that the last step measured for clipping.
func (o *Optimizer) GradNorm() float64 {
	if o.isZero() {
		return 0
	}
	return o.gradNorm
}

// SkippedSteps counts the steps whose norm was not finite.
func (o *Optimizer) SkippedSteps() int64 {
	if o.isZero() {
		return 0
	}
	return o.skipped
}
