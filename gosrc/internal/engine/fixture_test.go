package engine_test

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"unsafe"

	"github.com/stretchr/testify/require"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/cpu"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/engine"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

const (
	f32, f16, bf16, f64, i8 = dtype.Float32, dtype.Float16, dtype.BFloat16, dtype.Float64, dtype.Int8

	firstSlot, secondSlot, thirdSlot = batch.Slot0, batch.Slot0 + 1, batch.Slot0 + 2

	gradScale   = 0.75
	stepsBefore = 2
	// manyElements is enough for threads to share a tensor, and ends in a partial vector.
	manyElements = 70_001
)

// vivid holds hyperparameters under which each term of a formula shows in one step.
var vivid = map[string]float64{
	"lr": 0.1, "beta1": 0.8, "beta2": 0.9, "eps": 1e-3, "weight_decay": 0.25, "decoupled_weight_decay": 1,
}

// mix is the types of a parameter, by role, and its rule.
type mix struct {
	types [batch.Residual]dtype.Type
	hyper rule.Hyper
}

// mixOf keeps float32 for a slot that cannot have the type of the state.
func mixOf(r *rule.Rule, weights, state dtype.Type, rounding rule.Rounding) mix {
	m := mix{types: [batch.Residual]dtype.Type{weights, weights}, hyper: r.Defaults()}
	m.hyper.Rounding = rounding
	for i, v := range r.Values {
		if x, ok := vivid[v.Name]; ok && v.Holds(x) {
			m.hyper.Values[i] = x
		}
	}
	for i := range r.Slots {
		m.setSlot(i, state)
	}
	return m
}

func (m *mix) tune(values map[string]float64) {
	for name, value := range values {
		m.hyper.Set(name, value)
	}
}

func (m *mix) setSlot(index int, to dtype.Type) {
	r := m.hyper.Rule
	if slot := r.Slots[index]; slot.Wide && to.Size() < 4 || to == i8 && (!r.Int8 || slot.Quantity == dtype.Plain) {
		to = f32
	}
	m.types[batch.Slot(index)] = to
}

func (m mix) String() string {
	return fmt.Sprintf("%s, rounding %d, %v", m.hyper.Rule.Name, m.hyper.Rounding, m.types[:batch.Slot(len(m.hyper.Rule.Slots))])
}

var (
	plain = mixOf(rules.Adam, f32, f32, rule.Nearest)
	// everyRole has slots, scales, compensation and a counter.
	everyRole = mixOf(rules.AMSGrad, f16, i8, rule.Compensated)
	// everyPath has a mix for each way through the engine: fused, in pairs, by codecs, in blocks and in float64.
	everyPath = []mix{
		plain,
		mixOf(rules.Adamax, bf16, f32, rule.Compensated),
		mixOf(rules.AMSGrad, bf16, bf16, rule.Stochastic),
		mixOf(rules.AdamaxUpdate, f16, f16, rule.Stochastic),
		everyRole,
		mixOf(rules.Adam, f64, f64, rule.Nearest),
	}
)

// contents is the elements of each tensor of a parameter, in row-major order. Absent roles are nil.
type contents [batch.RoleCount][]byte

// sample is a parameter's values, before they have a place in memory.
type sample struct {
	mix
	shape []int64
	contents
}

