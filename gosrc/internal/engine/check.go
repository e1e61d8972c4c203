package engine

import (
	"errors"
	"fmt"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/format"
	"goptim/gosrc/internal/rule"
)

// checkPlace checks where an update lies among the steps and within its tensor.
func checkPlace(p *batch.Param) error {
	switch {
	case p.Step < 0 || p.Step > 1<<53:
		return &rule.RangeError{Name: "step", Value: float64(p.Step), Want: "from 0 to 2^53"}
	case p.First < 0 || p.First > 1<<56:
		return &rule.RangeError{Name: "first", Value: float64(p.First), Want: "from 0 to 2^56"}
	}
	return nil
}

// The errors below read as predicates, to follow a tensor's name.

var (
	errMissing = errors.New("is missing")
	errUnused  = errors.New("was given, but this rule, rounding and dtype have no use for it")
)

func (e Engine) checkParam(p *batch.Param, stallCounters bool) error {
	for role := range batch.RoleCount {
		var err error
		switch t, needed := p.Tensors[role], needs(p, role); {
		case t == nil && !needed:
			continue
		case t == nil:
			err = errMissing
		case !needed && role != batch.Counter:
			err = errUnused
		default:
			err = e.checkTensor(p, role, t, stallCounters)
		}
		if err != nil {
			return fmt.Errorf("%s %w", p.Name(role), err)
		}
	}
	if p.Tensors[batch.Weight].Device == batch.Metal {
		return e.GPU.Check(p)
	}
	return nil
}

// needs reports whether a parameter must have a role, given that those before it passed.
func needs(p *batch.Param, role batch.Role) bool {
	switch {
	case role < batch.Residual:
		return int(role-batch.Slot0) < len(p.Hyper.Rule.Slots)
	case role == batch.Residual:
		return p.Hyper.Rounding == rule.Compensated && p.Tensors[batch.Weight].Type.IsNarrow()
	case role < batch.Counter:
		slot := p.Tensors[role-batch.Scale0+batch.Slot0]
		return slot != nil && format.Of(slot.Type).Block > 0
	case role == batch.Counter:
		// Noise that never changed would leave most weights where they are.
		return p.Step == 0 && (p.Hyper.Rule.Counter || format.NeedsNoise(p))
	default:
		return int(role-batch.Scalar0) < len(p.Hyper.Rule.Scalars)
	}
}

func (e Engine) checkTensor(p *batch.Param, role batch.Role, t *batch.Tensor, stallCounters bool) error {
	if err := e.measure(t); err != nil {
		return err
	}
	weight := p.Tensors[batch.Weight]
	switch {
	case role == batch.Counter:
		return checkCounter(t, stallCounters)
	case role > batch.Counter:
		return checkScalar(t)
	case t.Device != weight.Device:
		return fmt.Errorf("is not on the device of %s", p.Name(batch.Weight))
	case role >= batch.Scale0:
		return format.Of(p.Tensors[role-batch.Scale0+batch.Slot0].Type).CheckScales(t, weight)
	case role.IsSlot() && format.Of(t.Type) != nil:
		return format.Of(t.Type).CheckSlot(p, &p.Hyper.Rule.Slots[role-batch.Slot0], t)
	case role == batch.Residual && t.Type != dtype.Int16:
		return fmt.Errorf("is %v, but must be int16", t.Type)
	case role != batch.Residual && !t.Type.IsFloat():
		return notFloat(t)
	case role == batch.Grad && p.Indices != nil:
		return checkValues(p, t)
	case role == batch.Grad:
		return p.CheckShape(t)
	}
	return p.CheckWritten(t)
}

func (e Engine) measure(t *batch.Tensor) error {
	if t.Device == batch.Metal && e.GPU == nil {
		return errors.New("is on Metal, which this caller has no back end for")
	}
	return t.Measure()
}

func (e Engine) checkFloats(t *batch.Tensor) error {
	if err := e.measure(t); err != nil || t.Type.IsFloat() {
		return err
	}
	return notFloat(t)
}

func notFloat(t *batch.Tensor) error {
	return fmt.Errorf("is %v, but must be float32, float16, bfloat16 or float64", t.Type)
}
