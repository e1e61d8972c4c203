package cpu

// Runs the passes of a program, as calls of generated primitives on short vectors.

import (
	"slices"
	"unsafe"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/format"
	"goptim/gosrc/internal/kernel"
	"goptim/gosrc/internal/kernel/call"
	"goptim/gosrc/internal/program"
	"goptim/gosrc/internal/rules"
)

// vectorLength is the number of elements in one call of a primitive. Longer vectors leave memory idle while they are
// computed, and shorter ones spend their time on calls. It is also the number of lanes in which a sum is taken.
const vectorLength = 256

// A pass opens the pages of its far tensors if it has at most mostOpened. More of them keep memory busy by themselves.
// In a run of under leastOpenedRun elements, most of those pages would lie past its end.
const (
	mostOpened     = 3
	leastOpenedRun = 16 * tileLength
)

// A program numbers the tensors by their roles.
const _ = uint(batch.Slot0-program.Slot0) + uint(program.Tensors-batch.Residual)

// interpreter holds one pass with its numbers, in the arithmetic of T.
type interpreter[T float] struct {
	bound   binding
	numbers program.Numbers
	steps   []boundStep[T]
	moving  []movingStream
	opened  []program.Place   // the tensors for kernel.OpenPages
	vectors [][vectorLength]T // of the places from program.Ones on, and then one for a copy of the gradient
	memory  []T               // which holds them
	kept    [program.MaxSums][call.Multiple]T

	kernel func(streams *call.Streams, args *call.Update[T], n int) // the method run, bound once
}

// binding is all that the steps depend on, but for a tensor's sums.
type binding struct {
	pass       *program.Pass
	gradScale  float64
	far        [program.Tensors]bool // read from main memory, and not by a codec, which prefetches for itself
	copiesGrad bool                  // it is also a result, so it must be read before that is written
}

type boundStep[T float] struct {
	run     func(streams *call.Streams, args *call.Operands[T], n int)
	args    call.Operands[T]
	streams call.Streams
}

// movingStream is a step's stream that lies in a tensor, and so moves on with each vector.
type movingStream struct {
	stream *unsafe.Pointer
	tensor program.Place
}

// interpreters are paid for only by the workers that meet a program.
type interpreters struct {
	single interpreter[float32]
	double interpreter[float64]
}

// interpret gives a job a pass of its program as its kernel.
func (w *worker) interpret(j *job, pass *program.Pass) {
	if w.interpreters == nil {
		w.interpreters = new(interpreters)
	}
	if j.double {
		j.doubleKernel = w.interpreters.double.bind(j, pass, &w.kernels.Float64.Primitives)
	} else {
		j.kernel = w.interpreters.single.bind(j, pass, &w.kernels.Primitives)
	}
}

func (in *interpreter[T]) bind(j *job, pass *program.Pass, primitives *kernel.Primitives[T]) func(*call.Streams, *call.Update[T], int) {
	wanted := binding{pass: pass, gradScale: rules.ProgramGradScale(j.Coefficients)}
	for role, reads := range pass.Reads {
		wanted.far[role] = reads && !format.Of(j.Tensors[role].Type).Rounds()
		if t := j.Tensors[role]; t != nil && role != program.Grad && t.Data() == j.Tensors[batch.Grad].Data() {
			wanted.copiesGrad = pass.Reads[batch.Grad]
		}
	}
	if in.bound != wanted || pass.FirstSum > 0 {
		in.bound = wanted
		in.numbers.Compute(j.Hyper.Rule.Program, j.Totals[:pass.FirstSum], j.length, j.double)
		in.makeVectors(pass.Places - int(program.Ones) + 1)
		in.bindSteps(primitives)
	}
	if in.kernel == nil {
		in.kernel = func(streams *call.Streams, _ *call.Update[T], n int) { in.run(streams, 0, n) }
	}
	return in.kernel
}

// makeVectors starts every vector on a cache line.
func (in *interpreter[T]) makeVectors(count int) {
	const cacheLine = 64
	if count > len(in.vectors) {
		in.memory = make([]T, count*vectorLength+cacheLine)
		start := unsafe.Pointer(&in.memory[0])
		in.vectors = unsafe.Slice((*[vectorLength]T)(unsafe.Add(start, -uintptr(start)%cacheLine)), count)
		for i := range in.vectors[0] {
			in.vectors[0][i] = 1
		}
	}
}

func (in *interpreter[T]) bindSteps(primitives *kernel.Primitives[T]) {
	pass, grad := in.bound.pass, program.Place(program.Grad)
	in.steps, in.moving = slices.Grow(in.steps[:0], len(pass.Steps)+1), in.moving[:0] // moving points into steps
	if in.bound.copiesGrad {
		grad = program.Place(pass.Places)
		in.bindStep(new(program.Copy(program.Grad, grad)), primitives, program.Grad, 1)
	}
	first := len(in.steps)
	for i := range pass.Steps {
		in.bindStep(&pass.Steps[i], primitives, grad, in.bound.gradScale)
	}
	in.bindHints(in.steps[first:])
}

