package metal_test

import (
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/metal"
	"goptim/gosrc/internal/metal/standin"
	"goptim/gosrc/internal/rng"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
	"goptim/shaders"
)

func TestMain(m *testing.M) { standin.Main(m) }

func newBuffer(t *testing.T, bytes int) *metal.Buffer {
	t.Helper()
	buffer, err := metal.NewBuffer(bytes)
	require.NoError(t, err)
	t.Cleanup(buffer.Release)
	return buffer
}

// filled is a float32 vector on Metal, with its elements.
func filled(t *testing.T, n int, value float32) (*batch.Tensor, []float32) {
	buffer := newBuffer(t, 4*n)
	elements := metal.View[float32](buffer)
	for i := range elements {
		elements[i] = value
	}
	tensor := &batch.Tensor{Base: buffer.ID, Bytes: int64(4 * n), Shape: []int64{int64(n)}, Device: batch.Metal}
	require.NoError(t, tensor.Measure())
	return tensor, elements
}

// firstStep takes weights of 1 to 1 - lr.
func firstStep(t *testing.T, lr float64) (update batch.Update, weights []float32) {
	hyper := rules.Adam.Defaults()
	hyper.Set("lr", lr)
	p := &batch.Param{Hyper: &hyper}
	p.Tensors[batch.Weight], weights = filled(t, 100, 1)
	p.Tensors[batch.Grad], _ = filled(t, 100, 1)
	p.Tensors[batch.Slot(0)], _ = filled(t, 100, 0)
	p.Tensors[batch.Slot(1)], _ = filled(t, 100, 0)
	update = batch.Update{Param: p, Coefficients: new(rule.Coefficients)}
	hyper.Rule.Formula.Prepare(&rule.Step{Hyper: &hyper, Number: 1, GradScale: 1}, update.Coefficients)
	return update, weights
}

func TestOneCommandBufferAStepAndOneCompilation(t *testing.T) {
	for _, macOS := range []int{13, 15} {
		t.Run("", func(t *testing.T) {
			m := standin.StartWith(t, macOS, shaders.Source())
			rates := []float64{0.1, 0.2, 0.3}
			for _, lr := range rates {
				a, weightsA := firstStep(t, lr)
				b, weightsB := firstStep(t, 2*lr)
				require.NoError(t, metal.Step([]batch.Update{a, b}))
				assert.InDelta(t, 1-lr, weightsA[99], 1e-6)
				assert.InDelta(t, 1-2*lr, weightsB[0], 1e-6)
			}
			assert.Equal(t, len(rates), m.Count("commandBuffer"))
			for _, once := range []string{
				"newCommandQueue", "newLibraryWithSource:options:error:", "newComputePipelineStateWithFunction:error:",
			} {
				assert.Equal(t, 1, m.Count(once), once)
			}
		})
	}
}

func TestStepsLeakNothingAndNeverTouchContents(t *testing.T) {
	m := standin.Start(t)
	update, _ := firstStep(t, 0.1)
	contents := m.Count("contents")
	require.NoError(t, metal.Step([]batch.Update{update}))
	require.NoError(t, metal.Fill(update.Tensors[batch.Grad], &rng.Draw{}))
	assert.Equal(t, contents, m.Count("contents"), "torch's buffers may be private to the GPU")
	var held []int
	for range 100 {
		_, err := metal.SumSquares(update.Tensors[:2])
		require.NoError(t, err)
		require.NoError(t, metal.Step([]batch.Update{update}))
		held = append(held, m.References())
	}
	assert.Equal(t, held[0], held[99])
}

func TestGoroutinesShareTheDevice(t *testing.T) {
	m := standin.Start(t)
	var group sync.WaitGroup
	for range 8 {
		update, weights := firstStep(t, 0.1)
		group.Go(func() {
			assert.NoError(t, metal.Step([]batch.Update{update}))
			assert.InDelta(t, 0.9, weights[0], 1e-6)
		})
	}
	group.Wait()
	assert.Equal(t, 1, m.Count("newLibraryWithSource:options:error:"))
}

