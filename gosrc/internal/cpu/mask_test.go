package cpu

import (
	"bytes"
	"encoding/binary"
	"math"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"goptim/gosrc/internal/kernel"
	"goptim/gosrc/internal/rng"
)

func seeded(seed uint32) rng.Twister {
	g := rng.Twister{Left: 1, Seeded: true, Words: [624]uint32{seed}}
	for i := uint32(1); i < 624; i++ {
		g.Words[i] = 1812433253*(g.Words[i-1]^g.Words[i-1]>>30) + i
	}
	return g
}

// nextWord is the paper's generator, a word at a time. It shares no code with the kernels.
func nextWord(g *rng.Twister) uint32 {
	if g.Left--; g.Left == 0 {
		for i := range g.Words {
			y := g.Words[i]&0x80000000 | g.Words[(i+1)%624]&0x7fffffff
			g.Words[i] = g.Words[(i+397)%624] ^ y>>1 ^ y&1*0x9908b0df
		}
		g.Left, g.Next = 624, 0
	}
	y := g.Words[g.Next]
	g.Next++
	y ^= y >> 11
	y ^= y << 7 & 0x9d2c5680
	y ^= y << 15 & 0xefc60000
	return y ^ y>>18
}

func nextUniform(g *rng.Twister) float64 {
	high := uint64(nextWord(g))
	return float64((high<<32|uint64(nextWord(g)))&(1<<53-1)) / (1 << 53)
}

func TestTheReferenceGivesTheWordThatTheCppStandardNames(t *testing.T) {
	g := seeded(5489)
	for range 9999 {
		nextWord(&g)
	}
	assert.Equal(t, uint32(4123659995), nextWord(&g))
}

func TestAMaskAndItsGeneratorEqualTheReference(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		start := seeded(rapid.Uint32().Draw(t, "seed"))
		for range rapid.OneOf(rapid.IntRange(0, 700), rapid.IntRange(622, 625)).Draw(t, "words read") {
			nextWord(&start)
		}
		m := Mask{
			Len:  rapid.OneOf(rapid.IntRange(0, 4000), rapid.SampledFrom([]int{311, 312, 313, 1024, 2048, 2080})).Draw(t, "length"),
			Size: rapid.SampledFrom([]int{1, 2, 4, 8}).Draw(t, "size"),
		}
		m.One = rapid.Uint64Min(1<<63).Draw(t, "one") >> (64 - 8*m.Size)
		// At the first element's own value, and just above it, only the low word decides.
		tie := nextUniform(new(start))
		m.Probability = rapid.OneOf(rapid.Float64Range(0, 1), rapid.SampledFrom([]float64{0, 1, tie, math.Nextafter(tie, 1)})).Draw(t, "p")

		fence := bytes.Repeat([]byte{0x55}, 8*rapid.IntRange(1, 8).Draw(t, "fence"))
		want, after := bytes.Clone(fence), start
		for range m.Len {
			var element [8]byte
			if nextUniform(&after) < m.Probability {
				binary.LittleEndian.PutUint64(element[:], m.One)
			}
			want = append(want, element[:m.Size]...)
		}
		want = append(want, fence...)

		for _, isa := range kernel.Supported() {
			got, g := bytes.Repeat(fence[:1], len(want)), start
			m.Data = unsafe.Pointer(&got[len(fence)])
			require.True(t, m.Draw(&g, isa.Set))
			require.True(t, bytes.Equal(want, got), isa.Name)
			require.Equal(t, after, g, isa.Name)
		}
	})
}

func TestAGeneratorWhoseCountersDisagreeIsLeftAlone(t *testing.T) {
	for _, counters := range [][2]int32{{100, 0}, {0, 625}, {626, -1}, {624, 624}} {
		g, out := seeded(1), [4]byte{7}
		g.Left, g.Next = counters[0], uint32(counters[1])
		before := g
		assert.False(t, Mask{Data: unsafe.Pointer(&out), Len: 4, Size: 1, One: 1}.Draw(&g, kernel.Supported()[0].Set), counters)
		assert.Equal(t, before, g)
		assert.Equal(t, [4]byte{7}, out)
	}
}