// newSample draws values whose magnitudes lie in the given number of binades below 2. Past 3, some are zero.
func newSample(m mix, seed uint64, binades int, shape ...int64) *sample {
	s, random := &sample{mix: m, shape: shape}, rand.New(rand.NewPCG(seed, 0))
	length := int(product(shape))
	draw := func(role batch.Role, count int, bits func(word uint64) uint64) {
		size := s.typeOf(role).Size()
		s.contents[role] = make([]byte, count*size)
		for i := range count {
			element := bits(random.Uint64())
			copy(s.contents[role][i*size:], unsafe.Slice((*byte)(unsafe.Pointer(&element)), size))
		}
	}
	floats := func(of dtype.Type, signed bool) func(uint64) uint64 {
		return func(word uint64) uint64 {
			if binades > 3 && word%16 == 0 {
				return 0
			}
			bits := (1023-word>>52&0x7ff%uint64(binades))<<52 | word&(1<<52-1)
			if signed {
				bits |= word & (1 << 63)
			}
			return encode(math.Float64frombits(bits), of)
		}
	}
	for role := range batch.Slot(len(m.hyper.Rule.Slots)) {
		switch signed := role.Quantity(m.hyper.Rule) != dtype.SecondMoment; {
		case m.types[role] != i8:
			draw(role, length, floats(m.types[role], signed))
		default:
			draw(role, length, func(word uint64) uint64 { return quantisedCode(word, signed, binades) })
			draw(role.Scale(), blocksOf(length), floats(f32, false))
		}
	}
	if m.hyper.Rounding == rule.Compensated && m.types[batch.Weight].IsNarrow() {
		draw(batch.Residual, length, func(word uint64) uint64 { return word%65535 - 32767 })
	}
	draw(batch.Counter, 1, func(uint64) uint64 { return stepsBefore })
	for i := range m.hyper.Rule.Scalars {
		draw(batch.Scalar0+batch.Role(i), 1, floats(f32, false))
	}
	return s
}

// tame and wild are numbers of binades: few enough to bound rounding errors, and enough to underflow float16.
const tame, wild = 3, 28

func quantisedCode(word uint64, signed bool, binades int) uint64 {
	below := word >> 8 % uint64(8*binades) // levels under the block's largest
	if signed {
		return word&0x80 | (127 - min(below, 127))
	}
	return 255 - below
}

func encode(x float64, of dtype.Type) uint64 {
	switch of {
	case f64:
		return math.Float64bits(x)
	case f16:
		return uint64(dtype.NarrowHalf(float32(x)))
	case bf16:
		return uint64(math.Float32bits(float32(x)) >> 16)
	default:
		return uint64(math.Float32bits(float32(x)))
	}
}

func (m mix) typeOf(role batch.Role) dtype.Type {
	switch {
	case role < batch.Residual:
		return m.types[role]
	case role == batch.Residual:
		return dtype.Int16
	case role == batch.Counter:
		return dtype.Int64
	}
	return f32
}

func (s *sample) shapeOf(role batch.Role) []int64 {
	switch {
	case role >= batch.Counter:
		return nil
	case role >= batch.Elementwise:
		return []int64{int64(blocksOf(int(product(s.shape))))}
	case s.typeOf(role) == i8:
		return append(slices.Clone(s.shape), 1)
	}
	return slices.Clone(s.shape)
}

func blocksOf(length int) int { return (length + 127) / 128 }

func product(sizes []int64) int64 {
	all := int64(1)
	for _, size := range sizes {
		all *= size
	}
	return all
}

// layout places a tensor in a storage of some number of elements.
type layout struct {
	strides        []int64
	offset, length int64
}

// placement says where tensors go. Its zero value is contiguous on Go's heap, between sentinels.
type placement struct {
	layout   func(role batch.Role, shape []int64) layout // for the tensors that may have strides
	allocate func(bytes int) []byte
	before   int64 // sentinels in front of a contiguous tensor
	tight    bool  // no sentinels behind it
}

// param is a sample in memory.
type param struct {
	batch.Param
	storages [batch.RoleCount][]byte
}

// sentinel fills what a view leaves of its storage. It makes ordinary numbers, which a stray step would change.
func sentinel(role batch.Role) byte { return 0x50 - 3*byte(role) }

