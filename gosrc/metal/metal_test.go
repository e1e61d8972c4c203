package metal_test

import (
	"encoding/json"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"goptim/gosrc/internal/kernel"
	"goptim/gosrc/metal"
	"goptim/gosrc/optim"
	"goptim/gosrc/random"
)

func shared(t *testing.T, length int) []float32 {
	slice, err := metal.Make(length)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, metal.Free(slice)) })
	return slice
}

func newAdam(t *testing.T) *metal.Optimizer {
	opt, err := metal.NewAdam(0.1)
	require.NoError(t, err)
	t.Cleanup(opt.Reset)
	return opt
}

func TestOptimizersFollowPackageOptim(t *testing.T) {
	for name, rule := range map[string]struct {
		onGPU  func(float64, ...optim.Option) (*metal.Optimizer, error)
		onCPU  func(float64, ...optim.Option) (*optim.Optimizer, error)
		option optim.Option
	}{
		"AdamW":  {metal.NewAdamW, optim.NewAdamW, optim.WithAMSGrad(true)},
		"Adam":   {metal.NewAdam, optim.NewAdam, optim.WithWeightDecay(0.1)},
		"Adamax": {metal.NewAdamax, optim.NewAdamax, optim.WithMaximize(true)},
	} {
		t.Run(name, func(t *testing.T) {
			needGPU(t)
			weights, gradients := shared(t, 500), shared(t, 500)
			require.NoError(t, random.Normal(weights, 1, 0, 1))
			want := slices.Clone(weights)
			onGPU, err := rule.onGPU(0.1, rule.option)
			require.NoError(t, err)
			defer onGPU.Reset()
			onCPU, err := rule.onCPU(0.1, rule.option)
			require.NoError(t, err)

			parts := func(all []float32) [][]float32 { return [][]float32{all[1:8], all[8:8], all[9:300], all[300:]} }
			for step, count := range []int{1, 3, 4, 4, 0, 2} {
				require.NoError(t, random.Normal(gradients, uint64(step), 0, 1))
				grads := parts(gradients)[:count]
				if step == 2 {
					grads[0] = nil
				}
				if count == 0 {
					onGPU.Reset()
					onCPU.Reset()
				}
				require.NoError(t, onGPU.SetLR(onGPU.LR()/2))
				require.NoError(t, onCPU.SetLR(onCPU.LR()/2))
				require.NoError(t, onGPU.Step(parts(weights)[:count], grads))
				require.NoError(t, onCPU.Step(parts(want)[:count], grads))
			}
			assert.InDeltaSlice(t, want, weights, tolerance)
		})
	}
}

func TestSamplersFollowPackageRandom(t *testing.T) {
	needGPU(t)
	got, want := shared(t, 1501)[1:], make([]float32, 1500)
	agree := func(onGPU, onCPU error) {
		require.NoError(t, onGPU)
		require.NoError(t, onCPU)
		for i := range want {
			require.InDelta(t, want[i], got[i], 100*tolerance*float64(1+max(want[i], -want[i])))
		}
	}
	agree(metal.Uniform(got, 1), random.Uniform(want, 1))
	agree(metal.Normal(got, 2, 3, 4), random.Normal(want, 2, 3, 4))
	agree(metal.Exponential(got, 3, 4), random.Exponential(want, 3, 4))
	for _, s0 := range []bool{false, true} {
		p := random.StableParams{Alpha: 1.5, Beta: 0.5, Loc: 2, Scale: 3, S0: s0}
		agree(metal.Stable(got, 4, p), random.Stable(want, 4, p))
	}
	assert.ErrorAs(t, metal.Exponential(got, 1, -1), new(*random.RangeError))
}

