package optimizer

import (
	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/rule"
)

// Switch moves the weights to their values for training or for evaluation, if the rule tells the two apart.
func (o *Optimizer) Switch(params [][]float32, train bool) error {
	if o.isZero() {
		return ErrZeroOptimizer
	}
	of := o.config.Hyper.Rule
	if of.Switch == nil || o.evaluating != train {
		return nil
	}
	if len(params) < len(o.states) {
		return &LengthError{Name: "params", Index: -1, Len: len(params), Want: len(o.states)}
	}
	settings := of.Switch(&o.config.Hyper, train)
	defer o.releaseSlices()
	for i, s := range o.states {
		if s == nil {
			continue
		}
		if len(params[i]) != s.length {
			return &LengthError{Name: "params", Index: i, Len: len(params[i]), Want: s.length}
		}
		param := batch.Param{Hyper: &settings, Position: uint32(i)}
		copy(param.Tensors[:batch.Slot(len(settings.Rule.Slots))], s.tensors[:])
		// The gradient is ignored, so the weight serves.
		if err := o.add(&param, params[i], params[i]); err != nil {
			return err
		}
	}
	if err := o.run(0); err != nil {
		return err
	}
	o.evaluating = !train
	return nil
}

// rewind restores the defaults of the values that a rule advances by itself, which are state and not settings.
func rewind(h *rule.Hyper) {
	if h.Rule.Advance == nil {
		return
	}
	defaults := h.Rule.Defaults()
	advanced := defaults
	h.Rule.Advance(&advanced)
	for i, value := range defaults.Values {
		if advanced.Values[i] != value {
			h.Values[i] = value
		}
	}
}
