//go:build python

package main

// #include "bridge.h"
import "C"

import (
	"unsafe"

	"goptim/gosrc/internal/cpu"
	"goptim/gosrc/internal/kernel"
	"goptim/gosrc/internal/rng"
)

// goptim_private_mask fills a cpu.Mask from an rng.Twister whose lock the caller holds, and says in drawn if it did.
//
//export goptim_private_mask
func goptim_private_mask(data unsafe.Pointer, length C.int64_t, size C.int, one C.uint64_t, probability C.double,
	twister unsafe.Pointer, drawn *C.int, report *C.goptim_error,
) C.int32_t {
	return answer(report, func() error {
		isa, err := kernel.Active()
		mask := cpu.Mask{Data: data, Len: int(length), Size: int(size), One: uint64(one), Probability: float64(probability)}
		if err == nil && mask.Draw((*rng.Twister)(twister), isa.Set) {
			*drawn = 1
		}
		return err
	})
}
