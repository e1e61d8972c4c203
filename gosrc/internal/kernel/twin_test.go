package kernel

import (
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/kernel/call"
	"goptim/gosrc/internal/rng"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

var specialFloats = []float32{
	0, 1, 0x1p-149, 0x1p-133, 0x1p-127, 0x1p-126, 0x1p-25, 0x1p-24, 0x1.8p-24, 0x1p-14, 0x1.ffep-15, 0x1.01p0, 0x1.002p0,
	65504, 65519, 65520, 1e19, 0x1.fep127, math.MaxFloat32, float32(math.Inf(1)), float32(math.NaN()),
	math.Float32frombits(0x7fffffff), math.Float32frombits(0x7f800001),
}

// randomFloat mixes ordinary values, special ones and arbitrary bits.
func randomFloat(r *rand.Rand) float32 {
	switch r.IntN(4) {
	case 0:
		return math.Float32frombits(math.Float32bits(specialFloats[r.IntN(len(specialFloats))]) | r.Uint32()<<31)
	case 1:
		return math.Float32frombits(r.Uint32())
	default:
		return float32(r.NormFloat64() * math.Pow(10, -float64(r.IntN(9))))
	}
}

// randomDouble keeps half of the values, and gives the others bits that no float32 has.
func randomDouble(r *rand.Rand, x float32) float64 {
	return float64(x) * []float64{1, 1 + r.Float64()}[r.IntN(2)]
}

// buffer is a stream inside random sentinels, at an offset that varies its alignment.
type buffer struct {
	dtype.Type
	bytes []byte
	start int
}

func newBuffer(r *rand.Rand, t dtype.Type, n int) buffer {
	const fence = 64
	b := buffer{t, make([]byte, (n+2*fence)*t.Size()), (1 + r.IntN(fence-1)) * t.Size()}
	base := unsafe.Pointer(&b.bytes[0])
	for i := range n + 2*fence {
		switch x := randomFloat(r); t {
		case dtype.Float32:
			*at[float32](base, i) = x
		case dtype.Float64:
			*at[float64](base, i) = randomDouble(r, x)
		case dtype.Float16:
			*at[uint16](base, i) = dtype.NarrowHalf(x)
		case dtype.BFloat16:
			*at[uint16](base, i) = uint16(math.Float32bits(x) >> 16)
		case dtype.Int16:
			*at[uint16](base, i) = uint16(r.Uint32())
		default:
			*at[uint8](base, i) = uint8(r.Uint32())
		}
	}
	return b
}

// canonical lists the bits of every element, sentinels included, with all NaNs alike.
func (b buffer) canonical() []uint64 {
	infinity := map[dtype.Type]uint64{
		dtype.Float32: 0x7f800000, dtype.Float16: 0x7c00, dtype.BFloat16: 0x7f80, dtype.Float64: 0x7ff << 52,
	}[b.Type]
	var all []uint64
	for element := range slices.Chunk(b.bytes, b.Size()) {
		var bits uint64
		for i, octet := range element {
			bits |= uint64(octet) << (8 * i)
		}
		if b.IsFloat() && bits&^(1<<(8*b.Size()-1)) > infinity {
			bits = math.MaxUint64
		}
		all = append(all, bits)
	}
	return all
}

// twin is one kernel, on streams of known types.
type twin struct {
	name     string
	types    map[int]dtype.Type // by stream
	multiple int
	run      func(s *Set, streams *call.Streams, r *rand.Rand, n int)
}

func randomNoise(r *rand.Rand) rng.Noise {
	return rng.Noise{Key: r.Uint32(), Index: r.Uint32() >> 1, Stride: 1 + r.Uint32N(9), Salt: r.Uint32() | 1}
}

func updateTwins() []twin {
	var twins []twin
	for _, of := range rules.All() {
		for _, m := range slices.Concat([]rule.Mix{rule.Float32}, of.Fused) {
			twins = append(twins, updateTwin(of, m))
		}
	}
	return twins
}

func updateTwin(of *rule.Rule, m rule.Mix) twin {
	k := twin{name: fmt.Sprint(of.Name, m), multiple: call.Multiple, types: map[int]dtype.Type{
		int(batch.Weight): m.Weights, int(batch.Grad): m.Weights, int(batch.Residual): dtype.Int16,
	}}
	var scales []batch.Role
	for i, slot := range of.Slots {
		role := batch.Slot(i)
		if k.types[int(role)] = m.State; slot.Wide {
			k.types[int(role)] = dtype.Float32
		} else if m.State == dtype.Int8 {
			scales, k.multiple = append(scales, role.Scale()), dtype.QuantBlock
			k.types[int(role.Scale())], k.types[int(call.Results)] = dtype.Float32, dtype.Float32
		}
	}
	k.run = func(s *Set, streams *call.Streams, r *rand.Rand, n int) {
		for _, role := range scales {
			for block := range n / dtype.QuantBlock {
				*at[uint32](streams[role], block) = r.Uint32N(0x7f700001)
			}
		}
		s.Fused(of, m)(streams, randomUpdate(r), n)
	}
	return k
}

// randomUpdate has coefficients of every kind that a formula may test for.
func randomUpdate(r *rand.Rand) *call.Update[float32] {
	args := &call.Update[float32]{Noise: randomNoise(r)}
	for i := range args.Coefficients {
		args.Coefficients[i] = []float32{0, 1, 1e-8, -r.Float32(), r.Float32(), r.Float32(), r.Float32()}[r.IntN(7)]
	}
	return args
}

func float64Twins() []twin {
	var twins []twin
	for _, of := range rules.All() {
		k := twin{name: of.Name + "-float64", multiple: call.Multiple, types: map[int]dtype.Type{}}
		for role := range batch.Slot(len(of.Slots)) {
			k.types[int(role)] = dtype.Float64
		}
		k.run = func(s *Set, streams *call.Streams, r *rand.Rand, n int) {
			var args call.Update[float64]
			for i, x := range randomUpdate(r).Coefficients {
				args.Coefficients[i] = randomDouble(r, x)
			}
			s.Float64.Update[of.Code](streams, &args, n)
		}
		twins = append(twins, k)
	}
	return twins
}

func codecTwins() []twin {
	var twins []twin
	add := func(name string, stored dtype.Type, find func(*Codecs) Codec) {
		if find(&portableKernels().Codecs[stored]) == nil {
			return
		}
		k := twin{name: fmt.Sprintf("%s-%v", name, stored), multiple: call.Multiple}
		k.types = map[int]dtype.Type{call.Values: dtype.Float32, call.Stored: stored, call.Extra: dtype.Int16, call.Grads: dtype.Float32}
		if stored == dtype.Int8 {
			k.multiple, k.types[call.Extra] = dtype.QuantBlock, dtype.Float32
		}
		k.run = func(s *Set, streams *call.Streams, r *rand.Rand, n int) {
			noise, codecs := randomNoise(r), &s.Codecs[stored]
			if codecs.Measure != nil {
				codecs.Measure(streams, &noise, n)
			}
			find(codecs)(streams, &noise, n)
		}
		twins = append(twins, k)
	}
	for t := range stateTypes {
		add("join", t, func(c *Codecs) Codec { return c.Join })
		add("accumulate", t, func(c *Codecs) Codec { return c.Accumulate })
		add("split", t, func(c *Codecs) Codec { return c.Split })
		for q := range dtype.QuantityCount {
			add(fmt.Sprint("decode", q), t, func(c *Codecs) Codec { return c.Decode[q] })
			add(fmt.Sprint("nearest", q), t, func(c *Codecs) Codec { return c.Nearest[q] })
			add(fmt.Sprint("stochastic", q), t, func(c *Codecs) Codec { return c.Stochastic[q] })
		}
	}
	return twins
}

// results runs a kernel on the input that a seed gives, and returns all of its streams.
func (k twin) results(s *Set, seed uint64, n int, flush bool) [][]uint64 {
	r := rand.New(rand.NewPCG(seed, uint64(n)))
	var streams call.Streams
	var buffers []buffer
	for _, i := range slices.Sorted(maps.Keys(k.types)) {
		length := n
		if i == int(call.Results) {
			length += int(batch.Residual) * len(call.Tiles{}[0])
		}
		b := newBuffer(r, k.types[i], length)
		buffers, streams[i] = append(buffers, b), unsafe.Pointer(&b.bytes[b.start])
	}
	runtime.LockOSThread()
	mode := SetFloatMode(flush)
	k.run(s, &streams, r, n)
	mode.Restore()
	runtime.UnlockOSThread()
	var all [][]uint64
	for _, b := range buffers {
		all = append(all, b.canonical())
	}
	return all
}

func forEachISA(t *testing.T, test func(*testing.T, *Set)) {
	for _, isa := range Supported() {
		t.Run(isa.Name, func(t *testing.T) { test(t, isa.Set) })
	}
}

func TestEveryKernelEqualsItsPortableTwin(t *testing.T) {
	seeds := uint64(24)
	if testing.Short() {
		seeds = 4
	}
	portable := portableKernels()
	forEachISA(t, func(t *testing.T, s *Set) {
		for _, k := range slices.Concat(updateTwins(), codecTwins(), float64Twins(), factoredTwins()) {
			for seed := range seeds {
				n := min(int(seed%12)*k.multiple, call.TileLength)
				want, got := k.results(portable, seed, n, false), k.results(s, seed, n, false)
				require.True(t, slices.EqualFunc(want, got, slices.Equal), "%s, seed %d", k.name, seed)
				if n > 0 && seed == 1 && !strings.HasPrefix(k.name, rules.Touch.Name) {
					idle := twin{types: k.types, run: func(*Set, *call.Streams, *rand.Rand, int) {}}
					require.NotEqual(t, idle.results(s, seed, n, false), got, "%s wrote nothing", k.name)
				}
			}
		}
	})
}

func TestSumSquaresAddsEachElementToItsLane(t *testing.T) {
	forEachISA(t, func(t *testing.T, s *Set) {
		r := rand.New(rand.NewPCG(1, 2))
		const n = 5 * call.Multiple
		singles, halves, bfloats := make([]float32, n), make([]uint16, n), make([]uint16, n)
		want := [call.SumLanes]float64{3: 0.1}
		for i := range n {
			// Eight significant bits are exact in all three types.
			singles[i] = float32(math.Ldexp(float64(r.IntN(511)-255), r.IntN(20)-14))
			halves[i], bfloats[i] = dtype.NarrowHalf(singles[i]), uint16(math.Float32bits(singles[i])>>16)
			want[i%call.SumLanes] += float64(singles[i]) * float64(singles[i])
		}
		for of, stored := range []unsafe.Pointer{unsafe.Pointer(&singles[0]), unsafe.Pointer(&halves[0]), unsafe.Pointer(&bfloats[0])} {
			got := [call.SumLanes]float64{3: 0.1}
			s.Codecs[of].SumSquares(&call.Streams{call.Stored: stored, call.Extra: unsafe.Pointer(&got)}, &rng.Noise{}, n)
			require.Equal(t, want, got, dtype.Type(of))
		}
	})
}

func TestFlushModeZeroesSubnormalMomentsAndIsRestored(t *testing.T) {
	if flushBits == 0 {
		t.Skip("this architecture has no flush mode")
	}
	forEachISA(t, func(t *testing.T, s *Set) {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		first := func() float32 {
			var w, g, m, v [call.Multiple]float32
			m[0] = 0x1p-126
			streams := call.Streams{unsafe.Pointer(&w), unsafe.Pointer(&g), unsafe.Pointer(&m), unsafe.Pointer(&v)}
			var args call.Update[float32]
			for i := range args.Coefficients {
				args.Coefficients[i] = 0.5
			}
			s.Fused(rules.Adam, rule.Float32)(&streams, &args, call.Multiple)
			return m[0]
		}
		mode := SetFloatMode(true)
		flushed := first()
		mode.Restore()
		require.Zero(t, flushed)
		require.Equal(t, float32(0x1p-127), first())
	})
}

func TestAnInstructionSetThatTheCPULacksIsAnError(t *testing.T) {
	_, err := Named("altivec")
	require.ErrorContains(t, err, `GOPTIM_ISA is "altivec"`)
	isa, err := Named("portable")
	require.NoError(t, err)
	require.Equal(t, "portable", isa.Name)
}
