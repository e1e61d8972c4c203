package engine_test

import (
	"math"
	"os"
	"runtime"
	"runtime/debug"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/cpu"
	"goptim/gosrc/internal/engine"
	"goptim/gosrc/internal/kernel"
	"goptim/gosrc/internal/rng"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

func wholePages(bytes int) int { return (bytes + os.Getpagesize() - 1) &^ (os.Getpagesize() - 1) }

// fenced returns whole pages between two that fault.
func fenced(t testing.TB, bytes int) []byte {
	page := os.Getpagesize()
	inside := pages(t, wholePages(bytes)+2*page, noAccess)[page:][:wholePages(bytes)]
	protect(t, inside, readWrite)
	return inside
}

// fences holds fenced memory for the tensors of some parameters, so that it can be reused.
type fences [][]byte

func newFences(t testing.TB, params, bytes int) (f fences) {
	for range params * int(batch.RoleCount) {
		f = append(f, fenced(t, bytes))
	}
	return f
}

// allocator hands out storages that each touch a fence, behind or in front.
func (f fences) allocator(behind bool) func(int) []byte {
	return func(bytes int) []byte {
		memory := f[0]
		if f = f[1:]; behind {
			return memory[len(memory)-bytes:]
		}
		return memory[:bytes]
	}
}

func TestNoByteBesideATensorIsRead(t *testing.T) {
	memory := newFences(t, 1, 8*1100)
	for _, m := range everyPath {
		for _, length := range []int64{1, 15, 31, 32, 33, 127, 128, 129, 1024, 1100} {
			s := newSample(m, 1, wild, length)
			want := s.stepped(t, placement{}, oneThread)
			for _, isa := range kernel.Supported() {
				for _, behind := range []bool{false, true} {
					threads := cpu.Threads{Kernels: isa.Set}
					p := s.place(placement{allocate: memory.allocator(behind), tight: true})
					_, err := engine.Engine{Threads: threads}.SumSquares(p.Tensors[:firstSlot])
					require.NoError(t, err)
					step(t, threads, p)
					requireSame(t, want, p.read(t), m, isa.Name, length)
				}
			}
		}
	}
}

func requireFault(t *testing.T, err error, context ...any) {
	t.Helper()
	var fault *cpu.Fault
	require.ErrorAs(t, err, &fault, "%v", context)
	require.NotZero(t, fault.Address)
	require.NotErrorAs(t, err, new(*batch.Error), "a *batch.Error promises that nothing was written")
}

func TestAFaultIsAnErrorThatLeavesTheCounters(t *testing.T) {
	const length = 1<<15 + 1
	memory := newFences(t, 1, 8*length)
	for _, m := range thinned(everyPath, 4) {
		s, other := newSample(m, 2, tame, length), newSample(plain, 2, tame, 10)
		want := s.stepped(t, placement{}, oneThread)
		p := s.place(placement{allocate: memory.allocator(false), tight: true})
		for role, storage := range p.storages {
			for _, access := range []int{noAccess, readOnly} {
				if storage == nil || batch.Role(role) == batch.Grad && access == readOnly {
					continue
				}
				earlier, threads := other.place(placement{}), cpu.Threads{Count: 1 + (role+access)%3}
				protect(t, storage, access)
				err := engine.Engine{Threads: threads}.Step(batchOf(earlier, p))
				protect(t, storage, readWrite)
				requireFault(t, err, m, role, access)
				require.Equal(t, s.contents[batch.Counter], p.storages[batch.Counter], "%v, role %d", m, role)
				require.Equal(t, s.contents[batch.Counter], earlier.read(t)[batch.Counter], "%v, role %d", m, role)
			}
		}
		requireSame(t, want, s.stepped(t, placement{}, cpu.Threads{Count: 3}), "after the faults")
	}
	assert.False(t, debug.SetPanicOnFault(false), "the goroutine's setting was left changed")
}

func TestAFaultIsAnErrorInEveryCallAndInstructionSet(t *testing.T) {
	unmapped := batch.Slice(pages(t, 4*manyElements, noAccess), f32)
	for _, isa := range kernel.Supported() {
		e := engine.Engine{Threads: cpu.Threads{Count: 3, Kernels: isa.Set}}
		_, err := e.SumSquares([]*batch.Tensor{unmapped})
		requireFault(t, err, isa.Name)
		requireFault(t, e.Fill(unmapped, &rng.Draw{Distribution: rng.Uniform}), isa.Name)

		p := newSample(plain, 3, tame, 4096).place(placement{})
		p.Tensors[secondSlot].Base = unmapped.Base
		requireFault(t, e.Step(batchOf(p)), isa.Name)
	}
}

func TestAGradientMayBeReadOnly(t *testing.T) {
	memory := newFences(t, 1, 8*1100)
	for _, m := range everyPath {
		s := newSample(m, 4, tame, 1100)
		p := s.place(placement{allocate: memory.allocator(false), tight: true})
		protect(t, p.storages[batch.Grad], readOnly)
		step(t, oneThread, p)
		protect(t, p.storages[batch.Grad], readWrite)
		s.requireStepped(t, p.read(t))
	}
}

// inFloatMode calls work on a thread that flushes subnormals or not, and checks that it still does afterwards.
func inFloatMode(t *testing.T, flush bool, work func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	defer kernel.SetFloatMode(flush).Restore()
	before := kernel.SetFloatMode(flush)
	work()
	const raisedExceptions = 0x3f // x86 keeps them in the same register
	assert.Equal(t, before&^raisedExceptions, kernel.SetFloatMode(flush)&^raisedExceptions)
}

func TestSubnormalMomentsAreFlushedUnlessTheyMatterWhateverTheCallersMode(t *testing.T) {
	subnormal := math.Float32frombits(1 << 20)
	for eps, want := range map[float64]uint32{1e-8: 0, 1e-30: 1 << 19} {
		m := plain
		m.tune(map[string]float64{"eps": eps, "beta1": 0.5})
		s := uniformSample(m, 1, 0, 1<<15+1)
		for i := range elementsOf[float32](s.contents[firstSlot]) {
			elementsOf[float32](s.contents[firstSlot])[i] = subnormal
		}
		for _, flush := range []bool{false, true} {
			team := func(count int, work func(int)) {
				var members sync.WaitGroup
				for number := range count {
					members.Go(func() { inFloatMode(t, flush, func() { work(number) }) })
				}
				members.Wait()
			}
			for _, threads := range []cpu.Threads{oneThread, {Count: 3}, {Count: 3, Team: team}} {
				var got contents
				inFloatMode(t, flush, func() { got = s.stepped(t, placement{}, threads) })
				for i, bits := range elementsOf[uint32](got[firstSlot]) {
					if bits != want {
						t.Fatalf("eps %v, caller flushing %v: moment %d is %#x, want %#x", eps, flush, i, bits, want)
					}
				}
			}
		}
	}
}

func TestEachParameterOfABatchHasItsOwnFloatMode(t *testing.T) {
	var params []*param
	for _, eps := range []float64{1e-8, 1e-30, 1e-8} {
		m := plain
		m.tune(map[string]float64{"eps": eps, "beta1": 0.5})
		s := uniformSample(m, 1, 0, 1)
		elementsOf[uint32](s.contents[firstSlot])[0] = 2
		params = append(params, s.place(placement{}))
	}
	step(t, oneThread, params...)
	for i, p := range params {
		assert.Equal(t, uint32(i%2), elementsOf[uint32](p.storages[firstSlot])[0])
	}
}

func TestTheFloatModeIsRestoredAfterAFault(t *testing.T) {
	p := newSample(plain, 5, tame, 64).place(placement{})
	p.Tensors[batch.Grad].Base = batch.Slice(pages(t, 4096, noAccess), f32).Base
	inFloatMode(t, false, func() { requireFault(t, engine.Engine{}.Step(batchOf(p))) })
}

func TestCallsMayRunAtOnce(t *testing.T) {
	work := func(p *param) float64 {
		e := engine.Engine{Threads: cpu.Threads{Count: 2}}
		for range 3 {
			assert.NoError(t, e.Step(batchOf(p)))
			assert.Error(t, e.Step(batchOf(p, &param{})))
		}
		sum, err := e.SumSquares(p.Tensors[:firstSlot])
		assert.NoError(t, err)
		return sum
	}
	var alone, together []*param
	for _, m := range everyPath {
		s := newSample(m, 6, wild, 1<<15+1)
		alone, together = append(alone, s.place(placement{})), append(together, s.place(placement{}))
	}
	var callers sync.WaitGroup
	sums := make([]float64, len(together))
	for i, p := range together {
		callers.Go(func() { sums[i] = work(p) })
	}
	callers.Wait()
	for i, p := range alone {
		assert.Equal(t, work(p), sums[i])
		requireSame(t, p.read(t), together[i].read(t), everyPath[i])
	}
}

func TestAllocationsDoNotGrowWithTheElements(t *testing.T) {
	if raceDetector || testing.Short() {
		t.Skip("the race detector makes pools drop their items, and emulators are slow")
	}
	defer debug.SetGCPercent(debug.SetGCPercent(-1)) // a collection empties the pools
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))  // and each processor has its own
	bytesPerStep := func(params ...*param) uint64 {
		b, e, least := batchOf(params...), engine.Engine{Threads: cpu.Threads{Count: 2}}, uint64(math.MaxUint64)
		for range 4 {
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			require.NoError(t, e.Step(b))
			runtime.ReadMemStats(&after)
			least = min(least, after.TotalAlloc-before.TotalAlloc)
		}
		return least
	}
	transposedGrad := placement{layout: func(role batch.Role, shape []int64) layout {
		if role == batch.Grad {
			return nested(shape, []int{0, 1}, dense)
		}
		return layout{length: product(shape)}
	}}
	for _, m := range everyPath {
		small, large := newSample(m, 7, tame, 129, 257), newSample(m, 7, tame, 129, 4*257)
		for _, where := range []placement{{}, transposedGrad} {
			few := bytesPerStep(small.place(where))
			assert.Less(t, few, uint64(2048), "%v", m)
			assert.LessOrEqual(t, bytesPerStep(large.place(where)), few, "%v", m)
		}
	}

	var many []*param
	for s := newSample(mixOf(rules.Adam, bf16, f32, rule.Nearest), 7, tame, 100); len(many) < 1000; {
		many = append(many, s.place(placement{}))
	}
	assert.Less(t, bytesPerStep(many...), uint64(2048), "nor with the number of contiguous parameters")
}
