package engine_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/cpu"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/engine"
	"goptim/gosrc/internal/kernel"
	"goptim/gosrc/internal/program"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

// writer builds a program. Each method returns the value that it adds.
type writer struct{ program.Source }

func newWriter(slots int) *writer {
	w := &writer{program.Source{Counter: true}}
	for i := range slots {
		w.Slots = append(w.Slots, program.Slot{Name: fmt.Sprint("slot", i), Squared: i == 1})
	}
	return w
}

func (w *writer) add(op program.Op, number float64, args ...uint16) uint16 {
	in := program.Instruction{Op: op, Number: number}
	copy(in.Args[:], args)
	w.Instructions = append(w.Instructions, in)
	return uint16(len(w.Instructions) - 1)
}

func (w *writer) do(op program.Op, args ...uint16) uint16 { return w.add(op, 0, args...) }
func (w *writer) load(tensor int) uint16                  { return w.add(program.Load, float64(tensor)) }
func (w *writer) number(x float64) uint16                 { return w.add(program.Number, x) }
func (w *writer) times(x float64, value uint16) uint16    { return w.do(program.Mul, w.number(x), value) }
func (w *writer) store(tensor int, value uint16)          { w.add(program.Store, float64(tensor), value) }

func (w *writer) rule(t require.TestingT) *rule.Rule {
	recorded := new(rules.Recorded)
	require.NoError(t, recorded.Decode(w.Encode()))
	return &recorded.Rule
}

// writeProgram makes a valid program from a series of choices, each below some number.
func writeProgram(below func(int) int) *writer {
	w := newWriter(below(program.MaxSlots + 1))
	tensors := program.Slot0 + len(w.Slots)
	for tensor := range tensors {
		w.load(tensor)
	}
	numbers := []float64{0.9, -1, 0, 1, 1e-3, -2.5, math.Copysign(0, -1), 1e30, math.Inf(1)}
	values := len(w.Instructions)
	value := func() uint16 { return uint16(values - 1 - below(values)) }
	for range below(40) {
		ops := []program.Op{program.Add, program.Mul, program.Number, program.Div, program.Sqrt}
		op := program.Neg + program.Op(below(int(program.Store-program.Neg)))
		if common := below(len(ops) + 3); common < len(ops) {
			op = ops[common]
		}
		w.add(op, numbers[below(len(numbers))], value(), value(), value())
		values++
	}
	for tensor := range tensors {
		if tensor != program.Grad && below(8) != 7 {
			w.store(tensor, value())
		}
	}
	return w
}

func drawProgram(t *rapid.T) *writer {
	return writeProgram(func(n int) int { return rapid.IntRange(0, n-1).Draw(t, "choice") })
}

// adamLike has two moments, and with trust a step size that takes two sums.
func adamLike(trust bool) *writer {
	w := newWriter(2)
	weight, grad := w.load(program.Weight), w.load(program.Grad)
	first := w.do(program.Add, w.times(0.9, w.load(program.Slot0)), w.times(0.1, grad))
	second := w.do(program.Add, w.times(0.99, w.load(program.Slot0+1)), w.do(program.Mul, w.times(0.01, grad), grad))
	root := w.do(program.Add, w.do(program.Sqrt, w.times(50, second)), w.number(1e-8))
	direction := w.do(program.Div, w.times(5, first), root)
	size := w.number(-1e-3)
	if trust {
		direction = w.do(program.Add, direction, w.times(0.01, weight))
		size = w.do(program.Mul, size, w.do(program.Div, w.do(program.Norm, weight), w.do(program.Norm, direction)))
	}
	w.store(program.Weight, w.do(program.Add, w.times(0.999, weight), w.do(program.Mul, size, direction)))
	w.store(program.Slot0, first)
	w.store(program.Slot0+1, second)
	return w
}

func stepUnscaled(t require.TestingT, threads cpu.Threads, p *param) {
	require.NoError(t, engine.Engine{Threads: threads}.Step(&batch.Batch{GradScale: 1, Params: []batch.Param{p.Param}}))
}

// reported is the value that the engine finds for one of a program's sums.
func reported(t require.TestingT, w *writer, sum int, s *sample) float64 {
	asking := &writer{w.Source}
	asking.Instructions = slices.Clone(w.Instructions[:sum+1])
	asking.add(program.Report, 0, uint16(sum))
	p, answer := s.place(placement{}), []float64{0}
	p.Hyper.Rule, p.Tensors[batch.Scalar0], p.Hold = asking.rule(t), batch.Slice(bytesOf(answer), f64), true
	stepUnscaled(t, oneThread, p)
	p.Tensors[batch.Scalar0] = nil
	requireSame(t, s.contents, p.read(t), "a program that only reports")
	return answer[0]
}

