package engine_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/cpu"
	"goptim/gosrc/internal/kernel"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

// afterOutlier takes three steps on equal gradients, of which one starts as an outlier.
func afterOutlier(t *testing.T, m mix, outlier float64, threads cpu.Threads) contents {
	const grad, length = 0x1p-13, 300
	s := uniformSample(m, 1, grad, length)
	ordinary := s.place(placement{})
	s.set(batch.Grad, 137, outlier)
	p := s.place(placement{})
	for range 3 {
		step(t, threads, p)
		p.Tensors[batch.Grad], p.storages[batch.Grad] = ordinary.Tensors[batch.Grad], ordinary.storages[batch.Grad]
	}
	return p.read(t)
}

func TestANonFiniteGradientLeavesItsBlockOf8BitStateMoving(t *testing.T) {
	for i, m := range declaredMixes() {
		if m.unit() == 1 {
			continue
		}
		if i%2 == 0 { // the penalty then brings a spoilt weight back into the state
			m.hyper.Set("decoupled_weight_decay", 0)
		}
		threads := cpu.Threads{Kernels: kernel.Supported()[i%len(kernel.Supported())].Set}
		want := afterOutlier(t, m, 0x1p-13, threads)
		for _, bad := range []float64{math.NaN(), math.Inf(1), math.Inf(-1)} {
			got := afterOutlier(t, m, bad, threads)
			for k := 128; k < 256; k++ {
				if k != 137 {
					require.Equal(t, m.value(&want, batch.Weight, k), m.value(&got, batch.Weight, k), "%v, %v, element %d", m, bad, k)
				}
			}
		}
	}
}

// Its first moment is finite and huge, so a second moment reset to zero would throw the weight far away.
func TestASecondMomentThatOverflowsStaysSaturated(t *testing.T) {
	m := mixOf(rules.Adam, f32, i8, rule.Nearest)
	got := afterOutlier(t, m, 1e25, oneThread)
	assert.Greater(t, m.value(&got, secondSlot, 137), 1e38)
	assert.InDelta(t, 1, m.value(&got, batch.Weight, 137), 0.2)
}
