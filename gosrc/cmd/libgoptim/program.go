package main

// #include "bridge.h"
import "C"

import (
	"unsafe"

	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

// program reads the settings of a recorded rule, whose values are the words of its encoding.
func (r *reader) program(from *C.goptim_settings) (*rule.Hyper, error) {
	words, err := array(from.values, C.int64_t(from.value_count), "values")
	if err != nil {
		return nil, err
	}
	recorded := &extend(&r.recorded, 1)[0]
	if *recorded == nil {
		*recorded = new(rules.Recorded)
	}
	if err := (*recorded).Decode(unsafe.Slice((*byte)(unsafe.Pointer(from.values)), 8*len(words))); err != nil {
		return nil, valueError{err}
	}
	h := &extend(&r.hypers, 1)[0]
	*h = rule.Hyper{Rule: &(*recorded).Rule, Rounding: rule.Rounding(from.rounding)}
	return h, nil
}
