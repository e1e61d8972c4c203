package cpu

import (
	"sync"
	"unsafe"

	"goptim/gosrc/internal/kernel"
	"goptim/gosrc/internal/kernel/call"
	"goptim/gosrc/internal/rng"
)

// Mask is consecutive elements, each of which is to be One with a probability, and otherwise zero.
type Mask struct {
	Data        unsafe.Pointer
	Len         int
	Size        int    // of an element: 1, 2, 4 or 8 bytes
	One         uint64 // as an element's bits
	Probability float64
}

// twisterWords are a generator's words, then a tile's pairs, the rest of their last generation, and the kernels' padding.
type twisterWords [2*rng.TwisterLength + 2*tileLength + 2*call.Multiple]uint32

// drawing is the scratch memory of one mask.
type drawing struct {
	words   *twisterWords // allocated alone, which aligns it to a cache line
	used    int
	tile    [tileLength]uint32
	streams call.Streams
	chance  rng.Chance
	kernels *kernel.Set
}

var drawings = sync.Pool{New: func() any { return &drawing{words: new(twisterWords)} }}

// Draw fills the mask as torch's bernoulli_ would, and leaves the generator as that would. It reports false, having
// changed nothing, if the generator's counters disagree. One thread does it all, since each word needs earlier ones.
func (m Mask) Draw(from *rng.Twister, kernels *kernel.Set) bool {
	used, ok := from.Used()
	if !ok || m.Len == 0 {
		return ok
	}
	d := drawings.Get().(*drawing)
	copy(d.words[:], from.Words[:])
	d.used, d.kernels, d.chance = used, kernels, rng.NewChance(m.Probability, uint32(m.One))
	for first := 0; first < m.Len; first += tileLength {
		out, n := unsafe.Add(m.Data, first*m.Size), min(tileLength, m.Len-first)
		switch tile := unsafe.Pointer(&d.tile); {
		case m.Size == 8:
			d.chance.One = 1
			d.draw(tile, 4, n)
			for i, bit := range d.tile[:n] {
				*at[uint64](out, 8*i) = m.One * uint64(bit)
			}
		case n%call.Multiple != 0:
			d.draw(tile, m.Size, n)
			copy(unsafe.Slice((*byte)(out), n*m.Size), unsafe.Slice((*byte)(tile), n*m.Size))
		default:
			d.draw(out, m.Size, n)
		}
	}
	copy(from.Words[:], d.words[:])
	from.SetUsed(d.used)
	d.streams = call.Streams{}
	drawings.Put(d)
	return true
}

// draw uses up the words of n elements, and writes those with their padding.
func (d *drawing) draw(out unsafe.Pointer, size, n int) {
	word := func(index int) unsafe.Pointer { return unsafe.Pointer(&d.words[index]) }
	end := d.used + 2*n
	fresh := (end - 1) / rng.TwisterLength * rng.TwisterLength
	s := &d.streams
	s[call.FirstWords], s[call.SecondWords], s[call.MiddleWords] = word(0), word(1), word(rng.TwisterMiddle)
	s[call.Drawn] = word(rng.TwisterLength)
	d.kernels.Twist(s, &d.chance, roundUp(fresh, call.Multiple))

	s[call.FirstWords], s[call.SecondWords], s[call.Drawn] = word(d.used), word(d.used+1), out
	d.kernels.Mask[size](s, &d.chance, roundUp(n, call.Multiple))

	copy(d.words[:rng.TwisterLength], d.words[fresh:])
	d.used = end - fresh
}
