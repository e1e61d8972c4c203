package format

// The 8-bit format of moments, whose blocks each have a scale.

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rule"
)

var int8Blocks = Format{
	Type: dtype.Int8, Name: "Int8", Block: dtype.QuantBlock, CheckSlot: checkCodes,
	SaturatedScale: math.Float32frombits(largestLevel),
	Load:           func(at Place, q dtype.Quantity) ir.F { return dequantize(at.Stored.Uint(), at.Extra.Block(), q) },
	Dither: func(k *ir.Kernel, at Place, x ir.F, q dtype.Quantity, r Random) {
		ir.Store(k, at.Stored, quantize(x, at.Extra.Block(), q, levelNoise(k, x, r.Salt)))
	},
	Measure: func(k *ir.Kernel, at Place, x ir.F) { k.StoreBlockMax(at.Extra, quantMagnitude(x)) },
}

// checkCodes wants one more dimension than the weight has, which makes torch's optimizers refuse the
// codes instead of reading them as numbers.
func checkCodes(p *batch.Param, slot *rule.Slot, t *batch.Tensor) error {
	whole := p.Tensors[batch.Weight].Shape
	rank := len(whole)
	switch {
	case !p.Hyper.Rule.Int8 || slot.Wide || slot.Quantity == dtype.Plain:
		return errors.New("is int8, which this rule does not offer for it")
	case len(t.Shape) != rank+1 || t.Shape[rank] != 1 || !slices.Equal(t.Shape[:rank], whole):
		return fmt.Errorf("has shape %s, but 8-bit state for a weight of shape %s has shape %s",
			batch.ShapeText(t.Shape), batch.ShapeText(whole), batch.ShapeText(append(slices.Clone(whole), 1)))
	case !t.RowMajor:
		return errors.New("is 8-bit, and so must be contiguous")
	case p.First%dtype.QuantBlock != 0:
		return fmt.Errorf("is 8-bit, so a piece must start at a multiple of %d, not at %d", dtype.QuantBlock, p.First)
	}
	return nil
}

// CheckScales says why a measured tensor cannot hold the block scales of a weight's slot.
func (f *Format) CheckScales(t, weight *batch.Tensor) error {
	blocks := (weight.Len + f.Block - 1) / f.Block
	if t.Type != dtype.Float32 || t.Len != blocks || !t.RowMajor {
		return fmt.Errorf("is %v of shape %s, but must be %d contiguous float32 values", t.Type, batch.ShapeText(t.Shape), blocks)
	}
	return nil
}

// An 8-bit moment is a float32 cut to its exponent and three mantissa bits, a "level", counted up from a
// base that its block's largest magnitude sets. Code 0 is zero. A first moment has a sign bit and 127
// levels; a second moment has 255, which is the same range once its square root is taken.
const (
	levelShift   = 20
	largestLevel = 0x7f700000 // as float32 bits: the largest finite one
	largestFirst = 0x1p60     // keeps a first moment below the root of a second moment that has saturated
)

// quantMagnitude saturates infinities and NaN, which have no level.
func quantMagnitude(x ir.F) ir.F { return x.Abs().Min(ir.Int(largestLevel).Float()) }

func baseLevel(scale ir.F, q dtype.Quantity) ir.U {
	levels := uint32(255)
	if q == dtype.FirstMoment {
		levels = 127
	}
	const roundUp = 1<<levelShift - 1
	return scale.Bits().Add(ir.Int(roundUp - levels<<levelShift)).Sar(levelShift).Max(ir.Int(0))
}

// quantize always rounds stochastically: a second moment changes by far less than a level in one step.
// Below the block's range a first moment becomes zero and a second moment rises, so the update only shrinks.
func quantize(x, scale ir.F, q dtype.Quantity, noise ir.U) ir.U {
	code := func(magnitude ir.F) ir.U { return magnitude.Bits().Add(noise).Shr(levelShift).Sub(baseLevel(scale, q)) }
	if q == dtype.FirstMoment {
		return code(x.Abs().Min(ir.Num(largestFirst))).Max(ir.Int(0)).Or(x.Bits().Shr(24).And(ir.Int(0x80)))
	}
	magnitude := quantMagnitude(x)
	return code(magnitude).Max(magnitude.Bits().Min(ir.Int(1)))
}

func dequantize(code ir.U, scale ir.F, q dtype.Quantity) ir.F {
	level, bits := code, code.Shl(levelShift)
	if q == dtype.FirstMoment {
		level, bits = code.And(ir.Int(0x7f)), code.Shl(24).Sar(24-levelShift).And(ir.Int(signBit|0x7f<<levelShift))
	}
	return bits.Add(ir.If(level.Equal(ir.Int(0)), ir.Int(0), baseLevel(scale, q).Shl(levelShift))).Float()
}