// requireSum compares a sum with one that is taken element by element. Rounding may differ by a share of its terms.
func requireSum(t require.TestingT, op program.Op, terms []float64, got float64) {
	want, size := op.Start(), 0.0
	for _, x := range terms {
		if op == program.Squares || op == program.Norm {
			x *= x
		}
		want, size = op.Join(want, x), size+math.Abs(x)
	}
	switch op {
	case program.Norm:
		got *= got
	case program.Mean:
		got *= float64(len(terms))
	}
	if size < 1e37 { // or float32 may overflow on the way
		require.InDelta(t, want, got, 1e-6*size+1e-37, op)
	}
}

// interpreted is what each tensor should hold after a step, found one operation and one element at a time.
func interpreted(t require.TestingT, w *writer, s *sample) map[batch.Role][]float64 {
	round := func(x float64) float64 {
		if s.types[batch.Weight] == f64 {
			return x
		}
		return float64(float32(x))
	}
	length, stored := int(product(s.shape)), map[batch.Role][]float64{}
	values := make([][]float64, len(w.Instructions))
	for at, in := range w.Instructions {
		values[at] = make([]float64, length)
		a, b, c := values[in.Args[0]], values[in.Args[1]], values[in.Args[2]]
		total := 0.0
		if in.Op.IsSum() {
			total = reported(t, w, at, s)
			requireSum(t, in.Op, a, total)
		}
		for i := range length {
			switch role := batch.Role(in.Number); {
			case in.Op == program.Load:
				values[at][i] = s.value(&s.contents, role, i)
			case in.Op == program.Store:
				stored[role] = a
			case in.Op.IsSum():
				values[at][i] = round(total)
			default:
				values[at][i] = round(in.Apply(a[i], b[i], c[i]))
			}
		}
	}
	return stored
}

func TestAnyProgramGivesTheBitsOfItsSeparateOperations(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w, of := drawProgram(t), rapid.SampledFrom([]dtype.Type{f32, f32, f64}).Draw(t, "type")
		length := rapid.SampledFrom([]int64{45, 1, 256, 300, 1100}).Draw(t, "length")
		s := newSample(mixOf(w.rule(t), of, of, rule.Nearest), 1, wild, length)
		want := interpreted(t, w, s)
		for _, isa := range kernel.Supported() {
			p := s.place(placement{})
			stepUnscaled(t, cpu.Threads{Kernels: isa.Set}, p)
			got := p.read(t)
			for role := range batch.Slot(len(w.Slots)) {
				if want[role] == nil {
					require.Equal(t, s.contents[role], got[role], "role %d is not stored", role)
				}
				for i, x := range want[role] {
					if y := s.value(&got, role, i); math.Float64bits(x) != math.Float64bits(y) && !(math.IsNaN(x) && math.IsNaN(y)) {
						require.FailNow(t, "differs", "%s: element %d of role %d is %v, not %v", isa.Name, i, role, y, x)
					}
				}
			}
		}
	})
}

func TestAProgramsBitsDependOnNoLayoutThreadCountOrInstructionSet(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		of := adamLike(rapid.Bool().Draw(t, "sums")).rule(t)
		m := mixOf(of, rapid.SampledFrom(floatTypes).Draw(t, "weights"), rapid.SampledFrom(momentTypes).Draw(t, "state"),
			rapid.SampledFrom(roundings).Draw(t, "rounding"))
		s := newSample(m, 1, tame, drawShape(t, manyElements)...)
		where := placement{layout: func(_ batch.Role, shape []int64) layout { return drawLayout(t, shape) }}
		threads := cpu.Threads{Count: rapid.IntRange(1, 5).Draw(t, "threads")}
		threads.Kernels = kernel.Supported()[rapid.IntRange(0, len(kernel.Supported())-1).Draw(t, "isa")].Set
		requireSame(t, s.stepped(t, placement{}, oneThread), s.stepped(t, where, threads), m)
	})
}

func TestEachParameterOfABatchHasItsOwnSums(t *testing.T) {
	with, without := mixOf(adamLike(true).rule(t), f32, f32, rule.Nearest), mixOf(adamLike(false).rule(t), f32, f32, rule.Nearest)
	var samples []*sample
	var params []*param
	for i, length := range []int64{5, 0, 300_000, 1024, manyElements, 33, 300_000, 7} {
		samples = append(samples, newSample([]mix{with, with, with, without, plain}[i%5], uint64(i), tame, length))
		params = append(params, samples[i].place(placement{}))
	}
	step(t, cpu.Threads{Count: 2}, params...)
	for i, s := range samples {
		requireSame(t, s.stepped(t, placement{}, oneThread), params[i].read(t), i)
	}
}

