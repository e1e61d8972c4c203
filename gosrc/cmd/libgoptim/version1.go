package main

// The adapter that serves goptim_step, whose structs name the moments of the first four rules.

// #include "bridge.h"
import "C"

import (
	"errors"
	"strings"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

func (r *reader) readVersion1(first *C.const_param, count C.int64_t, gradScale C.double, seed C.uint64_t) error {
	list, err := array(first, count, "params")
	if err != nil {
		return err
	}
	r.batch.GradScale, r.batch.Seed, r.batch.StallCounters = float64(gradScale), uint64(seed), true
	params := extend(&r.batch.Params, len(list))
	for i := range list {
		from, to := &list[i], &params[i]
		to.Position = uint32(from.position)
		if i > 0 && from.hyper == list[i-1].hyper {
			to.Hyper = params[i-1].Hyper
		} else if to.Hyper, err = r.hyper(from.hyper); err != nil {
			return err
		}
		tensors := byRole{
			batch.Weight: from.weight, batch.Grad: from.grad, batch.Residual: from.compensation, batch.Counter: from.step,
			batch.Slot0: from.exp_avg, batch.Scale0: from.exp_avg_scale,
			batch.Slot0 + 1: from.exp_avg_sq, batch.Scale0 + 1: from.exp_avg_sq_scale,
			batch.Slot0 + 2: from.max_exp_avg_sq, batch.Scale0 + 2: from.max_exp_avg_sq_scale,
		}
		if err := r.readTensors(&tensors, to); err != nil {
			return &batch.Error{Index: i, Cause: err}
		}
	}
	return nil
}

// inVersion1Words gives an unwanted third slot, which its rule has no name for, the name of goptim_param's field.
func inVersion1Words(err error) error {
	if refusal, ok := errors.AsType[*batch.Error](err); ok {
		refusal.Cause = errors.New(strings.Replace(refusal.Cause.Error(), "slots[2]", "max_exp_avg_sq", 1))
	}
	return err
}

func (r *reader) hyper(from *C.goptim_hyper) (*rule.Hyper, error) {
	if from == nil {
		return nil, nil
	}
	if from.rule < C.GOPTIM_ADAM || from.rule > C.GOPTIM_ADAMAX_UPDATE {
		return nil, unknownRule(from.rule)
	}
	h := &extend(&r.hypers, 1)[0]
	*h = rule.Hyper{
		Rule: rules.ByCode(int32(from.rule)), Rounding: rule.Rounding(from.rounding),
		Values: [rule.MaxValues]float64{
			float64(from.lr), float64(from.beta1), float64(from.beta2), float64(from.eps), float64(from.weight_decay),
			asNumber(from.decoupled != 0), asNumber(from.maximize != 0), asNumber(from.bias_correction != 0),
		},
	}
	return h, nil
}

func asNumber(flag bool) float64 {
	if flag {
		return 1
	}
	return 0
}
