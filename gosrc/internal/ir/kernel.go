package ir

import (
	"cmp"
	"fmt"
	"maps"
	"reflect"
	"slices"
)

// Stream is an array that a kernel walks.
type Stream struct {
	Index int // in call.Streams
	Size  int // bytes per lane: 1, 2, 4 or, for loads, 8; 0 if the stream is not walked lane by lane
	// Signed 2-byte streams load with their sign, and store with saturation.
	Signed bool
	// Far marks a stream that usually comes from main memory, so that back ends prefetch it.
	Far bool
	// Displacement is added to the address, in bytes, so that arrays at known distances share one stream.
	Displacement int
}

// Among is the stream's position in a kernel's Streams.
func (s Stream) Among(streams []Stream) int {
	return slices.IndexFunc(streams, func(other Stream) bool { return other.Index == s.Index })
}

// Kernel is a loop over streams: func(streams *call.Streams, args *Args, n int), for n a multiple of
// call.Multiple, or of dtype.QuantBlock if it has block streams.
type Kernel struct {
	Name string
	Slot string // the field of kernel.Set that holds it, as a Go expression
	Doc  string // completes a sentence that starts with the name
	Args reflect.Type
	// Unroll is the number of vectors whose instructions a loop iteration interleaves: 1 or 2.
	Unroll int
	// Paired kernels hold two 16-bit elements in each lane, and so walk n/2 lanes.
	Paired bool
	// Hints are far streams that the kernel only prefetches, for a later one.
	Hints []Stream
	// Double kernels have only float operations, and do them in float64. Each element takes two lanes of its stream,
	// so one of Size 2 holds float32s, which are converted.
	Double  bool
	effects []*Node
}

// New starts a kernel whose scalars are the fields of Args.
func New[Args any](name, slot, doc string) *Kernel {
	return &Kernel{Name: name, Slot: slot, Doc: doc, Args: reflect.TypeFor[Args](), Unroll: 2}
}

// Scalar is the float field of the kernel's arguments with this name.
func (k *Kernel) Scalar(name string) F { return F{k.field(name, Float)} }

// Indexed is an element of the float array with this name among the kernel's arguments.
func (k *Kernel) Indexed(name string, index int) F {
	array, _ := k.Args.FieldByName(name)
	n := k.field(name, Float)
	n.Imm += uint32(index) * uint32(array.Type.Elem().Size())
	n.Name = fmt.Sprintf("%s[%d]", name, index)
	return F{n}
}

// Word is the uint32 field of the kernel's arguments with this name.
func (k *Kernel) Word(name string) U { return U{k.field(name, Uint)} }

func (k *Kernel) field(name string, kind Kind) *Node {
	field, ok := k.Args.FieldByName(name)
	if !ok || (field.Type.Kind() == reflect.Uint32) != (kind == Uint) {
		panic("no scalar " + name + " of that type in " + k.Args.String())
	}
	var offset uintptr
	for depth := range field.Index {
		offset += k.Args.FieldByIndex(field.Index[:depth+1]).Offset
	}
	n := immediate(OpScalar, kind, uint32(offset))
	n.Name = name
	return n
}

// Lane counts the lanes of a call, from 0.
func Lane() U { return Ramp(Int(0), Int(1)) }

// Ramp is start + Lane * slope, at the price of an addition. Both must be the same in every lane.
func Ramp(start, slope U) U { return U{node(OpLane, Uint, start.Node, slope.Node)} }

func (s Stream) access(op Op, kind Kind, args ...*Node) *Node {
	n := node(op, kind, args...)
	n.Stream = &s
	return n
}

// Float loads from a 4-byte stream, or in a Double kernel from a 2-byte one.
func (s Stream) Float() F { return F{s.access(OpLoad, Float)} }

// Uint loads from a stream of any size, filling with zeros unless it is Signed. Of 8 bytes it takes the first 4.
func (s Stream) Uint() U { return U{s.access(OpLoad, Uint)} }

// High loads from a 2-byte stream into the high half of each lane, with zeros below.
func (s Stream) High() U {
	n := s.access(OpLoad, Uint)
	n.Imm = 16
	return U{n}
}

// Widened loads a binary16 from a 2-byte stream, and converts it. Back ends may count on that being its only use.
func (s Stream) Widened() F { return H{s.access(OpLoad, Half)}.Widen() }

// Block loads the float32 that the stream holds for this lane's block of dtype.QuantBlock lanes.
func (s Stream) Block() F { return F{s.access(OpLoadBlock, Float)} }

// Store writes a value to a stream. A U must fit the stream's size, unless that is Signed.
func Store[T F | U | H](k *Kernel, s Stream, value T) {
	k.effects = append(k.effects, s.access(OpStore, lane(value).Kind, lane(value).Node))
}

// StoreBlockMax writes one float32 per block: the largest value, which must be neither negative nor NaN.
func (k *Kernel) StoreBlockMax(s Stream, value F) {
	k.effects = append(k.effects, s.access(OpStoreBlockMax, Float, value.Node))
}

// Sum adds each value to the call.SumLanes float64 sums in the stream. A Double kernel uses the first half of them.
func (k *Kernel) Sum(s Stream, value F) {
	k.effects = append(k.effects, s.access(OpSum, Float, value.Node))
}

// SumSquares adds each value's square, in float64, to the call.SumLanes float64 sums in the stream.
func (k *Kernel) SumSquares(s Stream, value F) {
	k.effects = append(k.effects, s.access(OpSumSquares, Float, value.Node))
}

// Nodes lists the operations that the kernel's writes depend on, in order.
func (k *Kernel) Nodes() []*Node { return Reachable(k.effects...) }

// Has reports whether the kernel uses any of the operations.
func (k *Kernel) Has(ops ...Op) bool {
	return slices.ContainsFunc(k.Nodes(), func(n *Node) bool { return slices.Contains(ops, n.Op) })
}

// Streams lists the streams that the kernel touches, by index.
func (k *Kernel) Streams() []Stream {
	byIndex := map[int]Stream{}
	for _, n := range k.Nodes() {
		if n.Stream != nil {
			byIndex[n.Stream.Index] = *n.Stream
		}
	}
	return slices.SortedFunc(maps.Values(byIndex), func(a, b Stream) int { return cmp.Compare(a.Index, b.Index) })
}

// Reachable lists the roots and all that they depend on, in order.
func Reachable(roots ...*Node) []*Node {
	seen := map[*Node]bool{}
	var visit func([]*Node)
	visit = func(nodes []*Node) {
		for _, n := range nodes {
			if !seen[n] {
				seen[n] = true
				visit(n.Args)
			}
		}
	}
	visit(roots)
	return slices.SortedFunc(maps.Keys(seen), func(a, b *Node) int { return cmp.Compare(a.order, b.order) })
}
