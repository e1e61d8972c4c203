package metal_test

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"testing"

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

var draws = []rng.Draw{
	{Distribution: rng.Uniform, Seed: 1},
	{Distribution: rng.Normal, Seed: 1 << 40, Loc: -2, Scale: 3},
	{Distribution: rng.Exponential, Seed: 3, Rate: 0.25},
	{Distribution: rng.StableS1, Seed: 4, Alpha: 1.5, Beta: 0.5, Loc: 1, Scale: 2},
	{Distribution: rng.StableS1, Seed: 5, Alpha: 1, Beta: -1, Scale: 3},
	{Distribution: rng.StableS1, Seed: 6, Alpha: 0.1, Beta: 1, Scale: 1},
	{Distribution: rng.StableS0, Seed: 7, Alpha: 1.0001, Beta: 1, Scale: 1},
	{Distribution: rng.StableS0, Seed: 8, Alpha: 2, Scale: 1},
	// A GPU flushes subnormals where the CPU's samplers do not, which extreme parameters must survive.
	{Distribution: rng.Normal, Seed: 9, Scale: 1e38},
	{Distribution: rng.Exponential, Seed: 10, Rate: 1e300},
	{Distribution: rng.StableS0, Seed: 11, Alpha: 1, Beta: 1, Scale: 1e-25},
	{Distribution: rng.StableS1, Seed: 12, Alpha: 1e-20, Beta: -1, Scale: 1e-40},
	{Distribution: rng.StableS0, Seed: 13, Alpha: 0.01, Beta: 1e-40, Scale: 1e38},
}

// comparison runs the same work on the CPU kernels and through the shaders. Its methods return how they differ.
type comparison struct {
	t      *testing.T
	gpu    *standin.Metal
	random *rand.Rand
}

func compare(t *testing.T) comparison { return compareWith(t, shaders.Source()) }

func compareWith(t *testing.T, source string) comparison {
	return comparison{t, standin.StartWith(t, 15, source), rand.New(rand.NewPCG(1, 2))}
}

// flushAsTheCPU, until restore is called, keeps subnormals on the GPU if the CPU's step keeps them. Any
// difference between the two is then the fault of a shader.
func (c comparison) flushAsTheCPU(hyper *rule.Hyper) (restore func()) {
	step, coefficients := rule.Step{Hyper: hyper, Number: 5, GradScale: 1}, rule.Coefficients{}
	for i, scalar := range hyper.Rule.Scalars {
		step.Scalars[i] = hyper.First(scalar.Start)
	}
	hyper.Rule.Formula.Prepare(&step, &coefficients)
	c.gpu.Flush(coefficients.MayFlush)
	return func() { c.gpu.Flush(true) }
}

func (c comparison) value() float32 { return awkward(c.random) }

func (c comparison) anyFloat() dtype.Type { return floats[c.random.IntN(len(floats))] }

// hyper draws valid hyperparameters: each is its default, or another value that its range holds.
func (c comparison) hyper(of *rule.Rule, rounding rule.Rounding) *rule.Hyper {
	hyper := of.Defaults()
	hyper.Rounding = rounding
	for i, declared := range of.Values {
		other := []float64{0.01, 0.1, 0.5, 0.99}[c.random.IntN(4)]
		if declared.Flag {
			other = 1 - declared.Default
		}
		if declared.Holds(other) && c.random.IntN(2) == 0 {
			hyper.Values[i] = other
		}
	}
	return &hyper
}

// operands makes the element-wise tensors of a parameter.
func (c comparison) operands(
	hyper *rule.Hyper, typeOf func(batch.Role) dtype.Type, place func() layout,
) map[batch.Role]twin {
	twins, of := map[batch.Role]twin{}, hyper.Rule
	for role := range batch.Slot(len(of.Slots)) {
		stored, value := typeOf(role), c.value
		if role.IsSlot() && of.Slots[role-batch.Slot0].Wide {
			stored = dtype.Float32
		}
		if role.Quantity(of) == dtype.SecondMoment {
			value = func() float32 { return float32(math.Abs(float64(c.value()))) }
		}
		twins[role] = newTwin(c.t, stored, place(), value)
	}
	if hyper.Rounding == rule.Compensated && twins[batch.Weight].on[batch.CPU].Type.IsNarrow() {
		twins[batch.Residual] = newTwin(c.t, dtype.Int16, place(), c.value)
	}
	return twins
}

