package rng

import "math"

// The parameters of MT19937, the Mersenne Twister of Matsumoto and Nishimura (1998), which is torch's CPU generator.
// Word k + TwisterLength of its sequence comes from words k, k + 1 and k + TwisterMiddle.
const (
	TwisterLength = 624
	TwisterMiddle = 397
	TwisterMatrix = 0x9908B0DF
)

// Twister is a generator as torch lays it out in memory.
type Twister struct {
	Seed   uint64
	Left   int32 // one more than the words that are still unread
	Seeded bool
	Next   uint32
	Words  [TwisterLength]uint32
}

// Used counts the words that have been read. It is false for counters that disagree, as only an edited state's do.
func (t *Twister) Used() (int, bool) {
	used := TwisterLength + 1 - int(t.Left)
	return used, t.Left == 1 || t.Left > 1 && used == int(t.Next)
}

// SetUsed takes 1 to TwisterLength, since torch makes new words only when it needs the first of them.
func (t *Twister) SetUsed(used int) { t.Next, t.Left = uint32(used), int32(TwisterLength+1-used) }

// Chance holds the scalars of the kernels that draw a mask. An element takes two words, the high one first. It is One
// if their low 53 bits are less than a limit, and otherwise zero.
type Chance struct {
	High, Low uint32 // of the limit
	One       uint32
}

// NewChance takes a probability from 0 to 1.
func NewChance(probability float64, one uint32) Chance {
	limit := uint64(math.Ceil(probability * 0x1p53))
	return Chance{High: uint32(limit >> 32), Low: uint32(limit), One: one}
}
