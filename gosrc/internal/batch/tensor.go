// Package batch describes the work of one call: tensors, the parameters they form, and what is wrong with them.
package batch

import (
	"errors"
	"fmt"
	"math/bits"
	"strings"
	"unsafe"

	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/shared"
)

// Device says where a tensor's memory is. The values are part of the C ABI.
type Device int32

// The devices.
const (
	CPU Device = iota
	Metal
)

// Tensor is a view of memory that the caller owns. It need not be aligned: weights mapped from a file often are not.
type Tensor struct {
	Base    unsafe.Pointer // start of the storage; on Metal, the id<MTLBuffer>
	Bytes   int64          // size of the storage
	Offset  int64          // of the first element, in elements
	Shape   []int64
	Strides []int64 // in elements; nil means row-major
	Type    dtype.Type
	Device  Device

	// Set by Measure.
	Len       int64
	Low, High int64 // the view lies within elements [Low, High) of the storage
	RowMajor  bool  // contiguous in the order of Shape
}

// maxExtent keeps every product and sum of sizes, strides and offsets far from overflow.
const maxExtent = 1 << 56

var errTooLarge = errors.New("has a size, stride or offset past 2^56")

// Measure checks that the view lies inside its storage, and fills in the derived fields.
// Its error reads as a predicate, to follow the tensor's name.
func (t *Tensor) Measure() error {
	switch {
	case !t.Type.Known():
		return fmt.Errorf("has unknown %v", t.Type)
	case t.Device != CPU && t.Device != Metal:
		return fmt.Errorf("is on unknown device %d", t.Device)
	case t.Strides != nil && len(t.Strides) != len(t.Shape):
		return fmt.Errorf("has %d strides for %d dimensions", len(t.Strides), len(t.Shape))
	case t.Offset < -maxExtent || t.Offset > maxExtent:
		return errTooLarge
	}
	if err := t.measureExtent(); err != nil || t.Len == 0 {
		return err
	}
	size := int64(t.Type.Size())
	if t.Base == nil || !shared.Holds(t.Bytes, size, t.Low, t.High) {
		return fmt.Errorf("spans bytes %d to %d of a storage that holds %d: was the storage freed or resized?",
			t.Low*size, t.High*size, t.storageBytes())
	}
	return nil
}

func (t *Tensor) storageBytes() int64 {
	if t.Base == nil {
		return 0
	}
	return t.Bytes
}

func (t *Tensor) measureExtent() error {
	t.Len, t.Low, t.High, t.RowMajor = 1, t.Offset, t.Offset+1, true
	for _, size := range t.Shape {
		if size < 0 {
			return fmt.Errorf("has a negative size in shape %v", t.Shape)
		}
		if size == 0 {
			t.Len, t.High = 0, t.Low
		}
	}
	for d := len(t.Shape) - 1; d >= 0 && t.Len > 0; d-- {
		size, stride := t.Shape[d], t.Len
		if size == 1 {
			continue
		}
		if t.Strides != nil {
			stride = t.Strides[d]
		}
		if !productFits(t.Len, size) || !productFits(max(stride, -stride), size) {
			return errTooLarge
		}
		t.RowMajor = t.RowMajor && stride == t.Len
		t.Len *= size
		t.Low += min(shared.Reach(size, stride), 0)
		t.High += max(shared.Reach(size, stride), 0)
		if t.High-t.Low > maxExtent {
			return errTooLarge
		}
	}
	return nil
}

func productFits(a, b int64) bool {
	hi, lo := bits.Mul64(uint64(a), uint64(b))
	return hi == 0 && lo <= maxExtent
}

// Data is the address of a CPU tensor's first element.
func (t *Tensor) Data() unsafe.Pointer { return unsafe.Add(t.Base, t.Offset*int64(t.Type.Size())) }

// Stride is the distance in elements between neighbours along dimension d.
func (t *Tensor) Stride(d int) int64 {
	if t.Strides != nil {
		return t.Strides[d]
	}
	stride := int64(1)
	for _, size := range t.Shape[d+1:] {
		stride *= size
	}
	return stride
}

// SameLayout reports whether two measured tensors of one shape place their elements alike.
func (t *Tensor) SameLayout(other *Tensor) bool {
	if t.RowMajor || other.RowMajor {
		return t.RowMajor == other.RowMajor
	}
	for d, size := range t.Shape {
		if size > 1 && t.Strides[d] != other.Strides[d] {
			return false
		}
	}
	return true
}

// Dense reports whether a measured tensor fills [Low, High) exactly, in any order of dimensions.
func (t *Tensor) Dense() bool {
	return t.RowMajor || t.High-t.Low == t.Len && t.Low == t.Offset && t.Distinct()
}

// Distinct reports whether the strides of a measured tensor nest, which gives each element its own address.
func (t *Tensor) Distinct() bool {
	if t.RowMajor {
		return true
	}
	for d, size := range t.Shape {
		stride, inner := max(t.Strides[d], -t.Strides[d]), int64(0)
		for e, otherSize := range t.Shape {
			if other := max(t.Strides[e], -t.Strides[e]); otherSize > 1 && e != d && other <= stride {
				inner += other * (otherSize - 1)
			}
		}
		if size > 1 && stride <= inner {
			return false
		}
	}
	return true
}

// ErrRepeats refuses a tensor that Repeats and would be written. It reads as a predicate.
var ErrRepeats = errors.New("is expanded: more than one of its elements refers to a single memory location")

// Repeats reports whether a measured tensor is expanded along some dimension.
func (t *Tensor) Repeats() bool {
	if t.RowMajor {
		return false
	}
	for d, size := range t.Shape {
		if size > 1 && t.Strides[d] == 0 {
			return true
		}
	}
	return false
}

// ShapeText writes a shape for an error message.
func ShapeText(sizes []int64) string { return strings.ReplaceAll(fmt.Sprint(sizes), " ", ", ") }

// Slice views a Go slice as a one-dimensional CPU tensor of the given type.
func Slice[T any](elements []T, of dtype.Type) *Tensor {
	bytes := int64(len(elements)) * int64(unsafe.Sizeof(*new(T)))
	return &Tensor{
		Base: unsafe.Pointer(unsafe.SliceData(elements)), Bytes: bytes,
		Shape: []int64{bytes / int64(of.Size())}, Type: of,
	}
}
