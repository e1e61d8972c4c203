package cpu

import (
	"cmp"
	"slices"
	"unsafe"

	"goptim/gosrc/internal/batch"
)

// maxDims bounds the dimensions of a view: each has at least two elements, and a tensor at most 2^56.
const maxDims = 56

// view numbers a tensor's elements in some order of its dimensions.
type view struct {
	data  unsafe.Pointer
	size  int   // of an element
	dims  []dim // innermost first, merged where possible; nil if the elements are consecutive
	first int64 // the element at data, if the view holds only a band of consecutive ones
}

type dim struct{ size, stride int64 }

// memoryOrder lists a tensor's dimensions from the smallest stride up. Nil stands for row-major order.
func memoryOrder(t *batch.Tensor) []int {
	if t.RowMajor {
		return nil
	}
	order := rowMajorOrder(t)
	distance := func(d int) uint64 { return uint64(abs(t.Strides[d])) - 1 } // stride 0 goes last
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(distance(a), distance(b)) })
	return order
}

func rowMajorOrder(t *batch.Tensor) []int {
	order := make([]int, len(t.Shape))
	for i := range order {
		order[i] = len(order) - 1 - i
	}
	return order
}

// newView walks a measured tensor that has elements, with the first dimension of order innermost.
func newView(t *batch.Tensor, order []int) view {
	v := view{data: t.Data(), size: t.Type.Size()}
	if order == nil {
		if t.RowMajor {
			return v
		}
		order = rowMajorOrder(t)
	}
	for _, d := range order {
		switch last := len(v.dims) - 1; {
		case t.Shape[d] == 1:
		case last >= 0 && v.dims[last].size*v.dims[last].stride == t.Stride(d):
			v.dims[last].size *= t.Shape[d]
		default:
			v.dims = append(v.dims, dim{t.Shape[d], t.Stride(d)})
		}
	}
	if len(v.dims) == 1 && v.dims[0].stride == 1 {
		v.dims = nil
	}
	return v
}

// at is the address of an element of a view whose elements are consecutive.
func (v *view) at(element int64) unsafe.Pointer {
	return unsafe.Add(v.data, (element-v.first)*int64(v.size))
}

// run is the address of element from, if the n elements that start there are consecutive, else nil.
func (v *view) run(from int64, n int) unsafe.Pointer {
	if v.dims == nil {
		return v.at(from)
	}
	if inner := v.dims[0]; inner.stride != 1 || from%inner.size+int64(n) > inner.size {
		return nil
	}
	return unsafe.Add(v.data, v.offset(from)*int64(v.size))
}

// offset is the distance in elements from a strided view's first element to another.
func (v *view) offset(element int64) (offset int64) {
	for _, d := range v.dims {
		offset += element % d.size * d.stride
		element /= d.size
	}
	return offset
}

// crosses reports whether the walk cuts across memory, as through a transposed matrix: its next run starts
// nearer than its next element.
func (v *view) crosses() bool {
	return len(v.dims) > 1 && v.dims[1].stride != 0 && abs(v.dims[1].stride) < abs(v.dims[0].stride)
}

func abs(stride int64) int64 { return max(stride, -stride) }
