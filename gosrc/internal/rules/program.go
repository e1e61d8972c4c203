package rules

import (
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/program"
	"goptim/gosrc/internal/rule"
)

// ProgramCode stands for any rule that was recorded at run time. In the C ABI it is private, and the memory of its
// values holds the encoded program.
const ProgramCode = rule.MaxCodes - 2

// The limits that package program repeats must agree.
const (
	_ = uint(program.MaxSlots-rule.MaxSlots) + uint(rule.MaxSlots-program.MaxSlots)
	_ = uint(rule.MaxScalars - program.MaxReports)
)

// Recorded is the rule of a program. The zero value is ready for Decode, which reuses its memory.
type Recorded struct {
	rule.Rule
	program program.Program
	slots   [rule.MaxSlots]rule.Slot
}

var reports = [program.MaxReports]rule.Scalar{{Name: "the first report"}, {Name: "the second report"}}

type programCoefficients[T any] struct{ GradScale T }

// A program has its numbers in it. It never flushes, since nothing says that it has an eps to hide that.
var programFormula = rule.NewFormula(
	func(s *rule.Step) programCoefficients[float64] { return programCoefficients[float64]{s.GradScale} },
	neverFlush,
	func(e rule.Element, _ *programCoefficients[ir.F]) rule.Element { return e },
)

// ProgramGradScale is what a program's gradient is multiplied by as it is read.
func ProgramGradScale(c *rule.Coefficients) float64 { return c.Double[0] }

// Decode declares the rule of an encoded program.
func (r *Recorded) Decode(data []byte) error {
	p := &r.program
	if err := p.Decode(data); err != nil {
		return err
	}
	for i, slot := range p.Slots {
		r.slots[i] = rule.Slot{Name: slot.Name, Quantity: dtype.FirstMoment, Wide: slot.Wide}
		if slot.Squared {
			r.slots[i].Quantity = dtype.SecondMoment
		}
	}
	sums := len(p.Sums)+len(p.Reports) > 0
	r.Rule = rule.Rule{
		Name: "a program", Code: ProgramCode, Private: true, Program: p, Formula: programFormula,
		Slots: r.slots[:len(p.Slots)], Scalars: reports[:len(p.Reports)],
		Counter: p.Counter, Int8: true, Lazy: !sums, Reduces: sums,
	}
	return nil
}
