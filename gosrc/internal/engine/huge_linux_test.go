package engine_test

import (
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/cpu"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

const windowBytes = 2 << 20

// mirrored maps one window of zeros over and over, except at the given bytes, which get a window of their own.
func mirrored(t *testing.T, bytes int, private ...int) []byte {
	file, err := unix.MemfdCreate("zeros", 0)
	require.NoError(t, err)
	defer unix.Close(file)
	require.NoError(t, unix.Ftruncate(file, windowBytes))

	memory := pages(t, (bytes+windowBytes-1)/windowBytes*windowBytes, noAccess)
	own := map[int]bool{}
	for _, at := range private {
		own[at/windowBytes*windowBytes] = true
	}
	for at := 0; at < bytes; at += windowBytes {
		if own[at] {
			protect(t, memory[at:][:windowBytes], readWrite)
			continue
		}
		_, err := unix.MmapPtr(file, 0, unsafe.Pointer(&memory[at]), windowBytes, readWrite,
			unix.MAP_SHARED|unix.MAP_FIXED|unix.MAP_POPULATE)
		require.NoError(t, err)
	}
	return memory[:bytes]
}

// All but three short runs of the tensors are zeros, which a step leaves as they are.
func TestMoreThan2To31ElementsInOneTensor(t *testing.T) {
	if testing.Short() || raceDetector {
		t.Skip("steps two billion elements")
	}
	const run, length = 2051, 1<<31 + 2051
	starts := []int{0, 1 << 30, 1 << 31}
	s := newSample(mixOf(rules.Adam, bf16, bf16, rule.Nearest), 1, tame, run)
	p := s.place(placement{tight: true})
	for role := range thirdSlot {
		p.storages[role] = mirrored(t, 2*length, 2*starts[0], 2*starts[1], 2*starts[2])
		p.Tensors[role] = batch.Slice(p.storages[role], bf16)
		for _, start := range starts {
			copy(p.storages[role][2*start:], s.contents[role])
		}
	}
	small := s.place(placement{})
	assert.InEpsilon(t, 3*sumSquares(t, oneThread, small.Tensors[batch.Grad]),
		sumSquares(t, cpu.Threads{}, p.Tensors[batch.Grad]), 1e-12)

	step(t, cpu.Threads{}, p)
	for _, start := range starts {
		got := contents{batch.Counter: p.storages[batch.Counter]}
		for role := range thirdSlot {
			got[role] = p.storages[role][2*start:][:2*run]
		}
		s.requireStepped(t, got)
	}
}

func TestStridesAndOffsetsPast2To32(t *testing.T) {
	if testing.Short() {
		t.Skip("an emulator tracks every page of the address space")
	}
	const far, columns = 1<<32 + 1<<20, 1100
	s := newSample(mixOf(rules.Adam, f16, f32, rule.Nearest), 2, tame, 2, columns)
	for _, view := range []struct{ offset, stride int }{{0, far}, {far, -far}} {
		p, memory := s.place(placement{}), pages(t, 2*far+windowBytes, noAccess)
		protect(t, memory[:windowBytes], readWrite)
		protect(t, memory[2*far:], readWrite)
		weight := batch.Slice(memory, f16)
		weight.Shape, weight.Strides, weight.Offset = s.shape, []int64{int64(view.stride), 1}, int64(view.offset)
		eachRun(weight, func(at, index, n int) { copy(memory[at:at+n], s.contents[batch.Weight][index:]) })
		p.Tensors[batch.Weight] = weight
		step(t, oneThread, p)

		p.Tensors[batch.Weight] = nil
		got := p.read(t)
		eachRun(weight, func(at, _, n int) { got[batch.Weight] = append(got[batch.Weight], memory[at:at+n]...) })
		s.requireStepped(t, got)
	}
}
