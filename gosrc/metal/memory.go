// Package metal runs the optimizers of package optim and the samplers of package random on an Apple GPU.
// It needs no cgo.
//
// It works on slices from Make, whose memory the CPU and the GPU share, and on any part of them. Each call
// returns when the GPU is done. It has run only against a stand-in for Metal, never on Apple hardware.
package metal

import (
	"cmp"
	"errors"
	"math"
	"slices"
	"sync"
	"unsafe"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/engine"
	"goptim/gosrc/internal/metal"
	"goptim/gosrc/internal/rule"
)

var (
	// ErrUnavailable means that this machine has no Metal.
	ErrUnavailable = metal.ErrUnavailable
	// ErrNotShared means that a slice is not from Make, or has been freed.
	ErrNotShared = errors.New("the slice is not from metal.Make, or has been freed")
)

// DeviceError is a failure that Metal reported. Its fields are Action and Detail.
type DeviceError = metal.DeviceError

const elementSize = 4

// bytesFor is the size of a buffer of some elements. Metal has no empty one.
func bytesFor(length int) int { return max(length, 1) * elementSize }

var onGPU = engine.Engine{GPU: &engine.GPU{
	Check: metal.Check, Step: metal.Step, SumSquares: metal.SumSquares, Fill: metal.Fill,
}}

// shared lists the live buffers by address. A call holds the read lock while the GPU uses them.
var shared struct {
	sync.RWMutex
	buffers []*metal.Buffer
}

// Make returns a slice of zeros that the GPU can use. The garbage collector does not free it: call Free.
func Make(length int) ([]float32, error) {
	if length < 0 || length > math.MaxInt/elementSize {
		return nil, &rule.RangeError{Name: "length", Value: float64(length), Want: "at least 0, and fit in memory"}
	}
	buffer, err := metal.NewBuffer(bytesFor(length))
	if err != nil {
		return nil, err
	}
	elements := metal.View[float32](buffer)
	shared.Lock()
	defer shared.Unlock()
	at, _ := search(elements)
	shared.buffers = slices.Insert(shared.buffers, at, buffer)
	return elements[:length], nil
}

// Free releases the whole slice that Make returned, and refuses a part of it. Neither may be touched afterwards.
func Free(slice []float32) error {
	shared.Lock()
	defer shared.Unlock()
	at, found := search(slice)
	if !found || len(shared.buffers[at].Bytes) != bytesFor(len(slice)) {
		return ErrNotShared
	}
	shared.buffers[at].Release()
	shared.buffers = slices.Delete(shared.buffers, at, at+1)
	return nil
}

func address[T any](slice []T) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(slice))) }

// search finds the first buffer that does not start before the slice, and whether they start together.
func search(slice []float32) (int, bool) {
	return slices.BinarySearchFunc(shared.buffers, address(slice), func(b *metal.Buffer, target uintptr) int {
		return cmp.Compare(address(b.Bytes), target)
	})
}

// locate points a vector at a slice's place in its buffer. The caller holds the read lock.
func locate(t *batch.Tensor, slice []float32) error {
	if len(slice) == 0 {
		return nil
	}
	at, found := search(slice)
	if !found {
		at--
	}
	if at >= 0 {
		buffer := shared.buffers[at]
		if offset := address(slice) - address(buffer.Bytes); offset < uintptr(len(buffer.Bytes)) {
			t.Base, t.Bytes, t.Offset = buffer.ID, int64(len(buffer.Bytes)), int64(offset/elementSize)
			return nil
		}
	}
	return ErrNotShared
}

// vector is a tensor that has no buffer yet.
func vector(length int) *batch.Tensor {
	return &batch.Tensor{Shape: []int64{int64(length)}, Type: dtype.Float32, Device: batch.Metal}
}
