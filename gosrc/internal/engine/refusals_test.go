package engine_test

import (
	"bytes"
	"errors"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/engine"
	"goptim/gosrc/internal/rule"
)

type tensors = [batch.RoleCount]*batch.Tensor

// refusal spoils the middle parameter of three, and requires that the step fails and writes nothing.
func refusal(t *testing.T, m mix, spoil func(*batch.Batch, *batch.Param)) error {
	t.Helper()
	good := newSample(plain, 1, tame, 40)
	params := []*param{good.place(placement{}), newSample(m, 2, tame, 10, 20).place(placement{}), good.place(placement{})}
	everything := func() (all []byte) {
		for _, p := range params {
			all = append(all, bytes.Join(p.storages[:], nil)...)
		}
		return all
	}
	b := batchOf(params...)
	spoil(b, &b.Params[1])
	before := everything()
	err := engine.Engine{}.Step(b)
	require.Error(t, err)
	require.True(t, bytes.Equal(before, everything()), "written before: %v", err)
	return err
}

func assertBadTensor(t *testing.T, err error, words string) {
	t.Helper()
	if bad, ok := errors.AsType[*batch.Error](err); assert.True(t, ok, "%v is not a *batch.Error", err) {
		assert.Equal(t, 1, bad.Index, words)
		assert.ErrorContains(t, err, words)
	}
}

func TestABadTensorIsRefused(t *testing.T) {
	const w, g, m, v, counter = batch.Weight, batch.Grad, firstSlot, secondSlot, batch.Counter
	count := func(x float64) *batch.Tensor { return batch.Slice([]float64{x}, f64) }
	for words, spoil := range map[string]func(t *tensors){
		"the gradient has shape [20, 10], but the weight has shape [10, 20]": func(t *tensors) { t[g].Shape = []int64{20, 10} },

		"exp_avg has shape [200], but":        func(t *tensors) { t[m].Shape = []int64{200} },
		"exp_avg_sq has shape [10, 0], but":   func(t *tensors) { t[v].Shape[1] = 0 },
		"the weight has a negative size":      func(t *tensors) { t[w].Shape[0] = -1 },
		"the weight has a size, stride or":    func(t *tensors) { t[w].Shape = []int64{1 << 32, 1 << 32} },
		"has 1 strides for 2 dimensions":      func(t *tensors) { t[g].Strides = []int64{1} },
		"the weight is int8, but must be":     func(t *tensors) { t[w].Type = i8 },
		"the gradient is int32, but must be":  func(t *tensors) { t[g].Type = dtype.Int32 },
		"exp_avg is int16, but must be":       func(t *tensors) { t[m].Type = dtype.Int16 },
		"the gradient has unknown dtype 99":   func(t *tensors) { t[g].Type = 99 },
		"exp_avg is on unknown device -1":     func(t *tensors) { t[m].Device = -1 },
		"the weight is on Metal, which":       func(t *tensors) { t[w].Device = batch.Metal },
		"0 to 800 of a storage that holds 79": func(t *tensors) { t[v].Bytes = 799 },
		"of a storage that holds 0":           func(t *tensors) { t[g].Base = nil },
		"the weight spans bytes -4 to":        func(t *tensors) { t[w].Offset = -1 },
		"exp_avg spans bytes -720 to":         func(t *tensors) { t[m].Strides = []int64{-20, 1} },
		"the weight is expanded":              func(t *tensors) { t[w].Strides = []int64{0, 1} },
		"exp_avg_sq is expanded":              func(t *tensors) { t[v].Strides = []int64{1, 0} },

		"exp_avg and exp_avg_sq share memory":      func(t *tensors) { t[v] = t[m] },
		"the gradient and exp_avg share memory":    func(t *tensors) { t[m] = t[g] },
		"the weight and the gradient share memory": func(t *tensors) { *t[g] = *t[w]; t[g].Offset = 1 },
		"weight and the gradient share memory":     func(t *tensors) { *t[g] = *t[w]; t[g].Strides = []int64{1, 10} },

		"step has shape [2], but must hold one": func(t *tensors) { t[counter].Shape = []int64{2} },
		"step is float16, but must be":          func(t *tensors) { t[counter].Type = f16 },
		"step is -1, but must be at least 0":    func(t *tensors) { t[counter] = count(-1) },
		"step is NaN":                           func(t *tensors) { t[counter] = count(math.NaN()) },
		"step is +Inf":                          func(t *tensors) { t[counter] = count(math.Inf(1)) },
		"step is 2.147483647e+09": func(t *tensors) {
			t[counter] = batch.Slice([]int32{math.MaxInt32}, dtype.Int32)
		},
	} {
		assertBadTensor(t, refusal(t, plain, func(_ *batch.Batch, p *batch.Param) { spoil(&p.Tensors) }), words)
	}
}

