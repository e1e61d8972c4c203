// Package formula builds the kernels from the rules, the formats and the samplers.
package formula

import (
	"fmt"
	"slices"
	"strings"
	"unsafe"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/format"
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/kernel/call"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

// UpdateKernels lists the updates in float32 arithmetic: each rule's plain one, and those of its fused mixes.
func UpdateKernels() []*ir.Kernel {
	var kernels []*ir.Kernel
	for _, r := range rules.All() {
		for _, m := range slices.Concat([]rule.Mix{rule.Float32}, r.Fused) {
			weights, state, rounding := format.Of(m.Weights).Name, format.Of(m.State).Name, rule.RoundingNames[m.Rounding]
			k := ir.New[call.Update[float32]](camelCase(r.Name)+weights+state+rounding,
				fmt.Sprintf("Update[%d][dtype.%s][dtype.%s][rule.%s]", r.Code, weights, state, rounding),
				fmt.Sprintf("steps %v weights that have %v state", m.Weights, m.State))
			newUpdate(k, r, m).build()
			if m != rule.Float32 { // whose loops are short, and wait for memory
				k.Schedule()
			}
			kernels = append(kernels, k)
		}
	}
	return kernels
}

// Float64Kernels lists the updates in float64 arithmetic.
func Float64Kernels() []*ir.Kernel {
	var kernels []*ir.Kernel
	for _, r := range rules.All() {
		k := ir.New[call.Update[float64]](camelCase(r.Name), fmt.Sprintf("Update[%d]", r.Code), "steps float64 operands")
		newUpdate(k, r, rule.Float32).build()
		kernels = append(kernels, k)
	}
	return kernels
}

func camelCase(snakeCase string) (name string) {
	for word := range strings.SplitSeq(snakeCase, "_") {
		name += strings.ToUpper(word[:1]) + word[1:]
	}
	return name
}

// update builds the kernel of one rule and mix.
type update struct {
	*ir.Kernel
	rule    *rule.Rule
	mix     rule.Mix
	written []operand // the slots, then the weight
}

// operand is a tensor of an update.
type operand struct {
	*format.Format
	role batch.Role
	at   format.Place
}

func newUpdate(k *ir.Kernel, r *rule.Rule, m rule.Mix) *update {
	u := &update{Kernel: k, rule: r, mix: m}
	for i, slot := range r.Slots {
		stored := m.State
		if slot.Wide {
			stored = dtype.Float32
		}
		u.written = append(u.written, newOperand(batch.Slot(i), batch.Slot(i).Scale(), stored))
	}
	u.written = append(u.written, newOperand(batch.Weight, batch.Residual, m.Weights))
	// A NaN is the default one, or comes from an operand. Only these two types have long ones.
	u.written[len(r.Slots)].at.ShortNaNs = !slices.ContainsFunc(u.written, func(o operand) bool {
		return o.Type == dtype.Float32 || o.Type == dtype.Float16
	})
	return u
}

func newOperand(role, extra batch.Role, stored dtype.Type) operand {
	f := format.Of(stored)
	return operand{Format: f, role: role, at: f.At(int(role), int(extra), true)}
}

// in is the operand's value in an element.
func (o operand) in(e *rule.Element) *ir.F {
	if o.role == batch.Weight {
		return &e.Weight
	}
	return &e.Slots[o.role-batch.Slot0]
}

func (u *update) compensates(o operand) bool {
	return o.role == batch.Weight && o.Join != nil && u.mix.Rounding == rule.Compensated
}

func (u *update) roundsAs(o operand) dtype.Quantity {
	return o.RoundsAs(o.role, u.rule, u.mix.Rounding)
}

func (u *update) apply(e rule.Element) rule.Element {
	return u.rule.Formula.Apply(e, func(i int) ir.F {
		if u.rule.Formula.Coefficients[i].Rare && u.mix != rule.Float32 {
			return ir.Num(0)
		}
		return u.Indexed("Coefficients", i)
	})
}

func (u *update) build() {
	if u.pairs() {
		u.buildPaired()
		return
	}
	grad := newOperand(batch.Grad, batch.Grad, u.mix.Weights)
	e := rule.Element{Grad: grad.Load(grad.at, dtype.Plain)}
	for _, o := range u.written {
		if u.compensates(o) {
			*o.in(&e) = o.Join(o.at)
		} else {
			*o.in(&e) = o.Load(o.at, o.role.Quantity(u.rule))
		}
	}
	e = u.apply(e)
	for _, o := range u.written {
		u.store(o, *o.in(&e), e.Grad)
	}
}

func (u *update) store(o operand, x, grad ir.F) {
	switch {
	case o.Block > 0:
		tile := int(o.role) * int(unsafe.Sizeof(call.Tiles{}[0]))
		ir.Store(u.Kernel, ir.Stream{Index: int(call.Results), Size: 4, Displacement: tile}, x)
		o.Measure(u.Kernel, o.at, x)
	case u.compensates(o):
		o.Split(u.Kernel, o.at, x)
	case o.Dithers(o.role, u.mix.Rounding):
		o.Dither(u.Kernel, o.at, x, u.roundsAs(o), format.Random{Grad: grad, Salt: ir.Int(o.role.Salt(u.rule))})
	default:
		o.Store(u.Kernel, o.at, x, u.roundsAs(o))
	}
}
