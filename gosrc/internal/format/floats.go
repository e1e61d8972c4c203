package format

// The floating-point formats, which have one element for each weight and no scales.

import (
	"fmt"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rule"
)

var (
	float32s = exact(dtype.Float32, "Float32")
	float64s = exact(dtype.Float64, "Float64")
)

func exact(t dtype.Type, name string) Format {
	return Format{
		Type: t, Name: name,
		CheckSlot: func(p *batch.Param, _ *rule.Slot, t *batch.Tensor) error { return p.CheckWritten(t) },
		Load:      func(at Place, _ dtype.Quantity) ir.F { return at.Stored.Float() },
		Store:     func(k *ir.Kernel, at Place, x ir.F, _ dtype.Quantity) { ir.Store(k, at.Stored, x) },
	}
}

var float16s = Format{
	Type: dtype.Float16, Name: "Float16", CheckSlot: checkNarrow,
	Load:  func(at Place, _ dtype.Quantity) ir.F { return at.Stored.Widened() },
	Store: func(k *ir.Kernel, at Place, x ir.F, q dtype.Quantity) { ir.Store(k, at.Stored, RoundHalf(x, q, nil)) },
	Dither: func(k *ir.Kernel, at Place, x ir.F, q dtype.Quantity, r Random) {
		ir.Store(k, at.Stored, RoundHalf(x, q, laneNoise(k, x, r)))
	},
	Join: func(at Place) ir.F { return JoinHalf(at.Stored.Widened(), at.Extra.Uint()) },
	Split: func(k *ir.Kernel, at Place, master ir.F) {
		weight, residual := SplitHalf(master)
		ir.Store(k, at.Stored, weight)
		ir.Store(k, at.Extra, residual)
	},
}

var bfloat16s = Format{
	Type: dtype.BFloat16, Name: "BFloat16", CheckSlot: checkNarrow,
	Load: func(at Place, _ dtype.Quantity) ir.F { return at.Stored.High().Float() },
	Store: func(k *ir.Kernel, at Place, x ir.F, q dtype.Quantity) {
		ir.Store(k, at.Stored, RoundBFloat(at.quiet(x), q, nil).Shr(16))
	},
	Dither: func(k *ir.Kernel, at Place, x ir.F, q dtype.Quantity, r Random) {
		ir.Store(k, at.Stored, RoundBFloat(at.quiet(x), q, laneNoise(k, x, r)).Shr(16))
	},
	Join: func(at Place) ir.F { return JoinBFloat(at.Stored.High().Float(), at.Extra.Uint()) },
	Split: func(k *ir.Kernel, at Place, master ir.F) {
		weight, residual := SplitShortBFloat(at.quiet(master))
		ir.Store(k, at.Stored, weight.Shr(16))
		ir.Store(k, at.Extra, residual)
	},
}

func (at Place) quiet(x ir.F) ir.F {
	if at.ShortNaNs {
		return x
	}
	return QuietNaN(x)
}

func checkNarrow(p *batch.Param, slot *rule.Slot, t *batch.Tensor) error {
	if slot.Wide {
		return fmt.Errorf("is %v, but must be float32 or float64", t.Type)
	}
	return p.CheckWritten(t)
}
