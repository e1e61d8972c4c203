// Package dtype names the element types and converts 16-bit floats one value at a time.
package dtype

import "fmt"

// Type is an element type. The values are part of the C ABI.
type Type int32

// The element types.
const (
	Float32 Type = iota
	Float16
	BFloat16
	Float64
	Int8  // block-quantised moments
	Int16 // what compensated rounding keeps
	Int32 // step counters
	Int64 // step counters
	Count
)

var (
	names = [Count]string{"float32", "float16", "bfloat16", "float64", "int8", "int16", "int32", "int64"}
	sizes = [Count]int{4, 2, 2, 8, 1, 2, 4, 8}
)

// Known reports whether t is one of the element types.
func (t Type) Known() bool { return t >= 0 && t < Count }

// Size is the width of one element in bytes.
func (t Type) Size() int { return sizes[t] }

// IsFloat reports whether t is a floating-point type.
func (t Type) IsFloat() bool { return t >= Float32 && t <= Float64 }

// IsNarrow reports whether t is a 16-bit floating-point type.
func (t Type) IsNarrow() bool { return t == Float16 || t == BFloat16 }

func (t Type) String() string {
	if !t.Known() {
		return fmt.Sprintf("dtype %d", int32(t))
	}
	return names[t]
}

// QuantBlock is the number of consecutive Int8 elements that share one scale.
const QuantBlock = 128
