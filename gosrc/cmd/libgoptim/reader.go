package main

// #include "bridge.h"
import "C"

import (
	"fmt"
	"slices"
	"sync"
	"unsafe"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

const maxRank = 64

// The header repeats these limits, and they must agree.
const (
	_ = uint(C.GOPTIM_MAX_SLOTS-rule.MaxSlots) + uint(rule.MaxSlots-C.GOPTIM_MAX_SLOTS)
	_ = uint(C.GOPTIM_MAX_SCALARS-rule.MaxScalars) + uint(rule.MaxScalars-C.GOPTIM_MAX_SCALARS)
)

// reader translates a call's C structures. Readers are reused, so that a step makes no garbage.
// A pointer into one of its lists stays valid if that grows, since it then points into the array left behind.
type reader struct {
	batch    batch.Batch
	hypers   []rule.Hyper
	tensors  []batch.Tensor
	listed   []*batch.Tensor
	recorded []*rules.Recorded // those beyond its length are spare
}

var readers = sync.Pool{New: func() any { return new(reader) }}

func (r *reader) release() {
	clear(r.batch.Params)
	clear(r.tensors)
	clear(r.listed)
	r.batch = batch.Batch{Params: r.batch.Params[:0]}
	r.hypers, r.tensors, r.listed = r.hypers[:0], r.tensors[:0], r.listed[:0]
	r.recorded = r.recorded[:0]
	readers.Put(r)
}

// extend lengthens a list, and returns the new elements.
func extend[T any](list *[]T, by int) []T {
	length := len(*list)
	*list = slices.Grow(*list, by)[:length+by]
	return (*list)[length:]
}

func array[T any](first *T, count C.int64_t, name string) ([]T, error) {
	if count < 0 {
		return nil, &rule.RangeError{Name: "count", Value: float64(count), Want: "at least 0"}
	}
	if first == nil && count > 0 {
		return nil, nullError(name)
	}
	return unsafe.Slice(first, count), nil
}

// checkSize refuses a struct whose size was not set, or that comes from another version's header.
func checkSize(name string, size C.uint32_t, known uintptr) error {
	if uintptr(size) != known {
		return &rule.RangeError{Name: "the size of " + name, Value: float64(size), Want: fmt.Sprint(known)}
	}
	return nil
}

func checkFlags(name string, flags, known C.uint32_t) error {
	if flags&^known != 0 {
		return &rule.RangeError{Name: "flags of " + name, Value: float64(flags), Want: "made of known flags"}
	}
	return nil
}

func (r *reader) readCall(call *C.goptim_call) error {
	if call == nil {
		return nullError("call")
	}
	if err := checkSize("goptim_call", call.size, unsafe.Sizeof(*call)); err != nil {
		return err
	}
	call.norm, call.skipped = 0, 0
	if err := checkFlags("goptim_call", call.flags, C.GOPTIM_CHECK_ONLY); err != nil {
		return err
	}
	updates, err := updatesOf(call)
	if err != nil {
		return err
	}
	b := &r.batch
	b.GradScale, b.Seed, b.CheckOnly = float64(call.grad_scale), uint64(call.seed), call.flags&C.GOPTIM_CHECK_ONLY != 0
	b.MaxNorm, b.OtherSquares = float64(call.max_norm), float64(call.other_squares)
	params := extend(&b.Params, len(updates))
	for i := range updates {
		from, to := &updates[i], &params[i]
		if err := checkFlags("goptim_update", from.flags, C.GOPTIM_FRESH|C.GOPTIM_HOLD); err != nil {
			return err
		}
		if i > 0 && from.settings == updates[i-1].settings {
			to.Hyper = params[i-1].Hyper
		} else if to.Hyper, err = r.settings(from.settings); err != nil {
			return err
		}
		if err := r.readUpdate(from, to); err != nil {
			return &batch.Error{Index: i, Cause: err}
		}
	}
	return nil
}

// updatesOf checks the first update's size before it looks at the others, since that is their stride.
func updatesOf(call *C.goptim_call) ([]C.goptim_update, error) {
	if call.count > 0 && call.updates != nil {
		if err := checkSize("goptim_update", call.updates.size, unsafe.Sizeof(*call.updates)); err != nil {
			return nil, err
		}
	}
	return array(call.updates, call.count, "updates")
}

func (r *reader) readUpdate(from *C.goptim_update, to *batch.Param) (err error) {
	if from.indices != nil {
		if to.Indices, err = r.tensor(from.indices); err != nil {
			return err
		}
	}
	to.Position, to.Step, to.First = uint32(from.position), int64(from.step), int64(from.first)
	to.Fresh, to.Hold = from.flags&C.GOPTIM_FRESH != 0, from.flags&C.GOPTIM_HOLD != 0
	tensors := [batch.RoleCount]*C.goptim_tensor{
		batch.Weight: from.weight, batch.Grad: from.grad, batch.Residual: from.compensation, batch.Counter: from.counter,
	}
	copy(tensors[batch.Slot0:], from.slots[:])
	copy(tensors[batch.Scale0:], from.scales[:])
	copy(tensors[batch.Scalar0:], from.scalars[:])
	for role, t := range &tensors {
		if t == nil {
			continue
		}
		if to.Tensors[role], err = r.tensor(t); err != nil {
			return err
		}
	}
	return nil
}

// settings leaves it to the engine to refuse NULL, and values out of range.
func (r *reader) settings(from *C.goptim_settings) (*rule.Hyper, error) {
	if from == nil {
		return nil, nil
	}
	if err := checkSize("goptim_settings", from.size, unsafe.Sizeof(*from)); err != nil {
		return nil, err
	}
	if from.rule == rules.ProgramCode {
		return r.program(from)
	}
	of := rules.ByCode(int32(from.rule))
	if of == nil {
		return nil, &rule.RangeError{Name: "rule", Value: float64(from.rule), Want: "a known rule"}
	}
	if int(from.value_count) != len(of.Values) {
		want := fmt.Sprintf("%d for %s", len(of.Values), of.Name)
		return nil, &rule.RangeError{Name: "value_count", Value: float64(from.value_count), Want: want}
	}
	values, err := array((*float64)(unsafe.Pointer(from.values)), C.int64_t(from.value_count), "values")
	h := &extend(&r.hypers, 1)[0]
	*h = rule.Hyper{Rule: of, Rounding: rule.Rounding(from.rounding)}
	copy(h.Values[:], values)
	return h, err
}

func (r *reader) list(first *C.const_tensor, count C.int64_t) ([]*batch.Tensor, error) {
	tensors, err := array(first, count, "the tensor")
	list := extend(&r.listed, len(tensors))
	for i := range tensors {
		if list[i], err = r.tensor(&tensors[i]); err != nil {
			return nil, &batch.Error{Index: i, Cause: err}
		}
	}
	return list, err
}

func (r *reader) tensor(from *C.goptim_tensor) (*batch.Tensor, error) {
	if from.rank < 0 || from.rank > maxRank || from.rank > 0 && from.shape == nil {
		return nil, fmt.Errorf("a tensor has rank %d, but needs a rank from 0 to %d and as many sizes", from.rank, maxRank)
	}
	to := &extend(&r.tensors, 1)[0]
	to.Base, to.Bytes, to.Offset = from.storage, int64(from.storage_bytes), int64(from.offset)
	to.Type, to.Device = dtype.Type(from.dtype), batch.Device(from.device)
	to.Shape = unsafe.Slice((*int64)(unsafe.Pointer(from.shape)), from.rank)
	if from.strides != nil {
		to.Strides = unsafe.Slice((*int64)(unsafe.Pointer(from.strides)), from.rank)
	}
	return to, nil
}
