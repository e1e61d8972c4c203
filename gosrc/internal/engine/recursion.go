package engine

import (
	"errors"
	"fmt"
	"runtime/debug"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/cpu"
	"goptim/gosrc/internal/dtype"
)

// TwoLoops runs the recursion of L-BFGS. The direction and the alphas must share no memory with the history.
func (e Engine) TwoLoops(r *batch.Recursion) (err error) {
	defer cpu.Recover(debug.SetPanicOnFault(true), &err)
	if err := checkRecursion(r); err != nil {
		return &batch.Error{Cause: err}
	}
	return cpu.TwoLoops(r, e.Threads)
}

func checkRecursion(r *batch.Recursion) error {
	of, entries := r.Direction.Type, len(r.Steps)
	if of != dtype.Float32 && of != dtype.Float64 {
		return fmt.Errorf("the gradient is %v, not float32 or float64", of)
	}
	if entries == 0 || len(r.Changes) != entries || len(r.Rhos) != entries {
		return errors.New("the history is empty, or its lists differ in length")
	}
	if err := r.Direction.Measure(); err != nil {
		return fmt.Errorf("the gradient %w", err)
	}
	for _, part := range []struct {
		name    string
		tensors []*batch.Tensor
		length  int64
	}{
		{"the gradient", []*batch.Tensor{r.Direction}, r.Direction.Len},
		{"al", []*batch.Tensor{r.Alphas}, int64(entries)},
		{"an entry of old_stps", r.Steps, r.Direction.Len},
		{"an entry of old_dirs", r.Changes, r.Direction.Len},
		{"an entry of ro", r.Rhos, 1},
	} {
		for _, t := range part.tensors {
			if err := checkVector(t, of, part.length); err != nil {
				return fmt.Errorf("%s %w", part.name, err)
			}
		}
	}
	return nil
}

func checkVector(t *batch.Tensor, of dtype.Type, length int64) error {
	switch err := t.Measure(); {
	case err != nil:
		return err
	case t.Device != batch.CPU || !t.RowMajor:
		return errors.New("is not contiguous on the CPU")
	case t.Type != of:
		return fmt.Errorf("is %v, but the gradient is %v", t.Type, of)
	case t.Len != length:
		return fmt.Errorf("has %d elements, not %d", t.Len, length)
	}
	return nil
}