func TestAFailureAtAnyStageIsAnErrorAndTheNextCallWorks(t *testing.T) {
	calls := map[string]func(u batch.Update) error{
		"step": func(u batch.Update) error { return metal.Step([]batch.Update{u}) },
		"fill": func(u batch.Update) error { return metal.Fill(u.Tensors[batch.Weight], &rng.Draw{}) },
		"norm": func(u batch.Update) error { _, err := metal.SumSquares(u.Tensors[:1]); return err },
	}
	for stage, message := range map[string]string{
		"newCommandQueue":                     "make a command queue",
		"alloc":                               "make compile options",
		"newLibraryWithSource:options:error:": "compile the shaders",
		"newFunctionWithName:":                "find the kernel",
		"pipeline":                            "injected pipeline failure",
		"commandBuffer":                       "make a command buffer",
		"computeCommandEncoder":               "make a command encoder",
		"execution":                           "injected execution failure",
	} {
		for name, call := range calls {
			t.Run(stage+"/"+name, func(t *testing.T) {
				m := standin.Start(t)
				update, weights := firstStep(t, 0.1)
				m.Fail(stage)
				var failure *metal.DeviceError
				require.ErrorAs(t, call(update), &failure)
				assert.ErrorContains(t, failure, message)
				assert.Equal(t, float32(1), weights[0])
				assert.NoError(t, call(update))
			})
		}
	}
}

func TestAllocationFailures(t *testing.T) {
	m := standin.Start(t)
	tensor, _ := filled(t, 4, 1)
	m.Fail("newBufferWithLength:options:")
	_, err := metal.SumSquares([]*batch.Tensor{tensor})
	assert.ErrorContains(t, err, "could not allocate")
	_, err = metal.NewBuffer(1 << 50)
	assert.ErrorContains(t, err, "a buffer holds 1 to")
	m.Fail("MTLCreateSystemDefaultDevice")
	_, err = metal.NewBuffer(4)
	assert.ErrorIs(t, err, metal.ErrUnavailable)
}

func TestTheCompileLogNamesTheFile(t *testing.T) {
	standin.StartWith(t, 15, strings.Replace(shaders.Source(), "e = apply_rule(", "e = misspelt(", 1))
	update, _ := firstStep(t, 0.1)
	assert.Regexp(t, `update\.metal:\d+.*misspelt`, metal.Step([]batch.Update{update}).Error())
}

func TestBuffersAreCheckedBeforeAnyWrite(t *testing.T) {
	m := standin.Start(t)
	good, weights := firstStep(t, 0.1)
	short, _ := firstStep(t, 0.1)
	short.Tensors[batch.Slot(1)].Base = newBuffer(t, 399).ID
	assert.ErrorContains(t, metal.Step([]batch.Update{good, short}), "400 bytes of a Metal buffer that holds 399")

	m.SwitchDevice()
	foreign, foreignWeights := firstStep(t, 0.1)
	assert.ErrorContains(t, metal.Step([]batch.Update{good, foreign}), "different Metal devices")
	assert.Equal(t, float32(1), weights[0])

	require.NoError(t, metal.Step([]batch.Update{good}))
	require.NoError(t, metal.Step([]batch.Update{foreign}))
	assert.Equal(t, weights, foreignWeights)
}

func TestCheckNamesWhatMetalCannotTake(t *testing.T) {
	standin.Start(t)
	type tensors = [batch.RoleCount]*batch.Tensor
	for message, spoil := range map[string]func(*tensors){
		"exp_avg is int8":                  func(p *tensors) { p[batch.Slot(0)].Type = dtype.Int8 },
		"the gradient has a negative":      func(p *tensors) { p[batch.Grad].Offset, p[batch.Grad].Strides = 99, []int64{-1} },
		"exp_avg_sq has elements that may": func(p *tensors) { p[batch.Slot(1)].Strides = []int64{0} },
		"partly overlaps the weight": func(p *tensors) {
			p[batch.Grad].Base, p[batch.Grad].Strides = p[batch.Weight].Base, []int64{0}
		},
	} {
		update, _ := firstStep(t, 0.1)
		require.NoError(t, metal.Check(update.Param))
		spoil(&update.Tensors)
		for _, tensor := range update.Tensors[:batch.Slot(2)] {
			require.NoError(t, tensor.Measure())
		}
		assert.ErrorContains(t, metal.Check(update.Param), message)
	}
}

