package engine

// The checks of a parameter that has a sparse gradient. Their errors read as predicates where check.go's do.

import (
	"errors"
	"fmt"
	"slices"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/cpu"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/format"
)

// checkValues checks a sparse gradient's measured values and its indices against the measured weight.
func checkValues(p *batch.Param, values *batch.Tensor) error {
	weight := p.Tensors[batch.Weight]
	switch {
	case !p.Hyper.Rule.Lazy:
		return fmt.Errorf("is sparse, but %s cannot step only some rows", p.Hyper.Rule.Name)
	case weight.Device != batch.CPU:
		return errors.New("is sparse, which only the CPU's kernels take")
	}
	if err := checkIndices(p.Indices, weight); err != nil {
		return fmt.Errorf("is sparse, and its tensor of indices %w", err)
	}
	count, row := p.LookupCount(), weight.Shape[p.IndexedDims():]
	if len(values.Shape) == 0 || values.Shape[0] != count || !slices.Equal(values.Shape[1:], row) {
		return fmt.Errorf("has values of shape %s, but %d rows of a weight of shape %s have shape %s",
			batch.ShapeText(values.Shape), count, batch.ShapeText(weight.Shape),
			batch.ShapeText(slices.Concat([]int64{count}, row)))
	}
	return nil
}

func checkIndices(indices, weight *batch.Tensor) error {
	if err := indices.Measure(); err != nil {
		return err
	}
	rank, weightRank := len(indices.Shape), int64(len(weight.Shape))
	switch {
	case indices.Device != batch.CPU:
		return errors.New("must be on the CPU")
	case indices.Type != dtype.Int64 && indices.Type != dtype.Int32:
		return fmt.Errorf("is %v, but must be int64 or int32", indices.Type)
	case rank == 1 && weightRank >= 1, rank == 2 && weightRank >= indices.Shape[0]:
		if count := indices.Shape[rank-1]; count > cpu.MaxLookups {
			return fmt.Errorf("has %d lookups, but may have at most %d", count, int64(cpu.MaxLookups))
		}
		return nil
	}
	return fmt.Errorf("has shape %s, which cannot index a weight of shape %s",
		batch.ShapeText(indices.Shape), batch.ShapeText(weight.Shape))
}

// checkBlocks refuses state whose scales would be shared between a row that steps and one that does not.
func checkBlocks(p *batch.Param) error {
	if p.Tensors[batch.Weight].Len == 0 {
		return nil
	}
	for i := range p.Hyper.Rule.Slots {
		role := batch.Slot(i)
		if block := format.Of(p.Tensors[role].Type).Block; block > 0 && p.RowWidth()%block != 0 {
			return fmt.Errorf("%s is 8-bit, so a sparse gradient needs rows of a multiple of %d elements, not %d",
				p.Name(role), block, p.RowWidth())
		}
	}
	return nil
}

// sortLookups gives each update that has a sparse gradient its lookups, or refuses an index outside its weight.
func (e Engine) sortLookups(p *plan) error {
	for i := range p.updates {
		u := &p.updates[i]
		if u.Indices == nil {
			continue
		}
		if err := checkBlocks(u.Param); err != nil {
			return &batch.Error{Index: i, Cause: err}
		}
		lookups, err := p.sorter.Sort(u.Param, e.Threads)
		if errors.As(err, new(*cpu.IndexError)) {
			return &batch.Error{Index: i, Cause: err}
		}
		if err != nil {
			return err
		}
		u.Lookups = lookups
	}
	return nil
}

// sparseSquares adds up the squares of the sparse gradients, each after its repeated rows are summed.
func (e Engine) sparseSquares(p *plan) (sum float64, err error) {
	for i := range p.updates {
		if u := &p.updates[i]; len(u.Lookups) > 0 {
			squares, err := cpu.SumRowSquares(u, e.Threads)
			if err != nil {
				return 0, err
			}
			sum += squares
		}
	}
	return sum, nil
}
