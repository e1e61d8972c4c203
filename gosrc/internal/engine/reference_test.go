package engine_test

import (
	"fmt"
	"math"
	"slices"

	"github.com/stretchr/testify/require"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

// element is one weight with its gradient and moments, by role.
type element [batch.Residual]float64

// adamFamily is the rules that reference knows.
var adamFamily = []*rule.Rule{rules.Adam, rules.AMSGrad, rules.Adamax, rules.AdamaxUpdate}

// reference is step t by the formulas of the papers. It shares no code with the engine.
func reference(h *rule.Hyper, e element, t float64) element {
	w, g, m, v, largest := e[0], e[1]*gradScale, e[2], e[3], e[4]
	lr, beta1, beta2, eps := h.Value("lr"), h.Value("beta1"), h.Value("beta2"), h.Value("eps")
	if h.Flag("maximize") {
		g = -g
	}
	if h.Flag("decoupled_weight_decay") {
		w -= lr * h.Value("weight_decay") * w
	} else {
		g += h.Value("weight_decay") * w
	}
	correction1, correction2 := 1.0, 1.0
	if h.Flag("bias_correction") {
		correction1, correction2 = 1-math.Pow(beta1, t), 1-math.Pow(beta2, t)
	}
	m = beta1*m + (1-beta1)*g
	var denominator float64
	switch h.Rule {
	case rules.Adam:
		v = beta2*v + (1-beta2)*g*g
		denominator = math.Sqrt(v/correction2) + eps
	case rules.AMSGrad:
		v = beta2*v + (1-beta2)*g*g
		largest = max(largest, v)
		denominator = math.Sqrt(largest/correction2) + eps
	default:
		v = max(beta2*v, math.Abs(g)+eps)
		denominator = v
	}
	update := lr * m / correction1 / denominator
	if h.Rule == rules.AdamaxUpdate {
		return element{update, e[1], m, v, largest}
	}
	return element{w - update, e[1], m, v, largest}
}

// value decodes one finite element from its stored form.
func (m mix) value(c *contents, role batch.Role, i int) float64 {
	switch m.typeOf(role) {
	case f64:
		return elementsOf[float64](c[role])[i]
	case f32:
		return float64(elementsOf[float32](c[role])[i])
	case i8:
		return dequantise(c[role][i], elementsOf[float32](c[role.Scale()])[i/128], role == firstSlot)
	}
	bits, residual := elementsOf[uint16](c[role])[i], int16(0)
	if role == batch.Weight && c[batch.Residual] != nil {
		residual = elementsOf[int16](c[batch.Residual])[i]
	}
	if m.types[role] == bf16 {
		return float64(math.Float32frombits(uint32(bits)<<16 + uint32(residual)))
	}
	exponent, spacings := int(bits>>10&31), float64(bits&1023)
	if exponent > 0 {
		spacings += 1024
	}
	if bits>>15 == 1 {
		spacings = -spacings
	}
	fraction := float64(residual) / 65536
	if exponent > 1 && bits&1023 == 0 && fraction*spacings < 0 {
		fraction /= 2 // the master is in the binade below
	}
	return float64(float32(math.Ldexp(spacings+fraction, max(exponent, 1)-25))) // a master is float32
}

// dequantise counts down from the block's scale, rounded up, through the floats that have three mantissa bits.
func dequantise(code byte, scale float32, signed bool) float64 {
	sign, highest := 1.0, byte(255)
	if signed {
		sign, code, highest = 1-2*float64(code>>7), code&127, 127
	}
	if code == 0 {
		return 0
	}
	level := (math.Float32bits(scale)+1<<20-1)>>20 - uint32(highest-code)
	return sign * float64(math.Float32frombits(level<<20))
}

// tolerance bounds the error of a value near want that came from a tame sample: its arithmetic, then its storage.
func (m mix) tolerance(c *contents, role batch.Role, want float64) float64 {
	operands := m.types[:batch.Slot(len(m.hyper.Rule.Slots))]
	want = math.Abs(want)
	arithmetic := 16 * 0x1p-24 * max(want, 1)
	if slices.Contains(operands, f64) {
		arithmetic *= 0x1p-29
	}
	spacings := 0.5
	if m.hyper.Rounding.Dithers() || m.hyper.Rounding == rule.Compensated && role != batch.Weight {
		spacings = 1
	}
	switch of := m.types[role]; {
	case of == f64:
		return arithmetic
	case of == i8:
		return arithmetic + want/8 + 0x1p-13
	case of == f32 || role == batch.Weight && c[batch.Residual] != nil:
		return arithmetic + want*0x1p-22 + 0x1p-39
	case of == f16:
		return arithmetic + want*(spacings*0x1p-10+0x1p-23) + 0x1p-24
	default:
		return arithmetic + want*(spacings*0x1p-7+0x1p-23)
	}
}

// requireStepped requires that got is a tame sample after one step of the reference.
func (s *sample) requireStepped(t require.TestingT, got contents) {
	require.Equal(t, s.contents[batch.Grad], got[batch.Grad], "the gradient was written")
	steps := elementsOf[int64](s.contents[batch.Counter])[0] + 1
	require.Equal(t, steps, elementsOf[int64](got[batch.Counter])[0])
	for i := range int(product(s.shape)) {
		var before element
		for role := range batch.Residual {
			if got[role] != nil {
				before[role] = s.value(&s.contents, role, i)
			}
		}
		after := reference(&s.hyper, before, float64(steps))
		for role := range batch.Residual {
			if got[role] == nil {
				continue
			}
			if x, want := s.value(&got, role, i), after[role]; !(math.Abs(x-want) <= s.tolerance(&got, role, want)) {
				require.FailNow(t, fmt.Sprintf("element %d of role %d is %v, want %v", i, role, x, want),
					"%v, shape %v, from %v", s.mix, s.shape, before)
			}
		}
	}
}
