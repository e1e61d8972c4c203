// Package call defines the arguments of kernels. The generator reads field offsets from these types.
package call

import (
	"unsafe"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/rng"
	"goptim/gosrc/internal/rule"
)

// Multiple divides the element count of every kernel call: the widest loop takes this many at once.
const Multiple = 32

// Streams point at the first element of each array that a kernel walks. An update kernel finds a tensor at the
// index of its batch.Role.
type Streams [Results + 1]unsafe.Pointer

// Results is the stream of the Tiles in which an update kernel leaves the slots that have block scales. Their
// encoders need the new scales, which the kernel stores only at the end of each block.
const Results = batch.Counter

// TileLength is the number of elements staged at once. The float32 tiles of one update fit the L1 cache.
const TileLength = 1024

// Tiles hold float32 values by role. A cache line of padding keeps each tile in its own L1 sets.
type Tiles [batch.Elementwise][TileLength + 16]float32

// The streams of a codec, which converts between stored elements and float32.
const (
	Values = iota // float32
	Stored
	Extra // residuals or block scales
	Grads // float32, which the noise of a 16-bit format takes in
)

// Update holds the scalars of an update kernel.
type Update[T float32 | float64] struct {
	Coefficients [rule.MaxCoefficients]T
	rng.Noise
}

// The streams of one of Adafactor's kernels.
const (
	RowGrads = iota
	RowWeights
	Columns // their sums, their factors, or the products of those with the rows'
	RowTile // the worker's scratch
	RowSums
)

// Row holds the scalars of such a kernel.
type Row[T float32 | float64] struct {
	GradScale T
	Factor    T // the row's
	Limit     T // of a row's factor times a column's
	Decay     T
	StepSize  T
}

// The streams of a loop over one or two arrays.
const (
	Targets = iota
	Sources
)

// Average holds the scalars of such a loop, which only those that take means read.
type Average struct{ Terms, Offset, Beta, Gain float64 }

// The streams of the kernels that draw a mask. The first three are places in the sequence of a Mersenne Twister.
const (
	FirstWords = iota
	SecondWords
	MiddleWords
	Drawn // new words, or the mask
)

// SumLanes is the number of partial sums of a reduction. Element i joins sum i % SumLanes on every CPU.
const SumLanes = 16