// paramOn adds a new counter and new scalars to one device's tensors.
func paramOn(device batch.Device, hyper *rule.Hyper, twins map[batch.Role]twin) batch.Param {
	p := batch.Param{Hyper: hyper, Position: 7}
	for role, w := range twins {
		p.Tensors[role] = w.on[device]
	}
	p.Tensors[batch.Counter] = batch.Slice([]int64{4}, dtype.Int64)
	for i, scalar := range hyper.Rule.Scalars {
		p.Tensors[batch.Scalar0+batch.Role(i)] = batch.Slice([]float64{hyper.First(scalar.Start)}, dtype.Float64)
	}
	return p
}

// steps takes three steps with random options, as a piece that may cross a multiple of 2^32.
func (c comparison) steps(
	of *rule.Rule, rounding rule.Rounding, typeOf func(batch.Role) dtype.Type, place func() layout,
) error {
	hyper := c.hyper(of, rounding)
	defer c.flushAsTheCPU(hyper)()
	twins := c.operands(hyper, typeOf, place)
	first, fresh := []int64{0, 77, 3<<32 - 50}[c.random.IntN(3)], c.random.IntN(4) == 0
	for _, device := range []batch.Device{batch.CPU, batch.Metal} {
		p := paramOn(device, hyper, twins)
		p.First = first
		start := p
		start.Fresh = fresh
		// Listing the parameter twice also checks that dispatches keep their order.
		for _, params := range [][]batch.Param{{start}, {p, p}} {
			require.NoError(c.t, both.Step(&batch.Batch{Params: params, GradScale: 0.3, Seed: 5 << 32}))
		}
	}
	for role, w := range twins {
		if err := w.difference(); err != nil {
			return fmt.Errorf("%s %v, rounding %d, from %d: role %d: %w", of.Name, hyper.Values, rounding, first, role, err)
		}
	}
	return nil
}

func (c comparison) everyMixOf(of *rule.Rule) (differences error) {
	for rounding := range rule.RoundingCount {
		for _, weights := range floats {
			for _, slots := range floats {
				typeOf := func(role batch.Role) dtype.Type {
					if role.IsSlot() {
						return slots
					}
					return weights
				}
				differences = errors.Join(differences, c.steps(of, rounding, typeOf, func() layout { return flat(301) }))
			}
		}
	}
	return differences
}

func (c comparison) everyMix() (differences error) {
	for _, of := range rules.All() {
		differences = errors.Join(differences, c.everyMixOf(of))
	}
	return differences
}

func (c comparison) fill(draw rng.Draw, of dtype.Type, l layout) error {
	out := newTwin(c.t, of, l, c.value)
	for _, tensor := range out.on {
		require.NoError(c.t, both.Fill(tensor, &draw))
	}
	if err := out.difference(); err != nil {
		return fmt.Errorf("%+v in %+v: %w", draw, l, err)
	}
	return nil
}

func (c comparison) everyDraw() (differences error) {
	for _, draw := range draws {
		for _, of := range floats {
			differences = errors.Join(differences, c.fill(draw, of, flat(2500)))
		}
	}
	return differences
}

func (c comparison) norm(twins ...twin) error {
	var sums [2]float64
	for device := range sums {
		var tensors []*batch.Tensor
		for _, w := range twins {
			tensors = append(tensors, w.on[device])
		}
		var err error
		sums[device], err = both.SumSquares(tensors)
		require.NoError(c.t, err)
	}
	if fmt.Sprint(sums[0]) == fmt.Sprint(sums[1]) || math.Abs(sums[1]/sums[0]-1) < 0x1p-23 {
		return nil
	}
	return fmt.Errorf("the sum of squares is %v on the CPU and %v on Metal", sums[0], sums[1])
}

func (c comparison) normal(scale float32) func() float32 {
	return func() float32 { return float32(c.random.NormFloat64()) * scale }
}

func (c comparison) everyMagnitude() (differences error) {
	for _, scale := range []float32{0, 1e-30, 0x1p-40, 1, 0x1p40, 1e37, infinity, float32(math.NaN())} {
		for _, of := range floats {
			differences = errors.Join(differences, c.norm(
				newTwin(c.t, of, flat(1000), c.normal(scale)), newTwin(c.t, dtype.Float32, flat(10), c.normal(scale))))
		}
	}
	return differences
}

func TestEveryRuleRoundingAndTypeEqualsTheCPU(t *testing.T) {
	assert.NoError(t, compare(t).everyMix())
}

