package engine

import (
	"errors"
	"fmt"
	"slices"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/rule"
)

// checkWhole checks a parameter whose rule takes sums over the whole tensor.
func checkWhole(p *batch.Param) error {
	if p.Tensors[batch.Weight].Device != batch.CPU || p.First != 0 || p.Indices != nil {
		return errors.New("this rule steps only whole, dense tensors on the CPU")
	}
	return nil
}

// checkReduced checks a slot that has one element for each row or column. Its error reads as a predicate.
func checkReduced(t, weight *batch.Tensor, slot *rule.Slot) error {
	if len(weight.Shape) < 2 {
		return errors.New("needs a weight of two or more dimensions")
	}
	want, dimension := slices.Clone(weight.Shape), len(weight.Shape)+slot.Reduced
	if want[dimension] = 1; slot.Squeezed {
		want = slices.Delete(want, dimension, dimension+1)
	}
	switch {
	case t.Type != dtype.Float32 && t.Type != dtype.Float64:
		return fmt.Errorf("is %v, but must be float32 or float64", t.Type)
	case !slices.Equal(t.Shape, want):
		return fmt.Errorf("has shape %s, but a weight of shape %s needs %s",
			batch.ShapeText(t.Shape), batch.ShapeText(weight.Shape), batch.ShapeText(want))
	case t.Repeats():
		return batch.ErrRepeats
	}
	return nil
}