func TestTheStandInIsStrict(t *testing.T) {
	const setBuffer = "setBuffer:offset:atIndex:"
	m := standin.Start(t)
	buffer := uintptr(newBuffer(t, 16).ID)
	for violation, misuse := range map[string]func(commands, encoder uintptr){
		"unrecognised selector":   func(_, _ uintptr) { m.Send(buffer, "commit") },
		"object of the right":     func(commands, encoder uintptr) { m.Send(encoder, setBuffer, commands, 0, 0) },
		"is out of range":         func(_, encoder uintptr) { m.Send(encoder, setBuffer, buffer, 16, 0) },
		"argument is out of":      func(_, encoder uintptr) { m.Send(encoder, setBuffer, buffer, 0, 31) },
		"pointer to plain memory": func(_, encoder uintptr) { m.Send(encoder, "setBytes:length:atIndex:", 8, 4, 0) },
		"integer argument": func(_, encoder uintptr) {
			m.Send(encoder, "setBytes:length:atIndex:", unsafe.Pointer(new([4097]byte)), 4097, 0)
		},
		"no pipeline": func(_, encoder uintptr) {
			m.SendSizes(encoder, "dispatchThreadgroups:threadsPerThreadgroup:", 1, 1)
		},
		"still encoding":      func(commands, _ uintptr) { m.Send(commands, "commit") },
		"released more often": func(commands, _ uintptr) { m.Send(commands, "release") },
	} {
		m.Pooled(func() {
			queue := m.Send(m.Send(buffer, "device"), "newCommandQueue")
			commands := m.Send(queue, "commandBuffer")
			encoder := m.Send(commands, "computeCommandEncoder")
			misuse(commands, encoder)
			m.Send(encoder, "endEncoding")
			m.Send(queue, "release")
		})
		assert.Contains(t, m.TakeViolations(), violation)
	}
	m.Send(buffer, "length")
	assert.Contains(t, m.TakeViolations(), "no autorelease pool")
}

func TestShadersKeepToTheirAddressSpaces(t *testing.T) {
	clang := standin.Tool(t, "clang-19", "clang")
	toolchain, err := standin.NewToolchain(t.TempDir())
	require.NoError(t, err)
	require.NoError(t, toolchain.CheckAddressSpaces(clang, shaders.Source()))
	for right, wrong := range map[string]string{
		"locate(constant Walk &walk":             "locate(const Walk &walk",
		"reinterpret_cast<device float *>":       "reinterpret_cast<float *>",
		"constant float RangeLimit":              "const float RangeLimit",
		"load_bits(const device uchar *tensor, ": "load_bits(constant uchar *tensor, ",
	} {
		assert.Error(t, toolchain.CheckAddressSpaces(clang, strings.Replace(shaders.Source(), right, wrong, 1)), wrong)
	}
}

func TestWithoutMetalTheErrorIsTyped(t *testing.T) {
	_, err := metal.NewBuffer(4)
	assert.ErrorIs(t, err, metal.ErrUnavailable)
}

func TestTheLinuxLibraryHoldsNoWayToLoadAStandIn(t *testing.T) {
	list := exec.Command(standin.Tool(t, "go"), "list", "-deps", "-tags=python", "goptim/gosrc/cmd/libgoptim")
	list.Env = append(os.Environ(), "CGO_ENABLED=1")
	imports, err := list.Output()
	require.NoError(t, err)
	assert.Contains(t, string(imports), "goptim/gosrc/internal/metal\n")
	assert.NotRegexp(t, "standin|objc|purego", string(imports))
}
