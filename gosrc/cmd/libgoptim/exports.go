// Command libgoptim is the C library that goptim.h describes. With the build tag "python" it is also the
// extension module goptim._native.
package main

// #include "bridge.h"
import "C"

import (
	"errors"
	"fmt"
	"runtime/debug"
	"strings"
	"unsafe"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/cpu"
	"goptim/gosrc/internal/engine"
	"goptim/gosrc/internal/kernel"
	"goptim/gosrc/internal/metal"
	"goptim/gosrc/internal/rng"
	"goptim/gosrc/internal/rule"
)

func main() {}

var gpu = &engine.GPU{Check: metal.Check, Step: metal.Step, SumSquares: metal.SumSquares, Fill: metal.Fill}

//export goptim_abi_version
func goptim_abi_version() C.int32_t { return C.GOPTIM_ABI_VERSION }

//export goptim_apply
func goptim_apply(call *C.goptim_call, threads *C.const_threads, report *C.goptim_error) C.int32_t {
	return serve(threads, report, func(e engine.Engine, r *reader) error {
		if err := r.readCall(call); err != nil {
			return err
		}
		err := e.Step(&r.batch)
		call.norm = C.double(r.batch.Norm)
		if r.batch.Skipped {
			call.skipped = 1
		}
		return err
	})
}

//export goptim_sum_squares
func goptim_sum_squares(tensors *C.const_tensor, count C.int64_t, sum *C.double,
	threads *C.const_threads, report *C.goptim_error,
) C.int32_t {
	return serve(threads, report, func(e engine.Engine, r *reader) error {
		list, err := r.list(tensors, count)
		if err != nil {
			return err
		}
		if sum == nil {
			return nullError("sum")
		}
		total, err := e.SumSquares(list)
		if err == nil {
			*sum = C.double(total)
		}
		return err
	})
}

// goptim_private_zero serves Python, whose new state is not untouched zeros as calloc's is.
//
//export goptim_private_zero
func goptim_private_zero(tensors *C.const_tensor, count C.int64_t, threads *C.const_threads, report *C.goptim_error) C.int32_t {
	return serve(threads, report, func(e engine.Engine, r *reader) error {
		list, err := r.list(tensors, count)
		if err != nil {
			return err
		}
		return e.Zero(list)
	})
}

//export goptim_fill
func goptim_fill(out *C.const_tensor, draw *C.const_draw, threads *C.const_threads, report *C.goptim_error) C.int32_t {
	return serve(threads, report, func(e engine.Engine, r *reader) error {
		list, err := r.list(out, 1)
		if err != nil {
			return err
		}
		if draw == nil {
			return nullError("draw")
		}
		return e.Fill(list[0], &rng.Draw{
			Distribution: rng.Distribution(draw.distribution), Seed: uint64(draw.seed),
			Loc: float64(draw.loc), Scale: float64(draw.scale), Rate: float64(draw.rate),
			Alpha: float64(draw.alpha), Beta: float64(draw.beta),
		})
	})
}

//export goptim_isa
func goptim_isa(name *C.char, report *C.goptim_error) C.int32_t {
	return serve(nil, report, func(engine.Engine, *reader) error {
		if name == nil {
			return nullError("name")
		}
		isa, err := kernel.Active()
		copyString(unsafe.Slice(name, 16), isa.Name)
		return err
	})
}

//export goptim_isas
func goptim_isas(names *C.char, report *C.goptim_error) C.int32_t {
	return answer(report, func() error {
		if names == nil {
			return nullError("names")
		}
		copyString(unsafe.Slice(names, 128), strings.Join(kernel.Names(), ","))
		return nil
	})
}

// serve runs one call that needs the kernels.
func serve(threads *C.const_threads, report *C.goptim_error, call func(engine.Engine, *reader) error) C.int32_t {
	return answer(report, func() error {
		// Coefficients must not depend on the caller's rounding or flushing. A callback stays on its thread.
		defer kernel.SetFloatMode(false).Restore()
		if _, err := kernel.Active(); err != nil {
			return valueError{err}
		}
		t := borrowTeam()
		defer t.release()
		allowed, err := t.threads(threads)
		if err != nil {
			return err
		}
		r := readers.Get().(*reader)
		defer r.release()
		return call(engine.Engine{Threads: allowed, GPU: gpu}, r)
	})
}

// answer turns a call's error, panic or memory fault into a status and a report.
func answer(report *C.goptim_error, call func() error) C.int32_t {
	err := func() (err error) {
		defer cpu.Recover(debug.SetPanicOnFault(true), &err)
		return call()
	}()
	if err == nil {
		return C.GOPTIM_OK
	}
	status, index, address := C.int32_t(C.GOPTIM_FAILED), -1, uintptr(0)
	if tensor, ok := errors.AsType[*batch.Error](err); ok {
		status, index, err = C.GOPTIM_BAD_TENSOR, tensor.Index, tensor.Cause
	} else if fault, ok := errors.AsType[*cpu.Fault](err); ok {
		status, address = C.GOPTIM_FAULT, fault.Address
	} else if errors.As(err, new(*rule.RangeError)) || errors.As(err, new(valueError)) {
		status = C.GOPTIM_BAD_VALUE
	}
	if report != nil {
		report.index, report.address = C.int64_t(index), C.uint64_t(address)
		copyString(report.message[:], err.Error())
	}
	return status
}

// valueError is a bad argument that is neither a tensor nor a number out of range.
type valueError struct{ error }

func nullError(name string) error { return valueError{fmt.Errorf("%s is NULL", name)} }

func copyString(to []C.char, text string) {
	to[copy(unsafe.Slice((*byte)(unsafe.Pointer(&to[0])), len(to)-1), text)] = 0
}
