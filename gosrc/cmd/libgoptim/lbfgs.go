package main

// #include "bridge.h"
import "C"

import (
	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/engine"
)

// goptim_private_two_loops serves Python's LBFGS. The tensors are the fields of a batch.Recursion, in order.
//
//export goptim_private_two_loops
func goptim_private_two_loops(tensors *C.const_tensor, entries C.int64_t, scale C.double,
	threads *C.const_threads, report *C.goptim_error,
) C.int32_t {
	return serve(threads, report, func(e engine.Engine, r *reader) error {
		list, err := r.list(tensors, 2+3*entries)
		if err != nil {
			return err
		}
		history := list[2:]
		return e.TwoLoops(&batch.Recursion{
			Direction: list[0], Alphas: list[1], Scale: float64(scale),
			Steps: history[:entries], Changes: history[entries : 2*entries], Rhos: history[2*entries:],
		})
	})
}