// bindHints gives each far tensor to one of the pass's steps, and first to those that leave the most time for it.
func (in *interpreter[T]) bindHints(steps []boundStep[T]) {
	pass, far := in.bound.pass, in.bound.far
	in.opened = in.opened[:0]
	for _, slow := range [...]bool{true, false} {
		for hint := range call.HintsOf(slow) {
			for i := range pass.Steps {
				if tensor := slices.Index(far[:], true); tensor >= 0 && pass.Steps[i].Primitive.IsSlow() == slow {
					far[tensor] = false
					in.aim(&steps[i].streams[call.Hint0+hint], program.Place(tensor))
					in.opened = append(in.opened, program.Place(tensor))
				}
			}
		}
	}
	if len(in.opened) > mostOpened {
		in.opened = in.opened[:0]
	}
}

// bindStep adds a step. The gradient's scale joins that of each operand that reads it, which saves it a step.
func (in *interpreter[T]) bindStep(step *program.Step, primitives *kernel.Primitives[T], grad program.Place, gradScale float64) {
	at := in.numbers.At
	in.steps = append(in.steps, boundStep[T]{run: primitives[step.Primitive], args: call.Operands[T]{
		Factor: T(at(step.Factor)), RootScale: T(at(step.RootScale)), RootShift: T(at(step.RootShift)),
	}})
	bound := &in.steps[len(in.steps)-1]
	in.aim(&bound.streams[call.Out], step.Out)
	for k, x := range step.Operands() {
		scale := at(x.Scale)
		if x.Place == program.Grad {
			x.Place, scale = grad, scale*gradScale
		}
		in.aim(&bound.streams[call.In0+k], x.Place)
		bound.args.Scale[k], bound.args.Shift[k] = T(scale), T(at(x.Shift))
	}
	for hint := range call.Hints {
		in.aim(&bound.streams[call.Hint0+hint], program.Ones)
	}
}

func (in *interpreter[T]) aim(stream *unsafe.Pointer, at program.Place) {
	if at < program.Tensors {
		in.moving = append(in.moving, movingStream{stream, at})
	} else {
		*stream = unsafe.Pointer(&in.vectors[at-program.Ones])
	}
}

// run takes elements [from, to) of the tensors, a multiple of call.Multiple.
func (in *interpreter[T]) run(tensors *call.Streams, from, to int) {
	steps, opened, size := in.steps, in.opened, int(unsafe.Sizeof(T(0)))
	if to-from < leastOpenedRun {
		opened = nil
	}
	for ; from < to; from += vectorLength {
		for _, tensor := range opened {
			kernel.OpenPages(unsafe.Add(tensors[tensor], from*size), vectorLength*size)
		}
		for _, m := range in.moving {
			*m.stream = unsafe.Add(tensors[m.tensor], from*size)
		}
		for i := range steps {
			steps[i].run(&steps[i].streams, &steps[i].args, min(to-from, vectorLength))
		}
	}
}

// lanes holds the partial totals of one of the pass's sums.
func (in *interpreter[T]) lanes(sum int) *[vectorLength]T {
	return &in.vectors[int(program.Scratch-program.Ones)+sum]
}

// startSums empties the lanes that some elements will reach.
func (in *interpreter[T]) startSums(p *program.Program, elements int) {
	for sum := range in.bound.pass.SumCount {
		start, lanes := T(p.SumOp(in.bound.pass.FirstSum+sum).Start()), in.lanes(sum)[:min(elements, vectorLength)]
		for i := range lanes {
			lanes[i] = start
		}
	}
}

// measure adds n elements to the sums. They start a vector, and the padding after them counts for nothing.
func (in *interpreter[T]) measure(tensors *call.Streams, n int) {
	padded := roundUp(n, call.Multiple)
	if n == padded {
		in.run(tensors, 0, n)
		return
	}
	last := n - n%vectorLength
	in.run(tensors, 0, last)
	for sum := range in.bound.pass.SumCount {
		copy(in.kept[sum][:], in.lanes(sum)[n-last:padded-last])
	}
	in.run(tensors, last, padded)
	for sum := range in.bound.pass.SumCount {
		copy(in.lanes(sum)[n-last:padded-last], in.kept[sum][:])
	}
}

// endSums joins the lanes of each sum, in float64 and in a fixed order.
func (in *interpreter[T]) endSums(p *program.Program, elements int, totals []float64) {
	for sum := range in.bound.pass.SumCount {
		op := p.SumOp(in.bound.pass.FirstSum + sum)
		total := op.Start()
		for _, part := range in.lanes(sum)[:min(elements, vectorLength)] {
			total = op.Join(total, float64(part))
		}
		totals[sum] = total
	}
}

// release lets go of the caller's memory.
func (in *interpreter[T]) release() {
	in.bound = binding{}
	for _, m := range in.moving {
		*m.stream = nil
	}
}