func TestBadQuantisedOrCompensatedStateIsRefused(t *testing.T) {
	codes, scales, residual := firstSlot, secondSlot.Scale(), batch.Residual
	for words, spoil := range map[string]func(t *tensors){
		"8-bit state for a weight of shape [10, 20] has shape [10, 20, 1]": func(t *tensors) { t[codes].Shape = []int64{10, 20} },

		"exp_avg is 8-bit, and so must be contiguous": func(t *tensors) { t[codes].Strides = []int64{1, 10, 1} },
		"shape [1], but must be 2 contiguous float32": func(t *tensors) { t[scales].Shape[0] = 1 },
		"exp_avg_sq_scale is float16":                 func(t *tensors) { t[scales].Type = f16 },
		"shape [2], but must be 2 contiguous float32": func(t *tensors) { t[scales].Strides = []int64{2} },
		"compensation is float16, but must be int16":  func(t *tensors) { t[residual].Type = f16 },
		"compensation has shape [10, 19]":             func(t *tensors) { t[residual].Shape[1] = 19 },
		"the weight and compensation share memory":    func(t *tensors) { t[residual].Base = t[batch.Weight].Base },
		"exp_avg_scale and exp_avg_sq_scale share":    func(t *tensors) { t[scales] = t[firstSlot.Scale()] },
	} {
		assertBadTensor(t, refusal(t, everyRole, func(_ *batch.Batch, p *batch.Param) { spoil(&p.Tensors) }), words)
	}
}

func TestAMissingOrUnusedTensorIsRefused(t *testing.T) {
	full := newSample(everyRole, 2, tame, 10, 20).place(placement{})
	for role := range batch.RoleCount {
		if full.Tensors[role] == nil {
			continue
		}
		err := refusal(t, everyRole, func(_ *batch.Batch, p *batch.Param) { p.Tensors[role] = nil })
		assertBadTensor(t, err, full.Name(role)+" is missing")
		if role >= thirdSlot && role != batch.Counter {
			err = refusal(t, plain, func(_ *batch.Batch, p *batch.Param) { p.Tensors[role] = full.Tensors[role] })
			assertBadTensor(t, err, (&batch.Param{Hyper: &plain.hyper}).Name(role)+" was given, but")
		}
	}
	assertBadTensor(t, refusal(t, plain, func(_ *batch.Batch, p *batch.Param) { p.Hyper = nil }), "hyperparameters are missing")
}

func TestABadNumberIsRefused(t *testing.T) {
	for name, spoil := range map[string]func(*batch.Batch, *batch.Param){
		"beta2":              func(_ *batch.Batch, p *batch.Param) { p.Hyper.Set("beta2", 1) },
		"max_norm":           func(b *batch.Batch, _ *batch.Param) { b.MaxNorm = math.NaN() },
		"other_squares":      func(b *batch.Batch, _ *batch.Param) { b.OtherSquares = -1 },
		"the gradient scale": func(b *batch.Batch, _ *batch.Param) { b.GradScale = math.NaN() },
	} {
		var bad *rule.RangeError
		require.ErrorAs(t, refusal(t, plain, spoil), &bad)
		assert.Equal(t, name, bad.Name)
	}
}

func TestAnEmptyParameterStillCounts(t *testing.T) {
	require.NoError(t, engine.Engine{}.Step(&batch.Batch{}))
	for _, m := range everyPath {
		p := newSample(m, 3, tame, 4, 0).place(placement{})
		for _, tensor := range p.Tensors[:batch.Counter] {
			if tensor != nil {
				tensor.Base, tensor.Bytes = nil, 0
			}
		}
		step(t, oneThread, p)
		assert.EqualValues(t, stepsBefore+1, elementsOf[int64](p.storages[batch.Counter])[0])
	}
}

func TestAFailureOnTheGPULeavesTheCPUsParametersAndEveryCounter(t *testing.T) {
	s := newSample(plain, 4, tame, 50)
	onCPU, onGPU := s.place(placement{}), s.place(placement{})
	for _, tensor := range onGPU.Tensors[:thirdSlot] {
		tensor.Device = batch.Metal
	}
	failure := errors.New("device lost")
	var refuse, fail error
	e := engine.Engine{GPU: &engine.GPU{
		Check: func(*batch.Param) error { return refuse },
		Step: func(updates []batch.Update) error {
			require.Len(t, updates, 1)
			assert.Same(t, onGPU.Tensors[batch.Weight], updates[0].Tensors[batch.Weight])
			return fail
		},
	}}
	for _, stage := range []*error{&refuse, &fail} {
		*stage = failure
		require.ErrorIs(t, e.Step(batchOf(onCPU, onGPU, onCPU)), failure)
		requireSame(t, s.contents, onCPU.read(t))
		requireSame(t, s.contents, onGPU.read(t))
		*stage = nil
	}

	require.NoError(t, e.Step(batchOf(onCPU, onGPU)))
	s.requireStepped(t, onCPU.read(t))
	assert.Equal(t, s.contents[batch.Weight], onGPU.read(t)[batch.Weight], "the CPU must not touch the GPU's buffers")

	onGPU.Tensors[batch.Counter].Device = batch.Metal
	assertBadTensor(t, e.Step(batchOf(onCPU, onGPU)), "step must be on the CPU")
	onGPU.Tensors[batch.Grad].Device = batch.CPU
	assertBadTensor(t, e.Step(batchOf(onCPU, onGPU)), "the gradient is not on the device of the weight")
}

func TestAGradientThatTheGPURefusesIsNumberedAmongAll(t *testing.T) {
	onCPU, onGPU := batch.Slice(make([]float32, 4), f32), batch.Slice(make([]float32, 4), f32)
	onGPU.Device = batch.Metal
	e := engine.Engine{GPU: &engine.GPU{SumSquares: func([]*batch.Tensor) (float64, error) {
		return 0, &batch.Error{Index: 0, Cause: errors.New("refused")}
	}}}
	_, err := e.SumSquares([]*batch.Tensor{onCPU, onCPU, onGPU})
	var refusal *batch.Error
	require.ErrorAs(t, err, &refusal)
	assert.Equal(t, 2, refusal.Index)
}
