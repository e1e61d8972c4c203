package cpu

import (
	"math"
	"slices"
	"unsafe"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/format"
)

// dropSpoilt zeroes the new values of a measured slot that a non-finite gradient or weight has spoilt, and reports
// whether it looked for any. They would set their block's scale, and stop its other elements for good. A value
// that has merely overflowed stays, since it holds back a huge but finite first moment.
func (w *worker) dropSpoilt(t *tile, slot batch.Role, f *format.Format) bool {
	scales := unsafe.Slice((*float32)(t.scales(slot)), t.padded/t.block)
	if !slices.Contains(scales, f.SaturatedScale) {
		return false
	}
	weights, grads := w.widened(t, batch.Weight), w.widened(t, batch.Grad)
	values := w.singles[slot][:t.padded]
	for i, x := range values {
		sound := weights.finite(i) && grads.finite(i)
		if math.IsNaN(float64(x)) || math.IsInf(float64(x), 0) && !sound {
			values[i] = 0
		}
	}
	return true
}

// floats are a tile's float32 or float64 values.
type floats struct {
	first  unsafe.Pointer
	double bool
}

// widened reads the weight or the gradient as it is stored now.
func (w *worker) widened(t *tile, role batch.Role) floats {
	f := format.Of(t.Tensors[role].Type)
	if !f.Rounds() {
		return floats{first: t.stored[role], double: f.Type == dtype.Float64}
	}
	w.decode(t, role, f)
	return floats{first: unsafe.Pointer(&w.singles[role])}
}

func (f floats) finite(i int) bool {
	if f.double {
		return math.Abs(*at[float64](f.first, 8*i)) <= math.MaxFloat64
	}
	return math.Abs(float64(*at[float32](f.first, 4*i))) <= math.MaxFloat64
}
