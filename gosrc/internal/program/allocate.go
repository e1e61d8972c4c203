package program

// Joins steps, and fits their vectors into as few places as it can, so that all of them stay in the L1 cache.

import "slices"

// vector is what is known of a place before allocation.
type vector struct {
	uses     int
	lastUse  int // a step's index
	dropped  bool
	inTensor bool
	place    Place
}

func (l *lowering) allocate(pass *Pass) {
	l.vectors = resized(l.vectors, int(l.first)+len(l.steps))
	for i := range l.vectors {
		l.vectors[i].place = Place(i)
	}
	l.findUses()
	l.joinAdditions()
	l.joinRoots()
	for i := range l.steps {
		l.steps[i].simplify()
	}
	l.findUses()
	l.writeInPlace()

	pass.Places, l.free = int(l.first), l.free[:0]
	for i, step := range l.steps {
		if l.resultOf(i).dropped {
			continue
		}
		for k, x := range step.Operands() {
			v := &l.vectors[x.Place]
			step.In[k].Place = v.place
			if x.Place < Tensors {
				pass.Reads[x.Place] = true
			}
			if v.uses--; v.uses == 0 && v.place >= l.first {
				l.free = append(l.free, v.place)
			}
		}
		out := &l.vectors[step.Out]
		switch last := len(l.free) - 1; {
		case out.place < l.first:
		case last >= 0:
			out.place, l.free = l.free[last], l.free[:last]
		default:
			out.place = Place(pass.Places)
			pass.Places++
		}
		step.Out = out.place
		pass.Steps = append(pass.Steps, step)
	}
}

func (l *lowering) resultOf(step int) *vector { return &l.vectors[int(l.first)+step] }

func (l *lowering) findUses() {
	for i := range l.vectors {
		l.vectors[i].uses, l.vectors[i].lastUse = 0, 0
	}
	for i := range l.steps {
		if l.resultOf(i).dropped {
			continue
		}
		for _, x := range l.steps[i].Operands() {
			l.vectors[x.Place].uses++
			l.vectors[x.Place].lastUse = i
		}
	}
}

// joinAdditions has an addition compute a product or a quotient that nothing else needs.
func (l *lowering) joinAdditions() {
	for i := range l.steps {
		step := &l.steps[i]
		for side := 0; side < 2 && step.Primitive == adding; side++ {
			term, other := step.In[side], step.In[1-side]
			if term.Place < l.first || term.Shift != noShift || l.vectors[term.Place].uses > 1 {
				continue
			}
			switch source := &l.steps[term.Place-l.first]; source.Primitive {
			case multiplying:
				step.Primitive, step.In = addingProduct, [3]Operand{source.In[0], source.In[1], other}
			case dividing:
				step.Primitive, step.In = addingQuotient, [3]Operand{source.In[0], source.In[1], other}
			default:
				continue
			}
			step.Factor, l.vectors[term.Place].dropped = term.Scale, true
		}
	}
}

// joinRoots has a division compute the root that it divides by, if nothing else needs that.
func (l *lowering) joinRoots() {
	for i := range l.steps {
		step := &l.steps[i]
		root := step.In[1]
		if l.resultOf(i).dropped || step.Primitive != dividing && step.Primitive != addingQuotient {
			continue
		}
		if root.Place < l.first || l.vectors[root.Place].uses > 1 || l.steps[root.Place-l.first].Primitive != roots {
			continue
		}
		if step.Primitive == dividing {
			step.In[2] = Operand{Place: Ones, Scale: noShift, Shift: noShift}
		}
		step.Primitive, step.In[1] = addingOverRoot, l.steps[root.Place-l.first].In[0]
		step.RootScale, step.RootShift, l.vectors[root.Place].dropped = root.Scale, root.Shift, true
	}
}

// simplify picks a primitive that leaves out the arithmetic that would change nothing.
func (s *Step) simplify() {
	a, b, c := s.In[0], s.In[1], s.In[2]
	switch {
	case slices.ContainsFunc(s.Operands(), func(x Operand) bool { return x.Shift != noShift }):
	case s.Primitive == adding:
		s.Primitive = blending
	case s.Primitive != addingProduct:
	case a == b && a.isUnscaled() && c.isUnscaled() && s.Factor == noScale:
		s.Primitive, s.In = addingSquare, [3]Operand{a, c}
	default:
		s.Primitive = blendingProduct
	}
}

// isUnscaled never holds for the gradient, whose scale is known only when the step runs.
func (x Operand) isUnscaled() bool { return x.Scale == noScale && x.Place != Grad }

// writeInPlace sends a result straight to its tensor, unless a later step reads the old value.
func (l *lowering) writeInPlace() {
	for i, step := range l.steps {
		if step.Out >= Tensors {
			continue
		}
		source := step.In[0].Place
		if v := &l.vectors[source]; !v.inTensor && l.vectors[step.Out].lastUse <= int(source-l.first) {
			v.place, v.inTensor, l.resultOf(i).dropped = step.Out, true, true
		}
	}
}
