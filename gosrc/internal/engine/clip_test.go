package engine_test

import (
	"math"
	"runtime/debug"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/cpu"
	"goptim/gosrc/internal/engine"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

func TestClippingIsANormAndThenAScaledStep(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var apart, together []*param
		var grads []*batch.Tensor
		for i := range rapid.IntRange(0, 3).Draw(t, "parameters") {
			s := newSample(drawMix(t, rules.All()), uint64(i), wild, drawShape(t, 2000)...)
			apart, together = append(apart, s.place(placement{})), append(together, s.place(placement{}))
			grads = append(grads, apart[i].Tensors[batch.Grad])
		}
		clipped := batchOf(together...)
		clipped.MaxNorm = rapid.SampledFrom([]float64{1e-3, 1, 1e6, math.Inf(1)}).Draw(t, "limit")
		clipped.OtherSquares = rapid.SampledFrom([]float64{0, 7.5}).Draw(t, "other squares")
		require.NoError(t, engine.Engine{Threads: drawThreads(t)}.Step(clipped))

		norm := float64(math.Sqrt(sumSquares(t, oneThread, grads...)+clipped.OtherSquares) * gradScale)
		require.Equal(t, norm, clipped.Norm)
		require.False(t, clipped.Skipped)
		scaled := batchOf(apart...)
		scaled.GradScale *= min(1, clipped.MaxNorm/(norm+1e-6))
		require.NoError(t, engine.Engine{}.Step(scaled))
		for i, p := range apart {
			requireSame(t, p.read(t), together[i].read(t))
		}
	})
}

func TestANonFiniteNormSkipsTheStep(t *testing.T) {
	for _, bad := range []float64{math.NaN(), math.Inf(1)} {
		good, spoilt := newSample(counting(), 1, tame, 50), newSample(everyRole, 1, tame, 50)
		spoilt.set(batch.Grad, 49, bad)
		p, q := good.place(placement{}), spoilt.place(placement{})
		here, elsewhere := batchOf(p, q), batchOf(p)
		elsewhere.OtherSquares = bad
		for _, b := range []*batch.Batch{here, elsewhere} {
			b.MaxNorm = 1
			require.NoError(t, engine.Engine{}.Step(b))
			assert.True(t, b.Skipped)
			assert.Equal(t, math.IsNaN(bad), math.IsNaN(b.Norm))
			requireSame(t, good.contents, p.read(t))
			requireSame(t, spoilt.contents, q.read(t))
		}
	}
}

func TestCheckOnlyWritesNothingAndStillRefuses(t *testing.T) {
	s := newSample(everyRole, 1, tame, 50)
	p := s.place(placement{})
	b := batchOf(p)
	b.CheckOnly, b.MaxNorm = true, 1
	require.NoError(t, engine.Engine{}.Step(b))
	requireSame(t, s.contents, p.read(t))
	assert.Zero(t, b.Norm)
	assertBadTensor(t, refusal(t, plain, func(b *batch.Batch, p *batch.Param) {
		b.CheckOnly, p.Tensors[secondSlot] = true, p.Tensors[firstSlot]
	}), "share memory")
}

// fixedTeam stands for OpenMP's threads, which start no goroutine.
var fixedTeam = cpu.Threads{Count: 2, Team: func(_ int, work func(int)) { work(0) }}

func manyParameters(m mix, count int, length int64) *batch.Batch {
	s, params := newSample(m, 1, tame, length), make([]*param, count)
	for i := range params {
		params[i] = s.place(placement{tight: true})
		params[i].Hyper = params[0].Hyper
	}
	return batchOf(params...)
}

func TestAClippedStepAllocatesNothing(t *testing.T) {
	if raceDetector {
		t.Skip("the race detector makes pools drop their items")
	}
	defer debug.SetGCPercent(debug.SetGCPercent(-1)) // a collection empties the pools
	for _, m := range everyPath {
		b := manyParameters(m, 100, 500)
		b.MaxNorm = 1
		var err error
		assert.Zero(t, testing.AllocsPerRun(5, func() { err = engine.Engine{Threads: fixedTeam}.Step(b) }), "%v", m)
		require.NoError(t, err)
	}
}

func BenchmarkStep(b *testing.B) {
	for _, c := range []struct {
		name   string
		mix    mix
		count  int
		length int64
	}{
		{"bookkeeping", plain, 1000, 32},
		{"one tensor", plain, 1, 32},
		{"float32", plain, 8, 1 << 20},
		{"int8", mixOf(rules.Adam, f32, i8, rule.Nearest), 8, 1 << 20},
		{"int8 stochastic", mixOf(rules.Adam, bf16, i8, rule.Stochastic), 8, 1 << 20},
		{"int8 compensated", mixOf(rules.Adam, bf16, i8, rule.Compensated), 8, 1 << 20},
		{"bfloat16 compensated", mixOf(rules.Adam, bf16, bf16, rule.Compensated), 8, 1 << 20},
	} {
		b.Run(c.name, func(b *testing.B) {
			all := manyParameters(c.mix, c.count, c.length)
			for b.Loop() {
				if err := (engine.Engine{Threads: oneThread}).Step(all); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
