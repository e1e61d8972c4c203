package engine

import (
	"errors"
	"fmt"
	"math"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/kernel"
)

// A float32 that has reached this stays there when 1 is added.
const stalledFloat32 = 1 << 24

// checkNumber checks a counter or a scalar, except for its type and value.
func checkNumber(t *batch.Tensor) error {
	switch {
	case t.Device != batch.CPU:
		return errors.New("must be on the CPU")
	case t.Len != 1:
		return fmt.Errorf("has shape %s, but must hold one element", batch.ShapeText(t.Shape))
	}
	return nil
}

func checkScalar(t *batch.Tensor, output bool) error {
	if err := checkNumber(t); err != nil {
		return err
	}
	if t.Type != dtype.Float32 && t.Type != dtype.Float64 {
		return fmt.Errorf("is %v, but must be float32 or float64", t.Type)
	}
	if value := t.Number(); !output && !(math.Abs(value) <= math.MaxFloat64) {
		return fmt.Errorf("is %v, but must be finite", value)
	}
	return nil
}

// prefetchCounter asks for a counter that a later check will read. Each lies in another cache line, and often page.
func prefetchCounter(unchecked []batch.Param) {
	const ahead = 4
	if len(unchecked) > ahead && unchecked[ahead].Tensors[batch.Counter] != nil {
		kernel.Prefetch(unchecked[ahead].Tensors[batch.Counter].Base, 1)
	}
}

func checkCounter(t *batch.Tensor) error {
	if err := checkNumber(t); err != nil {
		return err
	}
	limit := float64(1 << 53)
	switch {
	case t.Type == dtype.Int32:
		limit = math.MaxInt32
	case t.Type != dtype.Float32 && t.Type != dtype.Float64 && t.Type != dtype.Int64:
		return fmt.Errorf("is %v, but must be float32, float64, int32 or int64", t.Type)
	}
	count := t.Number()
	if !(count >= 0 && count < limit) {
		return fmt.Errorf("is %v, but must be at least 0 and below %v", count, limit)
	}
	if t.Type == dtype.Float32 && count >= stalledFloat32 {
		return fmt.Errorf("is %.0f, which float32 cannot advance: make it float64 or int64", count)
	}
	return nil
}
