package call

// The streams of a program's primitive: its result, which may be one of its operands, then those, and then up to
// Hints arrays that it only prefetches. Requests in a burst between the loops would leave the arithmetic waiting.
const (
	Out   = 0
	In0   = 1
	Hint0 = In0 + 3
	Hints = 3
)

// HintsOf is the number of arrays that a primitive prefetches. One that waits for the divider has the time for more.
func HintsOf(slow bool) int {
	if slow {
		return Hints
	}
	return Hints - 1
}

// Operands holds the scalars of a primitive, which reads each operand as x*Scale + Shift.
type Operands[T float32 | float64] struct {
	Scale, Shift                 [3]T
	Factor, RootScale, RootShift T
}
