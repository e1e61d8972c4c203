// Package shared holds the formulas that the CPython binding needs too, where entering Go would cost more than they do.
// gen/cshared prints this file as C, so each function returns one expression that reads the same in both languages.
package shared

// ParallelFrom is the number of elements below which waking other threads costs more than it saves.
const ParallelFrom = 1 << 15

// ClipEpsilon keeps a norm of 0 from dividing by it, and is torch's.
const ClipEpsilon = 1e-6

// ClipFactor is what gradients of some norm are multiplied by, to bring that within a limit. It is NaN if the norm is.
func ClipFactor(norm, maxNorm float64) float64 { return min(1, maxNorm/(norm+ClipEpsilon)) }

// ClipFactorAsTorch is ClipFactor with the roundings of torch's clip_grad_norm_, which multiplies by a reciprocal.
func ClipFactorAsTorch(norm, maxNorm float32) float32 {
	return min(1, 1/(norm+float32(ClipEpsilon))*maxNorm)
}

// Reach is the distance in elements from the first element of a dimension to its last.
func Reach(size, stride int64) int64 { return (size - 1) * stride }

// Holds reports whether a storage of some bytes has room for elements [low, high).
func Holds(bytes, elementSize, low, high int64) bool { return low >= 0 && high*elementSize <= bytes }
