package engine

import (
	"slices"
	"sync"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/cpu"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/rng"
	"goptim/gosrc/internal/rule"
)

// plan is the working memory of one step. Plans are reused, so that a step makes no garbage.
type plan struct {
	updates      []batch.Update
	grads        []*batch.Tensor
	coefficients []rule.Coefficients // updates that follow each other often share theirs
	step         rule.Step           // the latest that coefficients were prepared for, with its scalars advanced
	advanced     []earlier           // until the step has succeeded
	aliases      aliasFinder
	sorter       cpu.Sorter
}

// earlier is what a counter or a scalar held before the step.
type earlier struct {
	number *batch.Tensor
	value  float64
}

var plans = sync.Pool{New: func() any { return new(plan) }}

// advance prepares each update and counts its step, in batch order so that a parameter listed twice takes two.
func (p *plan) advance(seed uint64, gradScale float64) {
	p.coefficients = slices.Grow(p.coefficients, len(p.updates)) // updates point into it
	var prepared rule.Step
	for i := range p.updates {
		u := &p.updates[i]
		step := rule.Step{Hyper: u.Hyper, Number: float64(u.Step), GradScale: gradScale, Fresh: u.Fresh}
		counter, scalars := u.Tensors[batch.Counter], u.Tensors[batch.Scalar0:][:len(u.Hyper.Rule.Scalars)]
		if counter != nil {
			step.Number = counter.Number() + 1
		}
		for k, scalar := range scalars {
			step.Scalars[k], step.Single[k] = scalar.Number(), scalar.Type == dtype.Float32
		}
		if step != prepared {
			prepared, p.step = step, step
			p.coefficients = p.coefficients[:len(p.coefficients)+1]
			u.Hyper.Rule.Formula.Prepare(&p.step, &p.coefficients[len(p.coefficients)-1])
		}
		u.Coefficients = &p.coefficients[len(p.coefficients)-1]
		u.Noise = rng.Stream{Seed: seed, Position: u.Position, Step: uint64(step.Number)}
		if u.Hold {
			continue
		}
		if counter != nil {
			p.write(counter, step.Number)
		}
		for k, scalar := range scalars {
			p.write(scalar, p.step.Scalars[k])
		}
	}
}

func (p *plan) write(number *batch.Tensor, value float64) {
	before := number.Number()
	number.SetNumber(value)
	p.advanced = append(p.advanced, earlier{number: number, value: before})
}

// commit keeps the counters and scalars as they are.
func (p *plan) commit() {
	clear(p.advanced)
	p.advanced = p.advanced[:0]
}

// rewind puts back the counters and scalars that have advanced since the last commit.
func (p *plan) rewind() {
	for _, e := range slices.Backward(p.advanced) {
		e.number.SetNumber(e.value)
	}
}

func (p *plan) release() {
	p.commit()
	p.sorter.Reset()
	clear(p.updates)
	clear(p.grads)
	p.updates, p.grads, p.coefficients, p.step = p.updates[:0], p.grads[:0], p.coefficients[:0], rule.Step{}
	plans.Put(p)
}
