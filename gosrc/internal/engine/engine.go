// Package engine checks a whole call before anything is written, then hands it to the CPU or the GPU.
package engine

import (
	"errors"
	"fmt"
	"math"
	"runtime/debug"
	"slices"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/cpu"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/rng"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/shared"
)

// GPU is the Metal back end. Callers supply it, so that programs without one do not link it.
type GPU struct {
	Check      func(*batch.Param) error
	Step       func([]batch.Update) error
	SumSquares func([]*batch.Tensor) (float64, error)
	Fill       func(*batch.Tensor, *rng.Draw) error
}

// Engine runs calls. The zero value uses every core and refuses tensors on Metal.
//
// A *batch.Error or a *rule.RangeError means that nothing was written.
type Engine struct {
	Threads cpu.Threads
	GPU     *GPU
}

// Step advances every parameter of the batch, with its counter and scalars, and stores the batch's results.
func (e Engine) Step(b *batch.Batch) (err error) {
	defer cpu.Recover(debug.SetPanicOnFault(true), &err)
	b.Norm, b.Skipped = 0, false
	p := plans.Get().(*plan)
	defer p.release()
	if err := e.validate(b, p); err != nil || b.CheckOnly {
		return err
	}
	gradScale := b.GradScale
	if b.MaxNorm > 0 {
		if gradScale, err = e.clip(b, p); err != nil || b.Skipped {
			return err
		}
	}
	defer p.rewind() // also after a fault
	p.advance(b.Seed, gradScale)
	if err = e.run(p.updates); err == nil {
		p.commit()
	}
	return err
}

func (e Engine) validate(b *batch.Batch, p *plan) error {
	switch {
	case !(math.Abs(b.GradScale) <= math.MaxFloat32):
		return &rule.RangeError{Name: "the gradient scale", Value: b.GradScale, Want: "finite"}
	case !(b.MaxNorm >= 0):
		return &rule.RangeError{Name: "max_norm", Value: b.MaxNorm, Want: "at least 0"}
	case b.OtherSquares < 0: // NaN is the sum of a gradient that has one, and skips the step
		return &rule.RangeError{Name: "other_squares", Value: b.OtherSquares, Want: "at least 0"}
	}
	var checked *rule.Hyper
	for i := range b.Params {
		prefetchCounter(b.Params[i:])
		param := &b.Params[i]
		if param.Hyper == nil {
			return &batch.Error{Index: i, Cause: errors.New("its hyperparameters are missing")}
		}
		if param.Hyper != checked {
			if err := param.Hyper.Validate(); err != nil {
				return err
			}
			checked = param.Hyper
		}
		if err := checkPlace(param); err != nil {
			return err
		}
		if err := e.checkParam(param); err != nil {
			return &batch.Error{Index: i, Cause: err}
		}
		p.updates = append(p.updates, batch.Update{Param: param})
	}
	if err := p.aliases.mark(p.updates); err != nil {
		return err
	}
	return e.sortLookups(p)
}

// clip takes the norm of the gradients, and returns the scale that also clips them.
func (e Engine) clip(b *batch.Batch, p *plan) (gradScale float64, err error) {
	for i := range b.Params {
		if param := &b.Params[i]; param.Indices == nil {
			p.grads = append(p.grads, param.Tensors[batch.Grad])
		}
	}
	sum, err := e.sumSquares(p.grads)
	if err != nil {
		return 0, err
	}
	sparse, err := e.sparseSquares(p)
	if err != nil {
		return 0, err
	}
	// The conversion stops arm64 fusing the product into ClipFactor's addition.
	b.Norm = float64(math.Sqrt(sum+sparse+b.OtherSquares) * math.Abs(b.GradScale))
	b.Skipped = !(b.Norm <= math.MaxFloat64)
	return b.GradScale * shared.ClipFactor(b.Norm, b.MaxNorm), nil
}

// run starts with the GPU, which can fail, so that a failure leaves the CPU's parameters as they were.
func (e Engine) run(updates []batch.Update) error {
	onCPU, onGPU := byDevice(updates, func(u *batch.Update) batch.Device { return u.Tensors[batch.Weight].Device })
	if len(onGPU) > 0 {
		if err := e.GPU.Step(onGPU); err != nil || len(onCPU) == 0 {
			return err
		}
	}
	return cpu.Step(onCPU, e.Threads)
}

// SumSquares adds up the squares of all elements.
func (e Engine) SumSquares(tensors []*batch.Tensor) (sum float64, err error) {
	defer cpu.Recover(debug.SetPanicOnFault(true), &err)
	for i, t := range tensors {
		if err := e.checkFloats(t); err != nil {
			return 0, &batch.Error{Index: i, Cause: fmt.Errorf("the gradient %w", err)}
		}
	}
	return e.sumSquares(tensors)
}

func (e Engine) sumSquares(tensors []*batch.Tensor) (sum float64, err error) {
	onCPU, onGPU := byDevice(tensors, func(t **batch.Tensor) batch.Device { return (*t).Device })
	if len(onGPU) > 0 {
		if sum, err = e.GPU.SumSquares(onGPU); err != nil {
			if refusal, ok := errors.AsType[*batch.Error](err); ok {
				refusal.Index = slices.Index(tensors, onGPU[refusal.Index])
			}
			return 0, err
		}
	}
	rest, err := cpu.SumSquares(onCPU, e.Threads)
	return sum + rest, err
}

// Fill draws random values into a tensor.
func (e Engine) Fill(out *batch.Tensor, draw *rng.Draw) (err error) {
	defer cpu.Recover(debug.SetPanicOnFault(true), &err)
	if err := draw.Validate(); err != nil {
		return err
	}
	switch err = e.checkFloats(out); {
	case err != nil:
	case out.Type == dtype.Float64:
		err = errors.New("is float64, but must be float32, float16 or bfloat16")
	case out.Len == 0:
		return nil
	case out.Repeats():
		err = batch.ErrRepeats
	case out.Device == batch.Metal:
		return e.GPU.Fill(out, draw)
	default:
		if !out.Distinct() {
			e.Threads.Count = 1
		}
		return cpu.Fill(out, draw, e.Threads)
	}
	return &batch.Error{Cause: fmt.Errorf("out %w", err)}
}

// Zero clears new state, each part on the thread that will step it if the list is in the order of the step's weights.
func (e Engine) Zero(tensors []*batch.Tensor) (err error) {
	defer cpu.Recover(debug.SetPanicOnFault(true), &err)
	for i, t := range tensors {
		if err = t.Measure(); err == nil && (t.Device != batch.CPU || !t.Dense()) {
			err = errors.New("must be on the CPU, without gaps between its elements")
		}
		if err != nil {
			return &batch.Error{Index: i, Cause: fmt.Errorf("the new state %w", err)}
		}
	}
	return cpu.Zero(tensors, e.Threads)
}

// byDevice splits a list, reusing its memory for the part on the CPU only when that is all of it.
func byDevice[T any](all []T, device func(*T) batch.Device) (onCPU, onGPU []T) {
	for i := range all {
		if device(&all[i]) == batch.Metal {
			onGPU = append(onGPU, all[i])
		}
	}
	if len(onGPU) == 0 {
		return all, nil
	}
	for i := range all {
		if device(&all[i]) == batch.CPU {
			onCPU = append(onCPU, all[i])
		}
	}
	return onCPU, onGPU
}
