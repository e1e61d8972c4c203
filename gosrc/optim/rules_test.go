package optim_test

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"goptim/gosrc/internal/rules"
	"goptim/gosrc/optim"
)

func forEachRule(t *testing.T, test func(t *testing.T, rule optim.Rule)) {
	for _, rule := range optim.Rules() {
		t.Run(rule.Name, func(t *testing.T) { test(t, rule) })
	}
}

func clone(all list) (copies list) {
	for _, slice := range all {
		copies = append(copies, slices.Clone(slice))
	}
	return copies
}

func TestEveryPublicRuleThatUpdatesAWeightIsOffered(t *testing.T) {
	for _, declared := range rules.All() {
		_, err := optim.New(declared.Name, 0.1)
		if declared.Private || declared.Output != "" {
			assert.ErrorAs(t, err, new(*optim.RuleError), declared.Name)
		} else {
			assert.NoError(t, err, declared.Name)
		}
	}
	opt, err := optim.New("Adam", 0.1)
	assert.Nil(t, opt)
	assert.ErrorContains(t, err, `there is no rule "Adam": choose from adam, amsgrad, adamax`)
}

func TestEveryRuleDescends(t *testing.T) {
	forEachRule(t, func(t *testing.T, rule optim.Rule) {
		opt, weights := must(optim.New(rule.Name, rule.Defaults["lr"])), []float32{2, -3}
		for range 20 {
			require.NoError(t, opt.Step(list{weights}, list{slices.Clone(weights)}))
		}
		assert.True(t, weights[0]*weights[0] < 4 && weights[1]*weights[1] < 9, weights)
	})
}

func TestAHyperparameterThatARuleLacksOrCannotUseIsARangeError(t *testing.T) {
	forEachRule(t, func(t *testing.T, rule optim.Rule) {
		_, err := optim.New(rule.Name, 0.1, optim.With("momentun", 0.9))
		require.ErrorAs(t, err, new(*optim.RangeError))
		assert.ErrorContains(t, err, "momentun is 0.9, but must be left out: "+rule.Name+" takes only ")
		for name, byDefault := range rule.Defaults {
			_, err := optim.New(rule.Name, 0.1, optim.With(name, byDefault))
			require.NoError(t, err)
			_, err = optim.New(rule.Name, 0.1, optim.With(name, math.NaN()))
			var bad *optim.RangeError
			require.ErrorAs(t, err, &bad)
			assert.Equal(t, name, bad.Name)
		}
	})
}

func TestClippingEqualsScalingTheGradientsFirst(t *testing.T) {
	forEachRule(t, func(t *testing.T, rule optim.Rule) {
		clipping, plain := must(optim.New(rule.Name, 0.1, optim.WithMaxGradNorm(6.5))), must(optim.New(rule.Name, 0.1))
		got := list{{1, 2}, {3}, {4}}
		want := clone(got)
		for _, step := range []struct {
			grads, clipped list
			norm           float64
		}{
			{list{{3, -4}, nil, {12}}, list{{1.5, -2}, nil, {6}}, 13},
			{list{{0, 3}, {4}, {0}}, list{{0, 3}, {4}, {0}}, 5},
			{list{{-24, 0}, {10}, {0}}, list{{-6, 0}, {2.5}, {0}}, 26},
		} {
			grads := clone(step.grads)
			require.NoError(t, clipping.Step(got, grads))
			require.NoError(t, plain.Step(want, step.clipped))
			assert.Equal(t, step.norm, clipping.GradNorm())
			assert.Equal(t, step.grads, grads, "gradients are never written")
		}
		assert.InDeltaSlice(t, slices.Concat(want...), slices.Concat(got...), 1e-6)
		assert.Zero(t, plain.GradNorm())
	})
}

func TestANormThatIsNotFiniteSkipsTheStep(t *testing.T) {
	forEachRule(t, func(t *testing.T, rule optim.Rule) {
		clip := optim.WithMaxGradNorm(1)
		opt, twin := must(optim.New(rule.Name, 0.1, clip)), must(optim.New(rule.Name, 0.1, clip))
		got, want := list{values(1, 9), {1}}, list{values(1, 9), {1}}
		for step, bad := range []float64{math.Inf(-1), math.NaN()} {
			grad := values(uint64(step), 9)
			require.NoError(t, opt.Step(got, list{grad, {float32(bad)}}))
			assert.Equal(t, fmt.Sprint(math.Abs(bad)), fmt.Sprint(opt.GradNorm()))
			require.NoError(t, opt.Step(got, list{grad, {2}}))
			require.NoError(t, twin.Step(want, list{grad, {2}}))
		}
		assert.Equal(t, want, got)
		assert.EqualValues(t, 2, opt.SkippedSteps())
		assert.Zero(t, twin.SkippedSteps())
	})
}

func TestABadClippingNormIsARangeError(t *testing.T) {
	for _, norm := range []float64{-1, math.NaN()} {
		_, err := optim.NewAdamW(0.1, optim.WithMaxGradNorm(norm))
		assert.ErrorAs(t, err, new(*optim.RangeError))
	}
	measuring := must(optim.NewAdamW(0.1, optim.WithMaxGradNorm(math.Inf(1))))
	require.NoError(t, measuring.Step(list{{1, 1}}, list{{3, 4}}))
	assert.Equal(t, 5.0, measuring.GradNorm())
}

func TestResetGivesANewOptimizer(t *testing.T) {
	forEachRule(t, func(t *testing.T, rule optim.Rule) {
		opt, params := trained(t, rule.Name)
		require.NoError(t, opt.Eval(params))
		opt.Reset()
		assert.Equal(t, saved(t, must(optim.New(rule.Name, opt.LR(), optim.WithMaxGradNorm(2)))), saved(t, opt))
	})
}

func TestEvalGivesScheduleFreesAverage(t *testing.T) {
	// A constant gradient moves z by lr in each step, and the average is the mean of 0.9, 0.8 and 0.7.
	opt, params := must(optim.New("adamw_schedule_free", 0.1)), list{{5}, {1}}
	for range 3 {
		require.NoError(t, opt.Step(params, list{nil, {2}}))
	}
	const x, y = 0.8, 0.9*0.8 + 0.1*0.7
	assert.InDelta(t, y, params[1][0], 1e-6)
	for _, wrong := range []list{{{5}}, {{5}, nil}} {
		require.ErrorAs(t, opt.Eval(wrong), new(*optim.LengthError))
	}
	for range 2 {
		require.NoError(t, opt.Eval(params))
		assert.InDeltaSlice(t, []float32{5, x}, slices.Concat(params...), 1e-6)
	}

	var loaded optim.Optimizer
	require.NoError(t, loaded.UnmarshalBinary(saved(t, opt)))
	require.ErrorIs(t, loaded.Step(params, list{nil, {2}}), optim.ErrEvaluating)
	for range 2 {
		require.NoError(t, loaded.Train(params))
		assert.InDeltaSlice(t, []float32{5, y}, slices.Concat(params...), 1e-6)
	}
	assert.NoError(t, loaded.Step(params, list{nil, {2}}))
}

func TestEvalLeavesOtherRulesAlone(t *testing.T) {
	opt, params := trained(t, "adam")
	want := clone(params)
	require.NoError(t, opt.Eval(params))
	assert.Equal(t, want, params)
	train(t, opt, params, 3, 4)
}