func TestPiecesGiveTheBitsOfTheWhole(t *testing.T) {
	c := compare(t)
	for _, of := range rules.All() {
		hyper := c.hyper(of, rule.Stochastic)
		twins := c.operands(hyper, func(batch.Role) dtype.Type { return dtype.BFloat16 }, func() layout { return flat(301) })
		params := []batch.Param{paramOn(batch.CPU, hyper, twins)}
		whole := paramOn(batch.Metal, hyper, twins)
		for _, cut := range [][2]int64{{200, 301}, {0, 77}, {77, 200}} {
			piece := whole
			piece.First, piece.Hold = cut[0], cut[1] != 200
			for role, w := range twins {
				part := *w.on[batch.Metal]
				part.Offset, part.Shape = part.Offset+cut[0], []int64{cut[1] - cut[0]}
				piece.Tensors[role] = &part
			}
			params = append(params, piece)
		}
		restore := c.flushAsTheCPU(hyper)
		require.NoError(t, both.Step(&batch.Batch{Params: params, GradScale: 1, Seed: 9}))
		restore()
		for role, w := range twins {
			assert.NoError(t, w.difference(), "%s, role %d", of.Name, role)
		}
	}
}

func TestEverySamplerEqualsTheCPU(t *testing.T) {
	assert.NoError(t, compare(t).everyDraw())
}

func TestTheNormFollowsFloat64AtEveryMagnitude(t *testing.T) {
	assert.NoError(t, compare(t).everyMagnitude())
}

func TestLongSumsDoNotDrift(t *testing.T) {
	c, tenth := compare(t), func() float32 { return 0.1 }
	assert.NoError(t, c.norm(newTwin(t, dtype.Float32, flat(200_000), c.normal(1))))
	assert.NoError(t, c.norm(newTwin(t, dtype.Float32, layout{[]int64{1 << 23}, []int64{0}, 0}, tenth)))
}

func TestAnyLayoutEqualsTheCPUWholeOrSplit(t *testing.T) {
	shapes := [][]int64{{}, {0}, {3, 0, 2}, {1}, {97}, {33, 41}, {4, 3, 1, 5, 7}, {2, 2, 2, 2, 2, 2, 2, 2, 2, 3}}
	for _, span := range []int64{1 << 30, 150} {
		t.Run(fmt.Sprint("span ", span), func(t *testing.T) {
			metal.LimitSpan(t, span)
			c := compare(t)
			for i := range 6 * len(shapes) {
				shape := shapes[i%len(shapes)]
				place := func() layout { return scattered(c.random, shape) }
				if shared := place(); i%3 == 0 {
					place = func() layout { return shared }
				}
				all, anyFloat := rules.All(), func(batch.Role) dtype.Type { return c.anyFloat() }
				of, rounding := all[c.random.IntN(len(all))], rule.Rounding(c.random.IntN(int(rule.RoundingCount)))
				require.NoError(t, c.steps(of, rounding, anyFloat, place))
				require.NoError(t, c.fill(draws[c.random.IntN(len(draws))], c.anyFloat(), place()))
				require.NoError(t, c.norm(newTwin(t, c.anyFloat(), place(), c.normal(1))))
			}
		})
	}
}

func TestElementsPast32BitsAreReached(t *testing.T) {
	standin.Start(t)
	const stride = 1<<32 + 5
	buffer := newBuffer(t, 4*(stride+2)) // the stand-in commits only the pages that are touched
	far := &batch.Tensor{
		Base: buffer.ID, Bytes: int64(len(buffer.Bytes)), Shape: []int64{2, 2}, Strides: []int64{stride, 1}, Device: batch.Metal,
	}
	want := make([]float32, 4)
	require.NoError(t, both.Fill(batch.Slice(want, dtype.Float32), &draws[0]))
	require.NoError(t, both.Fill(far, &draws[0]))
	got := metal.View[float32](buffer)
	assert.Equal(t, want, []float32{got[0], got[1], got[stride], got[stride+1]})
}

func TestAWrongShaderFailsTheComparisons(t *testing.T) {
	for _, mutation := range []struct {
		right, wrong string
		comparison   func(comparison) error
	}{
		{" * c.Of[2]", " / c.Of[2]", comparison.everyMix},
		{"rounding_noise(hash, x, stored.Salt)", "rounding_noise(hash, x, 1)", comparison.everyMix},
		{"position >= walk.Count", "position > walk.Count", comparison.everyMix},
		{"nearest_half(stored.Quantity, ", "nearest_half(Plain, ", comparison.everyMix},
		{" + s.Loc", " - s.Loc", comparison.everyDraw},
		{"run < f.Runs", "run <= f.Runs", comparison.everyDraw},
		{"x * RangeScale", "x / RangeScale", comparison.everyMagnitude},
	} {
		t.Run(mutation.wrong, func(t *testing.T) {
			require.Contains(t, shaders.Source(), mutation.right)
			source := strings.Replace(shaders.Source(), mutation.right, mutation.wrong, 1)
			assert.Error(t, mutation.comparison(compareWith(t, source)))
		})
	}
}
