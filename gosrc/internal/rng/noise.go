package rng

// Stream identifies the rounding noise of one step of one parameter.
type Stream struct {
	Seed     uint64
	Position uint32
	Step     uint64
}

// Noise is what a kernel needs to compute the rounding noise of a run of elements.
type Noise struct {
	Key    uint32
	Index  uint32 // low half of the first element's row-major index
	Stride uint32 // from one element's index to the next's; 8-bit kernels take it as 1
	Salt   uint32 // read by kernels that round a single operand
}

// At keys the noise of the run that starts at an element. The run must not cross a multiple of 2^32.
//
// Philox draws a fresh key for each step, so an element's noise is uniform and independent across steps
// whatever hash spreads the key over elements. That lets kernels use a cheap one, which is in package format.
func (s Stream) At(element int64) Noise {
	words := Philox([4]uint32{uint32(s.Step), uint32(s.Step >> 32), s.Position, uint32(element >> 32)}, Key(s.Seed))
	return Noise{Key: words[0], Index: uint32(element), Stride: 1}
}
