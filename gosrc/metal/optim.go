package metal

import (
	"runtime"

	"goptim/gosrc/internal/config"
	"goptim/gosrc/internal/metal"
	"goptim/gosrc/internal/optimizer"
	"goptim/gosrc/optim"
)

// Optimizer is optim.Optimizer with its state on the GPU. It takes that package's options and returns its
// errors. A step uses one CPU thread, whatever WithThreads allows. One goroutine may use it at a time.
type Optimizer optimizer.Optimizer

func (o *Optimizer) core() *optimizer.Optimizer { return (*optimizer.Optimizer)(o) }

var device = &optimizer.Device{GPU: onGPU.GPU, Allocate: allocate, Locate: locate}

// allocate returns a buffer that the garbage collector releases, unless it is freed first.
func allocate(length int) (*optimizer.Memory, error) {
	buffer, err := metal.NewBuffer(bytesFor(length))
	if err != nil {
		return nil, err
	}
	memory := &optimizer.Memory{Values: metal.View[float32](buffer)[:length], Whole: *vector(length)}
	memory.Whole.Base, memory.Whole.Bytes = buffer.ID, int64(len(buffer.Bytes))
	cleanup := runtime.AddCleanup(memory, (*metal.Buffer).Release, buffer)
	memory.Free = func() {
		cleanup.Stop()
		buffer.Release()
		runtime.KeepAlive(memory) // Stop works only on an object that is still reachable
	}
	return memory, nil
}

// New is optim.New on the GPU.
func New(rule string, lr float64, options ...optim.Option) (*Optimizer, error) {
	o, err := optimizer.New(device, rule, lr, options)
	if err == nil {
		err = metal.Probe()
	}
	if err != nil {
		return nil, err
	}
	return (*Optimizer)(o), nil
}

// NewAdamW is optim.NewAdamW on the GPU.
func NewAdamW(lr float64, options ...optim.Option) (*Optimizer, error) {
	return NewAdam(lr, config.AsAdamW(options)...)
}

// NewAdam is optim.NewAdam on the GPU.
func NewAdam(lr float64, options ...optim.Option) (*Optimizer, error) {
	return New("adam", lr, options...)
}

// NewAdamax is optim.NewAdamax on the GPU.
func NewAdamax(lr float64, options ...optim.Option) (*Optimizer, error) {
	return New("adamax", lr, options...)
}

// Step updates each params[i] in place from grads[i], in one command buffer, and one more for clipping. A nil
// gradient skips its parameter, and the list may grow. After any error but a *DeviceError, nothing has changed.
func (o *Optimizer) Step(params, grads [][]float32) error {
	shared.RLock()
	defer shared.RUnlock()
	return o.core().Step(params, grads)
}

// Eval is optim.Optimizer.Eval on the GPU.
func (o *Optimizer) Eval(params [][]float32) error { return o.switchTo(params, false) }

// Train reverses Eval.
func (o *Optimizer) Train(params [][]float32) error { return o.switchTo(params, true) }

func (o *Optimizer) switchTo(params [][]float32, train bool) error {
	shared.RLock()
	defer shared.RUnlock()
	return o.core().Switch(params, train)
}

// Reset forgets every parameter, and frees its state now rather than when the optimizer is collected.
func (o *Optimizer) Reset() { o.core().Reset() }

// LR is the learning rate.
func (o *Optimizer) LR() float64 { return o.core().LR() }

// SetLR sets the learning rate of later steps, which compiles nothing.
func (o *Optimizer) SetLR(lr float64) error { return o.core().SetLR(lr) }

// GradNorm is the norm of the last step's gradients before clipping, or 0 without WithMaxGradNorm.
func (o *Optimizer) GradNorm() float64 { return o.core().GradNorm() }

// SkippedSteps counts the steps that changed nothing, because WithMaxGradNorm found a norm that was not finite.
func (o *Optimizer) SkippedSteps() int64 { return o.core().SkippedSteps() }

// MarshalBinary saves the optimizer in package optim's format.
func (o *Optimizer) MarshalBinary() ([]byte, error) { return o.core().Save() }

// UnmarshalBinary loads what either package saved. After an error nothing has changed.
func (o *Optimizer) UnmarshalBinary(data []byte) error { return o.core().Load(device, data) }

// MarshalJSON is MarshalBinary as a base64 string. Its receiver is a value, so that a copy is saved too.
func (o Optimizer) MarshalJSON() ([]byte, error) { return o.core().SaveJSON() }

// UnmarshalJSON reverses MarshalJSON, as UnmarshalBinary does.
func (o *Optimizer) UnmarshalJSON(text []byte) error { return o.core().LoadJSON(device, text) }