func (s *sample) place(where placement) *param {
	p := &param{Param: batch.Param{Hyper: new(s.hyper), Position: 7}}
	for role := range batch.RoleCount {
		if s.contents[role] == nil {
			continue
		}
		of, shape := s.typeOf(role), s.shapeOf(role)
		l := layout{offset: where.before, length: where.before + product(shape)}
		if where.layout != nil && role < batch.Elementwise && of != i8 {
			l = where.layout(role, shape)
		} else if !where.tight {
			l.length += 128
		}
		size := int(l.length) * of.Size()
		var storage []byte
		if where.allocate != nil {
			storage = where.allocate(size)
		} else {
			storage = bytesOf(make([]uint64, size/8+1))[:size]
		}
		copy(storage, bytes.Repeat([]byte{sentinel(role)}, size))
		t := batch.Slice(storage, of)
		t.Shape, t.Strides, t.Offset = shape, l.strides, l.offset
		eachRun(t, func(at, index, n int) { copy(storage[at:at+n], s.contents[role][index:]) })
		p.Tensors[role], p.storages[role] = t, storage
	}
	return p
}

// eachRun visits a tensor in row-major order: n bytes, at a place in its storage and an index in its contents.
func eachRun(t *batch.Tensor, visit func(at, index, n int)) {
	size, length := t.Type.Size(), int(product(t.Shape))
	if t.Strides == nil && length > 0 {
		visit(int(t.Offset)*size, 0, length*size)
		return
	}
	index := 0
	var walk func(d int, at int64)
	walk = func(d int, at int64) {
		if d == len(t.Shape) {
			visit(int(at)*size, index, size)
			index += size
			return
		}
		for i := range t.Shape[d] {
			walk(d+1, at+i*t.Strides[d])
		}
	}
	if length > 0 {
		walk(0, t.Offset)
	}
}

// read returns what the tensors hold, and requires that their sentinels are intact.
func (p *param) read(t require.TestingT) (all contents) {
	for role, tensor := range p.Tensors {
		if tensor == nil {
			continue
		}
		rest, fill := slices.Clone(p.storages[role]), sentinel(batch.Role(role))
		sentinels := bytes.Repeat([]byte{fill}, len(rest))
		all[role] = make([]byte, int(product(tensor.Shape))*tensor.Type.Size())
		eachRun(tensor, func(at, index, n int) {
			copy(all[role][index:], p.storages[role][at:at+n])
			copy(rest[at:at+n], sentinels)
		})
		require.True(t, bytes.Equal(rest, sentinels), "written outside %s", p.Name(batch.Role(role)))
	}
	return all
}

func batchOf(params ...*param) *batch.Batch {
	b := &batch.Batch{GradScale: gradScale, Seed: 1<<63 + 9}
	for _, p := range params {
		b.Params = append(b.Params, p.Param)
	}
	return b
}

func step(t require.TestingT, threads cpu.Threads, params ...*param) {
	require.NoError(t, engine.Engine{Threads: threads}.Step(batchOf(params...)))
}

var oneThread = cpu.Threads{Count: 1}

// stepped is the sample after one step.
func (s *sample) stepped(t require.TestingT, where placement, threads cpu.Threads) contents {
	p := s.place(where)
	step(t, threads, p)
	return p.read(t)
}

// requireSame names the first difference, where testify would print megabytes.
func requireSame(t require.TestingT, want, got contents, context ...any) {
	for role := range want {
		if bytes.Equal(want[role], got[role]) {
			continue
		}
		require.Len(t, got[role], len(want[role]))
		for i, b := range want[role] {
			if got[role][i] != b {
				require.FailNow(t, fmt.Sprintf("role %d differs from byte %d of %d", role, i, len(want[role])), "%v", context)
			}
		}
	}
}

func bytesOf[T any](elements []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(elements))), len(elements)*int(unsafe.Sizeof(*new(T))))
}

func elementsOf[T any](raw []byte) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(raw))), len(raw)/int(unsafe.Sizeof(*new(T))))
}

func storageOf(t *batch.Tensor) []byte { return unsafe.Slice((*byte)(t.Base), t.Bytes) }
