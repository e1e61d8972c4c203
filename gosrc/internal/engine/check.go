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

// roles is a set, with a bit for each role.
type roles uint32

func rolesFrom(first batch.Role, count int) roles { return (1<<count - 1) << first }

func (e Engine) checkParam(p *batch.Param) error {
	of := p.Hyper.Rule
	needed := rolesFrom(batch.Weight, int(batch.Slot0)+len(of.Slots)) | rolesFrom(batch.Scalar0, len(of.Scalars))
	for role := range batch.RoleCount {
		var err error
		switch t, needs := p.Tensors[role], needed&rolesFrom(role, 1) != 0; {
		case t == nil && role == batch.Counter && needsCounter(p), t == nil && needs:
			err = errMissing
		case t == nil:
			continue
		case !needs && role != batch.Counter:
			err = errUnused
		default:
			if err = e.checkTensor(p, role, t); err == nil {
				needed |= companions(p, role, t.Type)
			}
		}
		if err != nil {
			return fmt.Errorf("%s %w", p.Name(role), err)
		}
	}
	if of.Program != nil && p.Tensors[batch.Weight].Device != batch.CPU {
		return errors.New("a program runs only on the CPU")
	}
	if of.Reduces {
		return checkWhole(p)
	}
	if p.Tensors[batch.Weight].Device == batch.Metal {
		return e.GPU.Check(p)
	}
	return nil
}

// companions are the later roles that a checked tensor calls for.
func companions(p *batch.Param, role batch.Role, stored dtype.Type) roles {
	switch {
	case role == batch.Weight && p.Hyper.Rounding == rule.Compensated && stored.IsNarrow():
		return rolesFrom(batch.Residual, 1)
	case role.IsSlot() && format.Of(stored).Block > 0:
		return rolesFrom(role.Scale(), 1)
	}
	return 0
}

// needsCounter holds for stochastic rounding too: noise that never changed would leave most weights where they are.
func needsCounter(p *batch.Param) bool {
	return p.Step == 0 && (p.Hyper.Rule.Counter || format.NeedsNoise(p))
}

func (e Engine) checkTensor(p *batch.Param, role batch.Role, t *batch.Tensor) error {
	if err := e.measure(t); err != nil {
		return err
	}
	weight := p.Tensors[batch.Weight]
	switch {
	case role == batch.Counter:
		return checkCounter(t)
	case role > batch.Counter:
		return checkScalar(t, p.Hyper.Rule.Scalars[role-batch.Scalar0].Output)
	case t.Device != weight.Device:
		return fmt.Errorf("is not on the device of %s", p.Name(batch.Weight))
	case role >= batch.Scale0:
		return format.Of(p.Tensors[role-batch.Scale0+batch.Slot0].Type).CheckScales(t, weight)
	case role.IsSlot() && p.Hyper.Rule.Slots[role-batch.Slot0].Reduced != 0:
		return checkReduced(t, weight, &p.Hyper.Rule.Slots[role-batch.Slot0])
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
