package rule

import (
	"slices"

	"goptim/gosrc/internal/dtype"
)

// Rounding says how results become 16-bit values. The values are part of the C ABI.
type Rounding int32

// The rounding modes. The first three direct the rounding of a moment that is too small for its type, so that a
// second moment stays positive and a first one can reach zero.
const (
	Nearest Rounding = iota
	Stochastic
	// Compensated keeps what a weight's rounding drops, and rounds 16-bit state stochastically.
	Compensated
	// Cast is Nearest with no directed rounding, so that state holds what torch would store.
	Cast
	// Unbiased is Stochastic with no directed rounding.
	Unbiased
	RoundingCount
)

// RoundingNames are the names of the constants.
var RoundingNames = [RoundingCount]string{"Nearest", "Stochastic", "Compensated", "Cast", "Unbiased"}

// Dithers reports whether 16-bit weights are rounded stochastically.
func (r Rounding) Dithers() bool { return r == Stochastic || r == Unbiased }

// Undirected reports whether moments are rounded as weights are.
func (r Rounding) Undirected() bool { return r == Cast || r == Unbiased }

// Mix is a combination of stored types and a rounding mode.
type Mix struct {
	Weights  dtype.Type // gradients have it too
	State    dtype.Type // of the slots that are not Wide; Float32 if there are none
	Rounding Rounding   // as Rule.Simplest leaves it
}

// Float32 is the mix that every rule has a kernel for.
var Float32 = Mix{Weights: dtype.Float32, State: dtype.Float32, Rounding: Nearest}

// Simplest is the mix with the first rounding mode that gives the same bits, so that such modes share a kernel.
func (r *Rule) Simplest(m Mix) Mix {
	mayBeDirected := func(s Slot) bool { return !s.Wide && s.Quantity != dtype.Plain }
	switch {
	case !m.Weights.IsNarrow() && !m.State.IsNarrow():
		m.Rounding = Nearest
	case !m.Rounding.Undirected(), m.State.IsNarrow() && slices.ContainsFunc(r.Slots, mayBeDirected):
	case m.Rounding == Cast:
		m.Rounding = Nearest
	default:
		m.Rounding = Stochastic
	}
	return m
}
