package formula

import (
	"fmt"

	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/kernel/call"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

// RowKernels lists the float32 updates of single rows of a table. They prefetch nothing, since what follows a row
// in memory is seldom the next to step, and fetching it would double the traffic.
func RowKernels() []*ir.Kernel {
	var kernels []*ir.Kernel
	for _, r := range rules.All() {
		if !r.Lazy {
			continue
		}
		k := ir.New[call.Update[float32]](camelCase(r.Name)+"Row", fmt.Sprintf("Row[%d]", r.Code), "steps a float32 row")
		newUpdate(k, r, rule.Float32).build()
		for _, n := range k.Nodes() {
			if n.Stream != nil {
				n.Stream.Far = false
			}
		}
		kernels = append(kernels, k)
	}
	return kernels
}
