package dtype

// Quantity is what a stored value means, which decides how it may be rounded.
type Quantity int

// The quantities.
const (
	Plain        Quantity = iota // a weight, a sample, or state that is no moment
	FirstMoment                  // the numerator of an update: safe to round toward zero
	SecondMoment                 // the denominator: never negative, and safe to round up
	QuantityCount
)

func (q Quantity) String() string { return [...]string{"Plain", "FirstMoment", "SecondMoment"}[q] }