func TestASumOverManyUnitsCountsEachElementOnce(t *testing.T) {
	for op := program.Sum; op <= program.Least; op++ {
		w := newWriter(0)
		w.store(program.Weight, w.do(op, w.do(program.Add, w.load(program.Weight), w.number(3))))
		s := newSample(mixOf(w.rule(t), f32, f32, rule.Nearest), 1, tame, manyElements)
		want, got := interpreted(t, w, s), s.stepped(t, placement{}, cpu.Threads{Count: 3})
		require.Equal(t, want[batch.Weight][manyElements-1], s.value(&got, batch.Weight, manyElements-1), op)
	}
}

func TestEveryReadingOfTheGradientIsScaledAndComesBeforeAnyWrite(t *testing.T) {
	w := newWriter(1)
	grad := w.load(program.Grad)
	w.store(program.Weight, w.times(2, w.do(program.Abs, grad)))
	w.store(program.Slot0, w.do(program.Add, grad, w.do(program.Norm, grad)))
	p := uniformSample(mixOf(w.rule(t), f32, f32, rule.Nearest), -4, 0, 64).place(placement{})
	p.Tensors[batch.Grad] = new(*p.Tensors[batch.Weight])
	step(t, oneThread, p)
	require.Equal(t, float32(2*4*gradScale), elementsOf[float32](p.storages[batch.Weight])[63])
	require.Equal(t, float32((8*4-4)*gradScale), elementsOf[float32](p.storages[firstSlot])[63])
}

func TestAFaultyProgramIsRefused(t *testing.T) {
	for message, write := range map[string]func(w *writer, weight uint16){
		"unknown operation 99":     func(w *writer, _ uint16) { w.do(99) },
		"which is no earlier":      func(w *writer, _ uint16) { w.do(program.Neg, 1) },
		"tensor 3, which the rule": func(w *writer, _ uint16) { w.load(program.Slot0 + 1) },
		"writes the gradient":      func(w *writer, weight uint16) { w.store(program.Grad, weight) },
		"must report one number":   func(w *writer, weight uint16) { w.add(program.Report, 0, weight) },
		"at most 4096":             func(w *writer, _ uint16) { w.Instructions = make([]program.Instruction, program.MaxLength+1) },
		"takes 65 sums": func(w *writer, x uint16) {
			for range program.MaxSums + 1 {
				x = w.do(program.Add, x, w.do(program.Sum, x))
			}
			w.store(program.Weight, x)
		},
	} {
		w := newWriter(1)
		write(w, w.load(program.Weight))
		require.ErrorContains(t, new(rules.Recorded).Decode(w.Encode()), message)
	}
	require.ErrorContains(t, new(rules.Recorded).Decode(adamLike(false).Encode()[:40]), "cut short")
}

// FuzzProgram damages a valid program's encoding, and steps tensors that each touch a page that faults. The program
// is either refused, or runs with nothing written outside the weight and the state.
func FuzzProgram(f *testing.F) {
	for i := range 40 {
		choices := make([]byte, 200)
		for k := range choices {
			choices[k] = byte((i*k*k + 7*k + i) % 251)
		}
		f.Add(choices, []byte{byte(8 * i), 0, byte(i)}[:i%2*3])
	}
	memory := newFences(f, 1, 8*1100)
	var recorded rules.Recorded // reused, as the library's is
	f.Fuzz(func(t *testing.T, choices, damage []byte) {
		s := script(choices)
		weights, state, rounding := floatTypes[s.below(4)], momentTypes[s.below(5)], roundings[s.below(3)]
		length, behind := []int64{33, 0, 1, 256, 1100}[s.below(5)], s.below(2) == 0
		encoded := writeProgram(s.below).Encode()
		for ; len(damage) >= 3; damage = damage[3:] {
			encoded[int(binary.LittleEndian.Uint16(damage))%len(encoded)] = damage[2]
		}
		if recorded.Decode(encoded[:len(encoded)-min(8*len(damage), len(encoded))]) != nil {
			return
		}
		sample := newSample(mixOf(&recorded.Rule, weights, state, rounding), 0, wild, length)
		p := sample.place(placement{allocate: memory.allocator(behind), tight: s.below(2) == 0})
		require.NoError(t, engine.Engine{}.Step(batchOf(p)))
		require.True(t, bytes.Equal(sample.contents[batch.Grad], p.read(t)[batch.Grad]), "the gradient was written")
	})
}
