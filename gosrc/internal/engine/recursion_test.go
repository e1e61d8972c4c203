package engine

import (
	"flag"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/cpu"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/kernel"
)

// curvaturePairs is a history of a convex quadratic, and a gradient.
type curvaturePairs[T float32 | float64] struct {
	of             dtype.Type
	grad, rhos     []T
	steps, changes [][]T
}

const firstEstimate = 0.75

func newCurvaturePairs[T float32 | float64](of dtype.Type, n, entries int) curvaturePairs[T] {
	r, h := rand.New(rand.NewPCG(uint64(n), uint64(entries))), curvaturePairs[T]{of: of}
	for range n {
		h.grad = append(h.grad, T(r.NormFloat64()))
	}
	for range entries {
		step, change := make([]T, n), make([]T, n)
		for i := range step {
			step[i] = T(r.NormFloat64())
			change[i] = step[i] * T(1+i%3)
		}
		h.steps, h.changes = append(h.steps, step), append(h.changes, change)
		h.rhos = append(h.rhos, T(1/plainDot(step, change)))
	}
	return h
}

func plainDot[A, B float32 | float64](a []A, b []B) (dot float64) {
	for i := range a {
		dot += float64(a[i]) * float64(b[i])
	}
	return dot
}

// textbook is the recursion as it is printed, in float64.
func (h curvaturePairs[T]) textbook() (direction, alphas []float64) {
	direction, alphas = make([]float64, len(h.grad)), make([]float64, len(h.steps))
	add := func(factor float64, vector []T) {
		for i, x := range vector {
			direction[i] += factor * float64(x)
		}
	}
	add(1, h.grad)
	for i, step := range slices.Backward(h.steps) {
		alphas[i] = float64(h.rhos[i]) * plainDot(step, direction)
		add(-alphas[i], h.changes[i])
	}
	for i := range direction {
		direction[i] *= firstEstimate
	}
	for i, step := range h.steps {
		add(alphas[i]-float64(h.rhos[i])*plainDot(h.changes[i], direction), step)
	}
	return direction, alphas
}

const recursionFence = 33

// recursion leaves its direction between sentinels, at an odd address.
func (h curvaturePairs[T]) recursion() (r *batch.Recursion, fenced, alphas []T) {
	fence := slices.Repeat([]T{7}, recursionFence)
	fenced, alphas = slices.Concat(fence, h.grad, fence), make([]T, len(h.steps))
	r = &batch.Recursion{
		Direction: batch.Slice(fenced[recursionFence:][:len(h.grad)], h.of), Alphas: batch.Slice(alphas, h.of), Scale: firstEstimate,
	}
	for i := range h.steps {
		r.Steps, r.Changes = append(r.Steps, batch.Slice(h.steps[i], h.of)), append(r.Changes, batch.Slice(h.changes[i], h.of))
		r.Rhos = append(r.Rhos, batch.Slice(h.rhos[i:i+1], h.of))
	}
	return r, fenced, alphas
}

func checkTwoLoops[T float32 | float64](t *rapid.T, of dtype.Type, tolerance float64) {
	n := rapid.OneOf(rapid.IntRange(1, 70), rapid.IntRange(2040, 2090), rapid.IntRange(4000, 11000)).Draw(t, "n")
	h := newCurvaturePairs[T](of, n, rapid.IntRange(1, 6).Draw(t, "entries"))
	r, serial, serialAlphas := h.recursion()
	require.NoError(t, Engine{Threads: cpu.Threads{Count: 1}}.TwoLoops(r))
	direction, alphas := h.textbook()
	fence := slices.Repeat([]float64{7}, recursionFence)
	require.InDeltaSlice(t, slices.Concat(fence, direction, fence), serial, tolerance)
	require.InDeltaSlice(t, alphas, serialAlphas, tolerance)

	threads := cpu.Threads{Count: rapid.IntRange(1, 7).Draw(t, "threads"), Kernels: rapid.SampledFrom(kernel.Supported()).Draw(t, "isa").Set}
	if rapid.Bool().Draw(t, "only the last thread comes") {
		threads.Team = func(count int, work func(int)) { work(count - 1) }
	}
	r, got, gotAlphas := h.recursion()
	require.NoError(t, Engine{Threads: threads}.TwoLoops(r))
	require.Equal(t, serial, got)
	require.Equal(t, serialAlphas, gotAlphas)
}

func TestTwoLoopsFollowTheTextbookWithTheSameBitsEverywhere(t *testing.T) {
	require.NoError(t, flag.Set("rapid.seed", "1"))
	t.Run("float32", rapid.MakeCheck(func(t *rapid.T) { checkTwoLoops[float32](t, dtype.Float32, 1e-5) }))
	t.Run("float64", rapid.MakeCheck(func(t *rapid.T) { checkTwoLoops[float64](t, dtype.Float64, 1e-13) }))
}

func TestTwoLoopsRefuseABadHistoryAndWriteNothing(t *testing.T) {
	for message, spoil := range map[string]func(r *batch.Recursion){
		"the gradient is float16":                       func(r *batch.Recursion) { r.Direction.Type = dtype.Float16 },
		"lists differ in length":                        func(r *batch.Recursion) { r.Rhos = r.Rhos[1:] },
		"the history is empty":                          func(r *batch.Recursion) { r.Steps, r.Changes, r.Rhos = nil, nil, nil },
		"al has 2 elements, not 3":                      func(r *batch.Recursion) { r.Alphas.Shape[0]-- },
		"old_stps has 39 elements, not 40":              func(r *batch.Recursion) { r.Steps[0].Shape[0]-- },
		"old_dirs spans bytes":                          func(r *batch.Recursion) { r.Changes[2].Bytes-- },
		"old_dirs is not contiguous on the CPU":         func(r *batch.Recursion) { r.Changes[1].Strides = []int64{0} },
		"ro is float16, but the gradient is float32":    func(r *batch.Recursion) { r.Rhos[2].Type = dtype.Float16 },
		"an entry of old_stps is not contiguous on the": func(r *batch.Recursion) { r.Steps[1].Device = batch.Metal },
	} {
		r, fenced, _ := newCurvaturePairs[float32](dtype.Float32, 40, 3).recursion()
		before := slices.Clone(fenced)
		spoil(r)
		require.ErrorContains(t, Engine{}.TwoLoops(r), message)
		require.Equal(t, before, fenced)
	}
}
