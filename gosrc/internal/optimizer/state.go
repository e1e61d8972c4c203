package optimizer

import (
	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/engine"
	"goptim/gosrc/internal/rule"
)

// Device is all that differs between an optimizer on the CPU and one on a GPU.
type Device struct {
	GPU *engine.GPU // nil for the CPU
	// Allocate returns zeros for a parameter's state.
	Allocate func(length int) (*Memory, error)
	// Locate points a tensor at a slice of the caller's, without changing its shape.
	Locate func(t *batch.Tensor, slice []float32) error
}

// Memory is what a Device has allocated. It stays valid while it is reachable, or until Free.
type Memory struct {
	Values []float32    // as the CPU sees it
	Whole  batch.Tensor // as the engine sees it
	Free   func()
}

// slotAlignment, in elements, starts each slot on a cache line of its own.
const slotAlignment = 16

// state is what an optimizer keeps for one parameter.
type state struct {
	length  int
	memory  *Memory
	slots   [][]float32 // parts of memory
	scalars []float32   // as wide as torch's, for the same bits
	counter [1]int64
	// The weight and the gradient point at the caller's slices only during a call.
	tensors [batch.RoleCount]*batch.Tensor
}

// newState returns zeros.
func newState(device *Device, of *rule.Rule, length int) (*state, error) {
	stride := (length + slotAlignment - 1) / slotAlignment * slotAlignment
	memory, err := device.Allocate(len(of.Slots) * stride)
	if err != nil {
		return nil, err
	}
	s := &state{length: length, memory: memory, scalars: make([]float32, len(of.Scalars))}
	shape := []int64{int64(length)}
	for _, role := range []batch.Role{batch.Weight, batch.Grad} {
		s.tensors[role] = &batch.Tensor{Shape: shape, Type: dtype.Float32, Device: memory.Whole.Device}
	}
	for i := range of.Slots {
		slot := memory.Whole
		slot.Offset, slot.Shape = int64(i*stride), shape
		s.tensors[batch.Slot(i)] = &slot
		s.slots = append(s.slots, memory.Values[i*stride:][:length])
	}
	for i := range of.Scalars {
		s.tensors[batch.Scalar0+batch.Role(i)] = batch.Slice(s.scalars[i:i+1], dtype.Float32)
	}
	if of.Counter {
		s.tensors[batch.Counter] = batch.Slice(s.counter[:], dtype.Int64)
	}
	return s, nil
}

// start gives new state the first values that its rule declares.
func (s *state) start(h *rule.Hyper, weights []float32) {
	for i, slot := range h.Rule.Slots {
		if slot.Start.From == rule.FromWeight {
			copy(s.slots[i], weights)
		} else if first := float32(h.First(slot.Start)); first != 0 {
			for j := range s.slots[i] {
				s.slots[i][j] = first
			}
		}
	}
	for i, scalar := range h.Rule.Scalars {
		s.scalars[i] = float32(h.First(scalar.Start))
	}
}

// freeAll skips nil states.
func freeAll(states []*state) {
	for _, s := range states {
		if s != nil {
			s.memory.Free()
		}
	}
}
