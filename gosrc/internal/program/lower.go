package program

// Turns instructions into steps. Each step first writes a vector of its own, and allocate.go then shares them out.

import "slices"

// Place is a vector that steps read or write: one of the Tensors, Ones, or scratch memory.
type Place uint16

// The places after the tensors. A pass's first scratch vectors hold its sums, with a partial total in each lane.
const (
	Ones    Place = Tensors + iota // which, scaled, stands for any number
	Scratch                        // the first
)

// Operand is Place*Scale + Shift.
type Operand struct {
	Place        Place
	Scale, Shift Ref
}

func plain(place Place) Operand { return Operand{Place: place, Scale: noScale, Shift: noShift} }

// Step is one call of a primitive.
type Step struct {
	Primitive Primitive
	Out       Place
	In        [3]Operand
	// Factor multiplies a product or a quotient, and the others apply to a root that is divided by.
	Factor, RootScale, RootShift Ref
}

// Copy is the step that copies a vector.
func Copy(from, to Place) Step { return Step{Primitive: copying, Out: to, In: [3]Operand{plain(from)}} }

// Operands are those of In that its primitive takes.
func (s *Step) Operands() []Operand { return s.In[:Primitives[s.Primitive].Operands] }

// Pass is what one walk over a parameter does to each run of its elements.
type Pass struct {
	Steps  []Step
	Places int // how many it uses
	Reads  [Tensors]bool
	// It finds Program.Sums[FirstSum:][:SumCount].
	FirstSum, SumCount int
}

// lowering is the working memory for one pass.
type lowering struct {
	*Program
	steps    []Step
	first    Place // the vector that the first step writes; each later step writes the next
	operands []Operand
	lowered  []bool // by instruction
	stored   []bool
	vectors  []vector
	free     []Place
}

func (p *Program) lower() {
	l := &p.lowering
	l.Program = p
	p.Measures = p.Measures[:0]
	for first := 0; first < len(p.Sums); {
		end := first
		for end < len(p.Sums) && p.facts[p.Sums[end]].pass == p.facts[p.Sums[first]].pass {
			end++
		}
		p.Measures = slices.Grow(p.Measures, 1)[:len(p.Measures)+1]
		l.measure(&p.Measures[len(p.Measures)-1], first, end-first)
		first = end
	}
	l.write(&p.Write)
}

func (l *lowering) begin(pass *Pass, firstSum, sums int) {
	*pass = Pass{Steps: pass.Steps[:0], FirstSum: firstSum, SumCount: sums}
	length := len(l.Instructions)
	l.steps, l.first = l.steps[:0], Scratch+Place(sums)
	l.operands, l.lowered, l.stored = resized(l.operands, length), resized(l.lowered, length), resized(l.stored, length)
}

func (l *lowering) measure(pass *Pass, firstSum, sums int) {
	l.begin(pass, firstSum, sums)
	for i, index := range l.Sums[firstSum:][:sums] {
		in, totals := &l.Instructions[index], plain(Scratch+Place(i))
		x := l.operand(in.Args[0])
		if primitiveOf[in.Op] == addingProduct {
			l.emit(addingProduct, x, x, totals)
		} else {
			l.emit(primitiveOf[in.Op], totals, x)
		}
		l.steps[len(l.steps)-1].Out = totals.Place
	}
	l.allocate(pass)
}

func (l *lowering) write(pass *Pass) {
	l.begin(pass, len(l.Sums), 0)
	for _, in := range l.Instructions {
		if in.Op == Store {
			l.stored[in.Args[0]] = true
		}
	}
	var results [Tensors]Place
	for tensor := range results {
		results[tensor] = Place(tensor)
	}
	for _, in := range l.Instructions {
		if in.Op != Store {
			continue
		}
		// The copies below must not read each other's targets, as they would if two slots changed places.
		if x := l.operand(in.Args[0]); x == plain(x.Place) && x.Place >= l.first {
			results[int(in.Number)] = x.Place
		} else if x != plain(Place(in.Number)) {
			results[int(in.Number)] = l.emit(copying, x).Place
		}
	}
	for tensor, result := range results {
		if result != Place(tensor) {
			l.emit(copying, plain(result))
			l.steps[len(l.steps)-1].Out = Place(tensor)
		}
	}
	l.allocate(pass)
}

func (l *lowering) emit(primitive Primitive, operands ...Operand) Operand {
	step := Step{Primitive: primitive, Out: l.first + Place(len(l.steps)), Factor: noScale}
	copy(step.In[:], operands)
	l.steps = append(l.steps, step)
	return plain(step.Out)
}

// operand makes an instruction's value available to the next step.
func (l *lowering) operand(index uint16) Operand {
	if !l.facts[index].varies {
		return Operand{Place: Ones, Scale: refTo(index), Shift: noShift}
	}
	if !l.lowered[index] {
		l.operands[index], l.lowered[index] = l.compute(&l.Instructions[index]), true
		if l.stored[index] {
			l.vector(index)
		}
	}
	return l.operands[index]
}

// vector is an operand that has neither scale nor shift.
func (l *lowering) vector(index uint16) Operand {
	if x := l.operand(index); x != plain(x.Place) {
		l.operands[index] = l.emit(copying, x)
	}
	return l.operands[index]
}

func (l *lowering) compute(in *Instruction) Operand {
	a, b := in.Args[0], in.Args[1]
	withNumber := (in.Op == Add || in.Op == Mul) && l.facts[a].varies != l.facts[b].varies
	if withNumber && l.facts[b].varies {
		a, b = b, a
	}
	switch {
	case in.Op == Load:
		return plain(Place(in.Number))
	case in.Op == Neg:
		x := l.unshifted(a)
		x.Scale ^= 1
		return x
	case withNumber && in.Op == Add:
		x := l.unshifted(a)
		x.Shift = refTo(b)
		return x
	case withNumber:
		x := l.unshifted(a)
		if x.Scale&^1 != noScale {
			x = l.vector(a)
		}
		x.Scale ^= refTo(b) // which keeps a sign
		return x
	}
	var operands [3]Operand
	for i, arg := range in.args() {
		operands[i] = l.operand(arg)
	}
	return l.emit(primitiveOf[in.Op], operands[:]...)
}

func (l *lowering) unshifted(index uint16) Operand {
	if x := l.operand(index); x.Shift == noShift {
		return x
	}
	return l.vector(index)
}
