package metal_test

import (
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"goptim/gosrc/internal/metal/standin"
	"goptim/gosrc/metal"
)

// The stand-in gives the CPU's bits.
const tolerance = 0

func TestMain(m *testing.M) { standin.Main(m) }

func needGPU(t *testing.T) { standin.Start(t) }

func TestWithoutMetalTheErrorIsTyped(t *testing.T) {
	_, err := metal.Make(1)
	assert.ErrorIs(t, err, metal.ErrUnavailable)
	_, err = metal.NewAdamW(0.1)
	assert.ErrorIs(t, err, metal.ErrUnavailable)
}

func TestTheExampleRuns(t *testing.T) {
	m := standin.Start(t)
	Example()
	assert.Equal(t, 201, m.Count("commit"))
}

func TestDeviceFailuresAreTyped(t *testing.T) {
	m := standin.Start(t)
	opt, list := newAdam(t), [][]float32{shared(t, 4)}
	for _, stage := range []string{"newBufferWithLength:options:", "execution"} {
		m.Fail(stage)
		assert.ErrorAs(t, opt.Step(list, list), new(*metal.DeviceError))
	}
	assert.NoError(t, opt.Step(list, list))
}

func TestADroppedOptimizerFreesItsMoments(t *testing.T) {
	m := standin.Start(t)
	list := [][]float32{shared(t, 4)}
	opt, err := metal.NewAdam(0.1)
	require.NoError(t, err)
	require.NoError(t, opt.Step(list, list))
	held := m.References()
	runtime.KeepAlive(opt)
	assert.Eventually(t, func() bool { runtime.GC(); return m.References() == held-1 }, time.Minute, time.Millisecond)
}

func TestLoadingLeaksNoBufferAndAFailedLoadChangesNothing(t *testing.T) {
	m := standin.Start(t)
	opt, list := newAdam(t), [][]float32{shared(t, 4), shared(t, 5)}
	require.NoError(t, opt.Step(list, list))
	earlier, err := opt.MarshalBinary()
	require.NoError(t, err)
	require.NoError(t, opt.Step(list, list))
	later, err := opt.MarshalBinary()
	require.NoError(t, err)
	held := m.References()

	m.Fail("newBufferWithLength:options:")
	assert.ErrorAs(t, opt.UnmarshalBinary(earlier), new(*metal.DeviceError))
	unchanged, err := opt.MarshalBinary()
	require.NoError(t, err)
	assert.Equal(t, later, unchanged)
	require.NoError(t, opt.UnmarshalBinary(earlier))
	assert.Equal(t, held, m.References())
}
