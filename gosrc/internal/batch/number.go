package batch

import "goptim/gosrc/internal/dtype"

// Number reads a checked counter or scalar.
func (t *Tensor) Number() float64 {
	switch t.Type {
	case dtype.Float32:
		return float64(*(*float32)(t.Data()))
	case dtype.Int32:
		return float64(*(*int32)(t.Data()))
	case dtype.Int64:
		return float64(*(*int64)(t.Data()))
	default:
		return *(*float64)(t.Data())
	}
}

// SetNumber writes a checked counter or scalar.
func (t *Tensor) SetNumber(value float64) {
	switch t.Type {
	case dtype.Float32:
		*(*float32)(t.Data()) = float32(value)
	case dtype.Int32:
		*(*int32)(t.Data()) = int32(value)
	case dtype.Int64:
		*(*int64)(t.Data()) = int64(value)
	default:
		*(*float64)(t.Data()) = value
	}
}
