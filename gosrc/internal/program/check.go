package program

import (
	"errors"
	"fmt"
	"slices"
)

// Program is a checked Source with its passes. The zero value is ready for Decode, which reuses its memory.
type Program struct {
	Source
	// Measures are the passes that take sums, in order. They write no tensor.
	Measures []Pass
	// Write is the last pass. It has no steps if the program changes no tensor.
	Write Pass
	// Sums are the instructions that Measures find the values of, pass by pass.
	Sums []uint16
	// Reports are the values to store in the parameter's scalars.
	Reports []Ref

	facts    []fact
	numbers  []uint16 // the instructions that give one number for the whole tensor
	lowering lowering
}

// fact is what is known of an instruction's value.
type fact struct {
	varies bool // from element to element
	needed bool
	pass   int // the first in which it can be had
}

// Decode reads and checks an encoded program. It keeps no reference to data.
func (p *Program) Decode(data []byte) error {
	if err := p.decode(data); err != nil {
		return err
	}
	if err := p.check(); err != nil {
		return err
	}
	p.findNeeded()
	if len(p.Sums) > MaxSums {
		return fmt.Errorf("the program takes %d sums, but may take at most %d", len(p.Sums), MaxSums)
	}
	p.lower()
	return nil
}

// SumOp is the operation of one of the Sums.
func (p *Program) SumOp(sum int) Op { return p.Instructions[p.Sums[sum]].Op }

func (p *Program) check() error {
	p.facts, p.Reports = resized(p.facts, len(p.Instructions)), p.Reports[:0]
	var stored [Tensors]bool
	for i := range p.Instructions {
		if err := p.checkInstruction(i, &stored); err != nil {
			return fmt.Errorf("instruction %d of the program %w", i, err)
		}
	}
	return nil
}

// checkInstruction also finds the instruction's facts. Its error reads as a predicate.
func (p *Program) checkInstruction(index int, stored *[Tensors]bool) error {
	in, f := &p.Instructions[index], &p.facts[index]
	if in.Op >= OpCount {
		return fmt.Errorf("has the unknown operation %d", in.Op)
	}
	for _, arg := range in.args() {
		if int(arg) >= index || p.Instructions[arg].Op >= Store {
			return fmt.Errorf("takes %d, which is no earlier value", arg)
		}
		f.varies, f.pass = f.varies || p.facts[arg].varies, max(f.pass, p.facts[arg].pass)
	}
	if in.Op == Load || in.Op == Store {
		if !(in.Number >= 0 && in.Number < float64(Slot0+len(p.Slots))) || in.Number != float64(int(in.Number)) {
			return fmt.Errorf("names tensor %v, which the rule lacks", in.Number)
		}
	}
	switch {
	case in.Op == Load:
		f.varies = true
	case in.Op.IsSum():
		f.varies, f.pass = false, f.pass+1
	case in.Op == Store:
		if in.Number == Grad || stored[int(in.Number)] {
			return errors.New("writes the gradient, or a tensor that is written already")
		}
		stored[int(in.Number)], f.needed = true, true
	case in.Op == Report:
		if f.varies || in.Number != float64(len(p.Reports)) || len(p.Reports) == MaxReports {
			return fmt.Errorf("must report one number, to the next of %d scalars", MaxReports)
		}
		p.Reports, f.needed = append(p.Reports, refTo(in.Args[0])), true
	}
	return nil
}

// findNeeded lists the numbers and the sums that some result depends on.
func (p *Program) findNeeded() {
	for i := len(p.Instructions) - 1; i >= 0; i-- {
		for _, arg := range p.Instructions[i].args() {
			p.facts[arg].needed = p.facts[arg].needed || p.facts[i].needed
		}
	}
	p.numbers, p.Sums = p.numbers[:0], p.Sums[:0]
	for i, f := range p.facts {
		switch op := p.Instructions[i].Op; {
		case !f.needed || f.varies || op >= Store:
		case op.IsSum():
			p.Sums = append(p.Sums, uint16(i))
		default:
			p.numbers = append(p.numbers, uint16(i))
		}
	}
	slices.SortStableFunc(p.Sums, func(a, b uint16) int { return p.facts[a].pass - p.facts[b].pass })
}
