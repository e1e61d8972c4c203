package formula

import (
	"fmt"

	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/kernel/call"
	"goptim/gosrc/internal/program"
)

// PrimitiveKernels lists the loops that programs run on, in the arithmetic of T.
func PrimitiveKernels[T float32 | float64]() []*ir.Kernel {
	var kernels []*ir.Kernel
	for code, p := range program.Primitives {
		k := ir.New[call.Operands[T]]("Primitive"+p.Name, fmt.Sprintf("Primitives[%d]", code), "is a step of a program")
		var x [3]ir.F
		for i := range p.Operands {
			x[i] = ir.Stream{Index: call.In0 + i, Size: 4}.Float()
			if p.Reads != program.AsItIs {
				x[i] = x[i].Mul(k.Indexed("Scale", i))
			}
			if p.Reads == program.Shifted {
				x[i] = x[i].Add(k.Indexed("Shift", i))
			}
		}
		ir.Store(k, ir.Stream{Index: call.Out, Size: 4}, p.Formula(program.Lanes{
			A: x[0], B: x[1], C: x[2], Factor: k.Scalar("Factor"), RootScale: k.Scalar("RootScale"), RootShift: k.Scalar("RootShift"),
		}))
		for i := range call.HintsOf(program.Primitive(code).IsSlow()) {
			k.Hints = append(k.Hints, ir.Stream{Index: call.Hint0 + i, Size: 4, Far: true})
		}
		kernels = append(kernels, k)
	}
	return kernels
}
