package engine_test

import (
	"bytes"
	"errors"
	"math"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/engine"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

// script turns the fuzzer's bytes into choices, which are 0 once it runs out.
type script []byte

func (s *script) below(n int) int {
	if len(*s) == 0 {
		return 0
	}
	choice := int((*s)[0]) % n
	*s = (*s)[1:]
	return choice
}

// number is small, or near a power of two where arithmetic may overflow.
func (s *script) number() int64 {
	choice := int64(s.below(256))
	if choice < 192 {
		return (choice+32)%192 - 32
	}
	return int64(1-2*s.below(2))<<(choice-192) + int64(s.below(3)) - 1
}

func (s *script) rule() *rule.Rule { return rules.All()[s.below(len(rules.All()))] }

// param makes a valid parameter, from which edits are a short way to every refusal.
func (s *script) param(allocate func(int) []byte) *param {
	m := mixOf(s.rule(), floatTypes[s.below(4)], momentTypes[s.below(5)], roundings[s.below(len(roundings))])
	shapes := [][]int64{{6, 7}, {}, {33}, {2, 1, 3, 4}, {2, 130}, {0, 3}, {32}}
	sample := newSample(m, 0, tame, shapes[s.below(len(shapes))]...)
	return sample.place(placement{allocate: allocate, tight: s.below(2) == 0})
}

// edit changes anything about a batch, but never claims memory beyond a storage.
func (s *script) edit(params []*param) {
	p, role := params[s.below(len(params))], s.below(int(batch.RoleCount))
	t := p.Tensors[role]
	kind := s.below(15)
	if t == nil {
		kind = 0
	}
	switch kind {
	case 0, 1:
		other := params[s.below(len(params))].Tensors[s.below(int(batch.RoleCount))]
		if p.Tensors[role] = other; other != nil && kind == 1 {
			t.Base, t.Bytes, p.Tensors[role] = other.Base, other.Bytes, t
		}
	case 2:
		p.Tensors[role] = nil
	case 3:
		t.Offset = s.number()
	case 4:
		t.Type = dtype.Type(s.below(10) - 1)
	case 5:
		t.Device = batch.Device(s.below(4) - 1)
	case 6:
		t.Bytes = min(t.Bytes, s.number())
	case 7:
		if skipped := int64(s.below(9)); skipped == 0 {
			t.Base = nil
		} else if t.Base != nil && skipped < t.Bytes {
			t.Base, t.Bytes = unsafe.Add(t.Base, skipped), t.Bytes-skipped
		}
	case 8:
		t.Shape = s.numbers(s.below(6))
	case 9:
		t.Strides = s.numbers(s.below(6))
	case 10:
		t.Strides, t.Offset = s.numbers(len(t.Shape)), s.number()
	case 11:
		reshape(p, s.numbers(s.below(6)))
	case 14:
		p.First, p.Step, p.Hold = s.number(), s.number(), s.below(2) == 0
	case 12:
		p.Hyper.Rule, p.Hyper.Rounding = s.rule(), rule.Rounding(s.below(len(roundings)+2)-1)
	default:
		p.Hyper.Values[s.below(rule.MaxValues)] = []float64{0, 1, -1, 1e-40, 1e38, math.Inf(1), math.NaN()}[s.below(7)]
	}
}

func (s *script) numbers(count int) []int64 {
	numbers := make([]int64, count)
	for i := range numbers {
		numbers[i] = s.number()
	}
	return numbers
}

// reshape changes all the shapes that must agree.
func reshape(p *param, shape []int64) {
	for _, t := range p.Tensors[:batch.Elementwise] {
		if t == nil {
			continue
		}
		if t.Shape = slices.Clone(shape); t.Type == i8 {
			t.Shape = append(t.Shape, 1)
		}
	}
}

// tooLong reports whether a weight is valid yet slow to step, as windows that overlap can be.
func tooLong(p *param) bool {
	weight := p.Tensors[batch.Weight]
	return weight != nil && weight.Measure() == nil && weight.Len > 1<<14
}

// undoWrites requires that each element of an accepted tensor is inside its storage, and puts it back as it was.
func undoWrites(t *testing.T, tensor *batch.Tensor, written bool, memory fences, before [][]byte) {
	if slices.Contains(tensor.Shape, 0) {
		return
	}
	base := uintptr(tensor.Base)
	slot := slices.IndexFunc(memory, func(m []byte) bool { return base-uintptr(unsafe.Pointer(&m[0])) < uintptr(len(m)) })
	require.GreaterOrEqual(t, slot, 0, "accepted a tensor with no storage")
	start := int(base - uintptr(unsafe.Pointer(&memory[slot][0])))
	eachRun(tensor, func(at, _, n int) {
		if at < 0 || at+n > int(tensor.Bytes) {
			t.Fatalf("accepted bytes %d to %d of a storage of %d", at, at+n, tensor.Bytes)
		}
		if written {
			copy(memory[slot][start+at:][:n], before[slot][start+at:])
		}
	})
}

// FuzzValidate steps arbitrary batches whose storages each touch a page that faults. A batch is either refused
// with nothing written, or stepped with nothing written outside its weights and state.
func FuzzValidate(f *testing.F) {
	for i := range 15 * 10 {
		first, second := []byte{byte(i), byte(i / 2), byte(i / 3), byte(i / 5), byte(i), 1}, []byte{1, 1, 4, 2, 0, 0}
		edit := []byte{byte(i / 75), byte(i / 15), byte(i % 15), 2, 1, 3, 250, 1, 2}
		f.Add(slices.Concat([]byte{byte(i)}, first, second, edit[:len(edit)*min(i%9, 1)]))
	}
	memory := newFences(f, 2, 4096)
	before := make([][]byte, len(memory))
	f.Fuzz(func(t *testing.T, choices []byte) {
		s := script(choices)
		allocate := memory.allocator(s.below(2) == 0)
		params := []*param{s.param(allocate), s.param(allocate)}
		for len(s) > 0 {
			s.edit(params)
		}
		if slices.ContainsFunc(params, tooLong) {
			return
		}
		for i, slot := range memory {
			before[i] = append(before[i][:0], slot...)
		}

		err := engine.Engine{}.Step(batchOf(params...))
		refused := errors.As(err, new(*batch.Error)) || errors.As(err, new(*rule.RangeError))
		require.True(t, err == nil || refused, "not a refusal: %v", err)
		for _, p := range params {
			for role, tensor := range p.Tensors {
				if tensor != nil && !refused {
					undoWrites(t, tensor, batch.Role(role) != batch.Grad, memory, before)
				}
			}
		}
		require.True(t, slices.EqualFunc(memory, before, bytes.Equal), "a stray write; the step returned %v", err)
	})
}
