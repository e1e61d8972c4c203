// Package machine holds what the assembly back ends share: a loop of instructions on unlimited vector
// registers, and the allocator that fits it to real ones.
package machine

import (
	"fmt"
	"slices"

	"goptim/gosrc/internal/ir"
)

// Instr is one instruction, or a short sequence, and stands for the vector that it produces.
type Instr struct {
	// Text has {d} for the result and {0}, {1}, ... for the arguments, each with an optional :suffix
	// for Target.Register. The result may share a register with an argument.
	Text string
	Word uint32 // an encoding without its registers, for targets whose assembler lacks the instruction
	Args []*Instr

	Tied     bool // overwrites its first argument
	Commutes bool // its two arguments may swap
	Memory   bool // its second argument may be a stack slot
	Varying  bool // differs between iterations even if its arguments do not
	PerBlock bool // differs only between blocks
	Effect   bool // produces nothing

	into      *Instr // the carried value that it updates
	invariant bool   // within a block
}

// Section is a part of a loop.
type Section int

// The sections, in the order in which they run.
const (
	Setup      Section = iota
	BlockStart         // before the first iteration of each block of dtype.QuantBlock lanes
	Body
	BlockEnd // after the last
	Finish
	sectionCount
)

// Program collects a kernel's instructions. It merges repeats, and moves each to the earliest section
// that has its arguments.
type Program struct {
	sections [sectionCount][]*Instr
	carried  []*Instr
	seen     map[string]*Instr
	current  Section
}

// NewProgram starts a program whose instructions go to the Body.
func NewProgram() *Program { return &Program{seen: map[string]*Instr{}, current: Body} }

// In sends the instructions that emit makes to another section.
func (p *Program) In(section Section, emit func()) {
	p.current = section
	emit()
	p.current = Body
}

// Emit adds an instruction.
func (p *Program) Emit(in Instr) *Instr {
	key := in.Text
	for _, arg := range in.Args {
		key += fmt.Sprintf(" %p", arg)
	}
	if earlier := p.seen[key]; earlier != nil && !in.Effect {
		return earlier
	}
	p.seen[key] = &in
	varies := in.Varying || in.Effect || slices.ContainsFunc(in.Args, func(a *Instr) bool { return !a.invariant })
	in.invariant = !varies
	in.PerBlock = in.PerBlock || !varies && slices.ContainsFunc(in.Args, func(a *Instr) bool { return a.PerBlock })
	section := p.current
	if in.PerBlock {
		section = BlockStart
	} else if in.invariant {
		section = Setup
	}
	p.sections[section] = append(p.sections[section], &in)
	return &in
}

// Carry makes a value that keeps its register for the whole loop, and starts as an invariant.
func (p *Program) Carry(initial *Instr) *Instr {
	carried := &Instr{Args: []*Instr{initial}}
	p.carried = append(p.carried, carried)
	return carried
}

// Update adds an instruction whose result replaces a carried value.
func (p *Program) Update(carried *Instr, in Instr) {
	in.into, in.Commutes = carried, false
	p.sections[p.current] = append(p.sections[p.current], &in)
}

// Lowering turns one operation into instructions, given its arguments and which of the unrolled copies it is in.
type Lowering func(n *ir.Node, args []*Instr, copyIndex int) *Instr

// Lower interleaves the instructions of several copies of a kernel's formula.
func Lower(k *ir.Kernel, copies int, convertsHalves bool, lower Lowering) {
	type key struct {
		*ir.Node
		copyIndex int
	}
	done := map[key]*Instr{}
	var value func(*ir.Node, int) *Instr
	value = func(n *ir.Node, copyIndex int) *Instr {
		result, ok := done[key{n, copyIndex}]
		switch {
		case ok:
		case n.Op == ir.OpCast:
			result = value(n.Args[0], copyIndex)
		case !convertsHalves && (n.Op == ir.OpToHalf || n.Op == ir.OpFromHalf):
			result = value(ir.SoftHalf(n), copyIndex)
		default:
			args := make([]*Instr, len(n.Args))
			for i, arg := range n.Args {
				args[i] = value(arg, copyIndex)
			}
			result = lower(n, args, copyIndex)
		}
		done[key{n, copyIndex}] = result
		return result
	}
	for _, n := range k.Nodes() {
		for copyIndex := range copies {
			value(n, copyIndex)
		}
	}
}

// prune drops the instructions that nothing depends on.
func (p *Program) prune() {
	needed := map[*Instr]bool{}
	for _, carried := range p.carried {
		needed[carried.Args[0]] = true
	}
	for section := Finish; section >= Setup; section-- {
		for _, in := range slices.Backward(p.sections[section]) {
			if needed[in] || in.Effect || in.into != nil {
				needed[in] = true
				for _, arg := range in.Args {
					needed[arg] = true
				}
			}
		}
		p.sections[section] = slices.DeleteFunc(p.sections[section], func(in *Instr) bool { return !needed[in] })
	}
}
