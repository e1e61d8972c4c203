package formula

import (
	"fmt"

	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/format"
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/kernel/call"
	"goptim/gosrc/internal/rng"
)

var (
	values = ir.Stream{Index: call.Values, Size: 4}
	grads  = ir.Stream{Index: call.Grads, Size: 4}
)

// codec starts a kernel that lives in a field of the codecs of one format, or of one of their quantities.
func codec(f *format.Format, field, doc string, q ...dtype.Quantity) *ir.Kernel {
	name, slot := field+f.Name, fmt.Sprintf("Codecs[dtype.%s].%s", f.Name, field)
	for _, quantity := range q {
		name += quantity.String()
		slot += fmt.Sprintf("[dtype.%v]", quantity)
	}
	return ir.New[rng.Noise](name, slot, doc)
}

func codecs(f *format.Format) []*ir.Kernel {
	var kernels []*ir.Kernel
	add := func(field, doc string, q ...dtype.Quantity) *ir.Kernel {
		kernels = append(kernels, codec(f, field, doc, q...))
		return kernels[len(kernels)-1]
	}
	// What a step writes it has just read, so the stores need no prefetch.
	far, near := f.At(call.Stored, call.Extra, true), f.At(call.Stored, call.Extra, false)
	if f.Join != nil {
		ir.Store(add("Join", "rebuilds float32 masters from weights and residuals"), values, f.Join(far))
		f.Split(add("Split", "stores float32 masters as weights and residuals"), near, values.Float())
	}
	if f.Measure != nil {
		f.Measure(add("Measure", "stores the scale of each block"), near, values.Float())
	}
	for q := range dtype.QuantityCount {
		if q == dtype.Plain && f.Block > 0 {
			continue
		}
		ir.Store(add("Decode", "converts stored elements to float32", q), values, f.Load(far, q))
		if f.Store != nil {
			f.Store(add("Nearest", "rounds float32 values and stores them", q), near, values.Float(), q)
		}
		k := add("Stochastic", "rounds float32 values at random and stores them", q)
		f.Dither(k, near, values.Float(), q, format.Random{Grad: grads.Float(), Salt: k.Word("Salt")})
	}
	return kernels
}

func sumSquares(f *format.Format) *ir.Kernel {
	k := codec(f, "SumSquares", "adds the squares of stored elements to the float64 sums in Extra")
	k.SumSquares(ir.Stream{Index: call.Extra}, f.Load(f.At(call.Stored, call.Extra, true), dtype.Plain))
	return k
}

func accumulate(f *format.Format) *ir.Kernel {
	k := codec(f, "Accumulate", "adds stored elements to float32 values")
	ir.Store(k, values, values.Float().Add(f.Load(f.At(call.Stored, call.Extra, false), dtype.Plain)))
	return k
}

// CodecKernels lists the conversions to and from float32, and the reductions over stored elements.
func CodecKernels() []*ir.Kernel {
	var kernels []*ir.Kernel
	for _, f := range format.All {
		if f.Rounds() {
			kernels = append(kernels, codecs(f)...)
		}
		if f.Type.IsFloat() && f.Type != dtype.Float64 {
			kernels = append(kernels, sumSquares(f), accumulate(f))
		}
	}
	return kernels
}
