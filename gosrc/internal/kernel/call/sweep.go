package call

// The streams of a kernel that adds a multiple of one vector to a direction, and takes its dot product with another.
const (
	SweepDirection = iota
	SweepAdded
	SweepDotted
	SweepSums
)

// Sweep holds the scalars of such a kernel.
type Sweep[T float32 | float64] struct {
	Factor T
}
