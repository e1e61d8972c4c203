package cpu

import (
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// numberings are what a team may call its threads: in order, nothing, all the same, or past its size.
var numberings = []func(int) int{
	func(number int) int { return number },
	func(int) int { return Unnumbered },
	func(int) int { return 0 },
	func(number int) int { return 3*number + 100 },
}

func TestSpreadCoversEachUnitOnceHoweverManyThreadsTurnUp(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		count, units := rapid.IntRange(1, 70).Draw(t, "threads"), rapid.Int64Range(0, 700).Draw(t, "units")
		arriving := rapid.IntRange(1, count).Draw(t, "arriving")
		numbering := rapid.IntRange(0, len(numberings)-1).Draw(t, "numbering")
		threads, err := Threads{Count: count, Team: func(asked int, work func(int)) {
			require.Equal(t, count, asked)
			goroutines(arriving, func(number int) { work(numberings[numbering](number)) })
		}, keepShares: rapid.Bool().Draw(t, "keepShares")}.resolve()
		require.NoError(t, err)

		visits := make([]atomic.Int32, units)
		grain := rapid.Int64Range(1, 70).Draw(t, "grain")
		require.NoError(t, threads.spread(units, grain, 1<<30, func(_ *worker, from, to int64) {
			for i := from; i < to; i++ {
				visits[i].Add(1)
			}
		}))
		for i := range visits {
			if n := visits[i].Load(); n != 1 {
				t.Fatalf("unit %d was visited %d times", i, n)
			}
		}
	})
}

func TestAThreadStartsOnTheShareOfItsNumber(t *testing.T) {
	for number := range 8 {
		threads, err := Threads{Count: 8, Team: func(_ int, work func(int)) { work(number) }}.resolve()
		require.NoError(t, err)
		var starts []int64
		require.NoError(t, threads.spread(800, 10, 1<<30, func(_ *worker, from, _ int64) { starts = append(starts, from) }))
		assert.EqualValues(t, 100*number, starts[0])
	}
}

func TestSmallWorkStaysOnTheCallersThread(t *testing.T) {
	threads, err := Threads{Count: 4, Team: func(int, func(int)) { t.Error("the team was woken") }}.resolve()
	require.NoError(t, err)
	var covered int64
	require.NoError(t, threads.spread(10, 1, 1000, func(_ *worker, from, to int64) { covered += to - from }))
	assert.EqualValues(t, 10, covered)
}

func TestAPanicOnAnyThreadIsAnError(t *testing.T) {
	for _, count := range []int{1, 4} {
		threads, err := Threads{Count: count}.resolve()
		require.NoError(t, err)
		assert.EqualError(t, threads.spread(100, 1, 1<<30, func(_ *worker, _, to int64) {
			if to == 100 {
				panic("the last unit")
			}
		}), "internal error: the last unit")
	}
}
