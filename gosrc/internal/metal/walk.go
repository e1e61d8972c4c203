package metal

import (
	"cmp"
	"slices"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/metal/args"
)

// operands are the tensors of a dispatch, all of one shape. The first is never nil.
type operands [args.Index]*batch.Tensor

// maxSpan bounds the elements that a dispatch reaches in each operand, so that its positions and even its
// byte offsets fit in 32 bits.
var maxSpan int64 = 1 << 30

// indexBits is the width of the index that shaders see. The host keys randomness with the rest.
const indexBits = 32

type axis struct {
	size   int64
	stride [args.Operands]int64
}

// box is a rectangular part of the operands.
type box struct {
	start [args.Operands]int64 // of its first element in each storage, and in row-major order
	axes  []axis
}

// piece is a box that one dispatch can take.
type piece struct {
	start [args.Operands]int64
	walk  args.Walk
}

// order is what a kernel needs of its walks.
type order int

const (
	// anyOrder leaves out the row-major index, so that any layout that the operands share is one flat run.
	anyOrder order = iota
	indexed
	// rowMajor makes each piece a range of row-major indices, and walks it in that order.
	rowMajor
)

// pieces covers operands that are not empty and have no negative stride. Row-major indices count from first.
func (ops *operands) pieces(need order, first int64) []piece {
	var whole box
	whole.start[args.Index] = first
	for o, t := range ops {
		if t != nil {
			whole.start[o] = t.Offset
		}
	}
	inner := int64(1)
	for d, size := range slices.Backward(ops[0].Shape) {
		a := axis{size: size}
		for o, t := range ops {
			if t != nil {
				a.stride[o] = t.Stride(d)
			}
		}
		a.stride[args.Index] = inner
		inner *= size
		whole.axes = append(whole.axes, a)
	}
	if need != rowMajor {
		// Neighbouring threads take neighbouring elements of the first operand.
		slices.SortStableFunc(whole.axes, func(a, b axis) int { return cmp.Compare(a.stride[0], b.stride[0]) })
	}
	return whole.cut(need, nil)
}

// cut halves the box until each part fits a dispatch.
func (b box) cut(need order, done []piece) []piece {
	operand := b.tooWide()
	if operand < 0 {
		if axes := b.merged(need); len(axes) <= args.MaxRank {
			return append(done, piece{b.start, walk(axes)})
		}
	}
	if operand < 0 || need == rowMajor {
		operand = args.Index
	}
	widest := 0
	for d, a := range b.axes {
		if a.span(operand) > b.axes[widest].span(operand) {
			widest = d
		}
	}
	low, high := box{b.start, slices.Clone(b.axes)}, box{b.start, slices.Clone(b.axes)}
	half := b.axes[widest].size / 2
	low.axes[widest].size = half
	high.axes[widest].size -= half
	for o, stride := range b.axes[widest].stride {
		high.start[o] += half * stride
	}
	return high.cut(need, low.cut(need, done))
}

func (a axis) span(operand int) int64 { return (a.size - 1) * a.stride[operand] }

// tooWide returns an operand in which the box reaches too far for one dispatch, or -1.
func (b box) tooWide() int {
	for o, start := range b.start {
		var span int64
		for _, a := range b.axes {
			span += a.span(o)
		}
		if span >= maxSpan || o == args.Index && start>>indexBits != (start+span)>>indexBits {
			return o
		}
	}
	return -1
}

// merged drops the axes of one element, and joins those that continue each other in every operand.
func (b box) merged(need order) []axis {
	var axes []axis
	for _, a := range b.axes {
		if need == anyOrder {
			a.stride[args.Index] = 0
		}
		switch last := len(axes) - 1; {
		case a.size == 1:
		case last >= 0 && a.continues(axes[last]):
			axes[last].size *= a.size
		default:
			axes = append(axes, a)
		}
	}
	return axes
}

func (a axis) continues(inner axis) bool {
	for o, stride := range a.stride {
		if stride != inner.size*inner.stride[o] {
			return false
		}
	}
	return true
}

func walk(axes []axis) args.Walk {
	w := args.Walk{Count: 1, Rank: uint32(len(axes))}
	for d, a := range axes {
		w.Count *= uint32(a.size)
		w.Axes[d].Size = uint32(a.size)
		for o, stride := range a.stride {
			w.Axes[d].Stride[o] = uint32(stride)
		}
	}
	return w
}