func TestBadInputIsATypedErrorAndChangesNothing(t *testing.T) {
	needGPU(t)
	opt, memory := newAdam(t), shared(t, 12)
	weights, grad, other := memory[:4], memory[4:8], memory[8:]
	copy(grad, []float32{1, 1, 1, 1})
	freed, err := metal.Make(4)
	require.NoError(t, err)
	require.NoError(t, metal.Free(freed))
	second := func(params, grads []float32) error {
		return opt.Step([][]float32{weights, nil, params}, [][]float32{grad, nil, grads})
	}

	assert.ErrorIs(t, second(other, make([]float32, 4)), metal.ErrNotShared)
	assert.ErrorIs(t, second(freed, grad), metal.ErrNotShared)
	assert.ErrorAs(t, second(other, grad[:3]), new(*optim.LengthError))
	var overlap *optim.ParamError
	require.ErrorAs(t, second(other[:3], other[1:]), &overlap)
	assert.Equal(t, 2, overlap.Index)
	assert.ErrorAs(t, opt.Step([][]float32{weights}, nil), new(*optim.LengthError))
	assert.ErrorAs(t, opt.SetLR(-1), new(*optim.RangeError))
	assert.ErrorIs(t, metal.Uniform(make([]float32, 4), 0), metal.ErrNotShared)
	assert.ErrorIs(t, metal.Free(freed), metal.ErrNotShared)
	for _, part := range [][]float32{weights, grad, memory[len(memory):]} {
		require.ErrorIs(t, metal.Free(part), metal.ErrNotShared)
	}
	shared(t, 0) // whole, though empty
	assert.ErrorIs(t, new(metal.Optimizer).Step(nil, nil), optim.ErrZeroOptimizer)
	_, err = metal.Make(-1)
	assert.ErrorAs(t, err, new(*optim.RangeError))
	assert.Equal(t, make([]float32, 4), weights)

	// No failed step has fixed a length or counted.
	require.NoError(t, opt.Step([][]float32{weights[:2]}, [][]float32{grad[:2]}))
	assert.InDeltaSlice(t, []float32{-0.1, -0.1, 0, 0}, weights, 1e-6)
	assert.ErrorAs(t, opt.Step([][]float32{weights}, [][]float32{grad}), new(*optim.LengthError))
}

func TestAnUnknownInstructionSetDoesNotFailAStepThatTheGPUHasTaken(t *testing.T) {
	needGPU(t)
	active := kernel.Active
	t.Cleanup(func() { kernel.Active = active })
	kernel.Active = func() (kernel.ISA, error) { return kernel.Named("mmx") }
	opt, weights, grad := newAdam(t), shared(t, 1), shared(t, 1)
	grad[0] = 1
	require.NoError(t, opt.Step([][]float32{weights}, [][]float32{grad}))
	assert.InDelta(t, -0.1, weights[0], 1e-6)
}

func TestEveryRuleClipsAndResumesAcrossDevices(t *testing.T) {
	needGPU(t)
	weights, grad := shared(t, 300), shared(t, 300)
	for _, rule := range optim.Rules() {
		require.NoError(t, random.Normal(weights, 1, 0, 1))
		want := slices.Clone(weights)
		onCPU, err := optim.New(rule.Name, 0.1, optim.WithMaxGradNorm(3))
		require.NoError(t, err)
		onGPU, err := metal.New(rule.Name, 0.1, optim.WithMaxGradNorm(3))
		require.NoError(t, err)
		for step := range uint64(4) {
			require.NoError(t, random.Normal(grad, step, 0, 1))
			require.NoError(t, onGPU.Step([][]float32{weights}, [][]float32{grad}))
			require.NoError(t, onCPU.Step([][]float32{want}, [][]float32{grad}))
			assert.InEpsilon(t, onCPU.GradNorm(), onGPU.GradNorm(), 1e-6)

			fromGPU, err := json.Marshal(onGPU)
			require.NoError(t, err)
			fromCPU, err := onCPU.MarshalBinary()
			require.NoError(t, err)
			require.NoError(t, json.Unmarshal(fromGPU, onCPU))
			require.NoError(t, onGPU.UnmarshalBinary(fromCPU))
		}
		require.NoError(t, onGPU.Eval([][]float32{weights}))
		require.NoError(t, onCPU.Eval([][]float32{want}))
		// The two norms differ in their last bits.
		assert.InDeltaSlice(t, want, weights, 2e-6, rule.Name)

		require.NoError(t, onGPU.Train([][]float32{weights}))
		grad[7] = float32(math.Inf(1))
		want = slices.Clone(weights)
		require.NoError(t, onGPU.Step([][]float32{weights}, [][]float32{grad}))
		assert.Equal(t, want, weights)
		assert.EqualValues(t, 1, onGPU.SkippedSteps())
		onGPU.Reset()
	}
}
