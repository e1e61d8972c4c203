package cpu

import (
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
)

func newRelay(t *testing.T, run func(pass, part int64, given float64)) (*relay, Threads) {
	threads, err := Threads{Count: 4}.resolve()
	require.NoError(t, err)
	return &relay{
		prepare:  func(_, _ int64) {},
		run:      func(_ *worker, pass, part int64, given float64) { run(pass, part, given) },
		complete: func(pass int64) float64 { return float64(pass + 1) },
	}, threads
}

func TestARelayRunsEachPartOnceAndAfterTheWholePassBefore(t *testing.T) {
	const passes, parts = 500, 3
	var runs [passes][parts]atomic.Int64
	var done, early atomic.Int64
	r, threads := newRelay(t, func(pass, part int64, given float64) {
		runs[pass][part].Add(1)
		if (done.Add(1)-1)/parts != pass || given != float64(pass) {
			early.Add(1)
		}
	})
	require.NoError(t, r.start(threads, passes, parts, 1000))
	require.Zero(t, early.Load())
	for pass := range passes {
		for part := range parts {
			require.EqualValues(t, 1, runs[pass][part].Load())
		}
	}
}

func TestARelayEndsWhenAPartFails(t *testing.T) {
	r, threads := newRelay(t, func(pass, part int64, _ float64) {
		if pass == 7 && part == 2 {
			panic("this part fails")
		}
	})
	require.ErrorContains(t, r.start(threads, 100, 4, 1000), "this part fails")
}
