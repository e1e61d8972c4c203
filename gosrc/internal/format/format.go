// Package format holds each way of storing weights and state: its type and block size, its checks, and the
// formulas of its codecs, from which the generator builds kernels.
package format

import (
	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rule"
)

// Format is one way of storing values.
type Format struct {
	Type dtype.Type
	Name string // of the constant in package dtype
	// Block is the number of consecutive elements that share a float32 scale, or 0 if there are no scales.
	Block int64
	// SaturatedScale is the scale of a block that holds an infinity or a NaN.
	SaturatedScale float32
	// CheckSlot says why a measured tensor cannot be a slot of a parameter, as a predicate to follow its name.
	CheckSlot func(p *batch.Param, slot *rule.Slot, t *batch.Tensor) error

	// Load widens an element to the type of the arithmetic.
	Load func(at Place, q dtype.Quantity) ir.F
	// Store rounds to nearest. A format without it dithers in every mode.
	Store func(k *ir.Kernel, at Place, x ir.F, q dtype.Quantity)
	// Dither rounds stochastically, and is nil if the format never rounds. The kernel must take an rng.Noise.
	// Under scales, Measure must have finished first.
	Dither func(k *ir.Kernel, at Place, x ir.F, q dtype.Quantity, r Random)
	// Measure stores the scales, if there are any.
	Measure func(k *ir.Kernel, at Place, x ir.F)
	// Join and Split load and store a compensated weight, if the format has those.
	Join  func(at Place) ir.F
	Split func(k *ir.Kernel, at Place, master ir.F)
}

// Place is the streams that hold a tensor.
type Place struct {
	Stored ir.Stream
	Extra  ir.Stream // block scales, or a weight's residuals
	// ShortNaNs promises that any NaN to store has nothing in its low half, which saves a bfloat16 its QuietNaN.
	ShortNaNs bool
}

// Random is what an operand's noise takes in, besides the key, the element's index and the value to round.
type Random struct {
	Grad ir.F // which a format that has blocks ignores
	Salt ir.U
}

// All lists the formats.
var All = []*Format{&float32s, &float16s, &bfloat16s, &float64s, &int8Blocks}

var byType = func() (formats [dtype.Count]*Format) {
	for _, f := range All {
		formats[f.Type] = f
	}
	return formats
}()

// Of is the format whose elements have a known type, or nil.
func Of(t dtype.Type) *Format { return byType[t] }

// Rounds reports whether the format is narrower than float32, and so has codecs.
func (f *Format) Rounds() bool { return f.Dither != nil }

// At places a tensor in two streams, which usually come from main memory if far is set.
func (f *Format) At(stored, extra int, far bool) Place {
	at := Place{Stored: ir.Stream{Index: stored, Size: f.Type.Size(), Far: far}, Extra: ir.Stream{Index: extra}}
	if f.Block == 0 {
		at.Extra = ir.Stream{Index: extra, Size: dtype.Int16.Size(), Signed: true, Far: far}
	}
	return at
}

// Dithers reports whether a tensor in a role is rounded stochastically.
func (f *Format) Dithers(role batch.Role, mode rule.Rounding) bool {
	switch {
	case !f.Rounds():
		return false
	case role.IsSlot():
		return f.Store == nil || mode.Dithers() || mode == rule.Compensated
	default:
		return role == batch.Weight && mode.Dithers()
	}
}

// RoundsAs is the quantity whose rounding a tensor in a role gets. Only moments are ever rounded in one direction.
func (f *Format) RoundsAs(role batch.Role, of *rule.Rule, mode rule.Rounding) dtype.Quantity {
	if f.Block == 0 && mode.Undirected() {
		return dtype.Plain
	}
	return role.Quantity(of)
}

// NeedsNoise reports whether any tensor of a checked parameter is rounded stochastically.
func NeedsNoise(p *batch.Param) bool {
	for role, t := range p.Tensors[:batch.Residual] {
		if t != nil && Of(t.Type).Dithers(batch.Role(role), p.Hyper.Rounding) {
			return true
		}
	}
	return false
}
