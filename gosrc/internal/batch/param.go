package batch

import (
	"fmt"
	"slices"

	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/rng"
	"goptim/gosrc/internal/rule"
)

// Role is the part a tensor plays in a parameter. It is also the tensor's place among a kernel's streams.
type Role int

// The roles.
const (
	Weight    Role = 0
	Grad      Role = 1
	Slot0     Role = 2                      // the first of the rule's slots
	Residual       = Slot0 + rule.MaxSlots  // compensated 16-bit weights only
	Scale0         = Residual + 1           // the block scales of Slot0
	Counter        = Scale0 + rule.MaxSlots // steps taken so far: one element, on the CPU
	Scalar0        = Counter + 1            // the first of the rule's scalars: one element, on the CPU
	RoleCount      = Scalar0 + rule.MaxScalars

	// Elementwise is the number of roles with one element per weight, which come first.
	Elementwise = Scale0
)

// Slot is the role of one of a rule's slots.
func Slot(index int) Role { return Slot0 + Role(index) }

// IsSlot reports whether the role is one of the slots.
func (r Role) IsSlot() bool { return r >= Slot0 && r < Residual }

// Scale is the role that holds the block scales of a slot.
func (r Role) Scale() Role { return r - Slot0 + Scale0 }

// Quantity is what a role's values mean under a rule.
func (r Role) Quantity(of *rule.Rule) dtype.Quantity {
	if r.IsSlot() {
		return of.Slots[r-Slot0].Quantity
	}
	return dtype.Plain
}

// Salt gives the weight or a slot its own rounding noise.
func (r Role) Salt(of *rule.Rule) uint32 {
	if r.IsSlot() {
		return of.Salt(int(r - Slot0))
	}
	return rule.SaltWeight
}

// Param is one weight tensor, or a piece of one, with its gradient and state. Absent roles are nil.
type Param struct {
	Tensors  [RoleCount]*Tensor
	Indices  *Tensor // if the gradient is sparse: the weight's row that each of its rows belongs to
	Hyper    *rule.Hyper
	Step     int64  // this step's number, from 1, if there is no Counter; 0 for none
	First    int64  // the row-major index of the piece's first element in the whole tensor; keys the rounding noise
	Position uint32 // among the optimizer's parameters; keys the rounding noise
	Fresh    bool   // the state was just made
	Hold     bool   // the counter and the scalars are read but not advanced, since another piece follows
}

// Name is what users call the tensor in a role.
func (p *Param) Name(r Role) string {
	of := p.Hyper.Rule
	switch {
	case r == Weight && of.Output != "":
		return of.Output
	case r == Weight:
		return "the weight"
	case r == Grad:
		return "the gradient"
	case r == Residual:
		return "compensation"
	case r == Counter:
		return "step"
	case r >= Scalar0 && int(r-Scalar0) < len(of.Scalars):
		return of.Scalars[r-Scalar0].Name
	case r >= Scalar0:
		return fmt.Sprintf("scalars[%d]", r-Scalar0)
	case r >= Scale0:
		return p.Name(r-Scale0+Slot0) + "_scale"
	case int(r-Slot0) < len(of.Slots):
		return of.Slots[r-Slot0].Name
	}
	return fmt.Sprintf("slots[%d]", r-Slot0)
}

// CheckShape says, as a predicate, how a measured tensor differs in shape from the weight.
func (p *Param) CheckShape(t *Tensor) error {
	if weight := p.Tensors[Weight]; !slices.Equal(t.Shape, weight.Shape) {
		return fmt.Errorf("has shape %s, but %s has shape %s", ShapeText(t.Shape), p.Name(Weight), ShapeText(weight.Shape))
	}
	return nil
}

// CheckWritten is CheckShape for a tensor that a step writes.
func (p *Param) CheckWritten(t *Tensor) error {
	if err := p.CheckShape(t); err != nil || !t.Repeats() {
		return err
	}
	return ErrRepeats
}

// Batch is the input and the result of one step.
type Batch struct {
	Params    []Param
	GradScale float64 // multiplies every gradient
	Seed      uint64  // of the rounding noise

	MaxNorm      float64 // clips the scaled gradients to this norm; 0 for no clipping
	OtherSquares float64 // the sum of squares of the gradients that count toward the norm but are not here
	CheckOnly    bool    // nothing is written, and no norm is taken

	Norm    float64 // result: of the scaled gradients before clipping, if MaxNorm is set
	Skipped bool    // result: the norm was not finite, so nothing was written
}

// Update is a validated parameter with the coefficients of its next step.
type Update struct {
	*Param
	Coefficients *rule.Coefficients
	Noise        rng.Stream
	Lookups      []Lookup  // of a sparse gradient, sorted by row and then by place
	Totals       []float64 // of its program's sums, once those are taken
	// Ordered marks memory shared with another update: such updates run one after another, in batch order.
	Ordered bool
	// Serial marks elements that may share memory within the update: one thread must take all of it.
	Serial bool
}

// Error reports what is wrong with one parameter, or with one tensor of a list.
type Error struct {
	Index int
	Cause error
}

func (e *Error) Error() string { return fmt.Sprintf("parameter %d: %v", e.Index, e.Cause) }

func (e *Error) Unwrap() error { return e.Cause }
