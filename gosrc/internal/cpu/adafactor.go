package cpu

// Adafactor's step size depends on two sums over the whole tensor, so it reads the gradient before it writes.
// Every pass walks in row-major order, in units that depend on the shape alone, which fixes the order of each sum.

import (
	"math"
	"slices"
	"sync"
	"unsafe"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/format"
	"goptim/gosrc/internal/kernel/call"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

// unitLength is about how many elements share a partial sum.
const unitLength = 32 * tileLength

// The scratch tiles of the passes, which the last one's rule has no use for.
const (
	gradTile   = batch.Slot0 + 1
	resultTile = batch.Slot0 + 2
	otherTile  = batch.Slot0 + 3
)

type float interface{ float32 | float64 }

// adafactor is one step of one tensor, in the arithmetic of T.
type adafactor[T float] struct {
	*batch.Update
	rules.AdafactorCoefficients[float64]
	threads Threads
	length  int64
	views   [batch.Elementwise]view // in row-major order
	*scratch[T]
}

// scratch is memory in proportion to the state, which is reused so that a step makes little garbage.
type scratch[T float] struct {
	weightSquares, directionSquares []float64 // by unit
	rows                            []float64 // sums of squares, then factors
	columns                         []T       // sums of squares for each band of rows, then factors in the first
}

var scratches32, scratches64 sync.Pool

func stepAdafactor(u *batch.Update, threads Threads) error {
	if u.Tensors[batch.Weight].Len == 0 {
		return nil
	}
	if slices.ContainsFunc(u.Tensors[:batch.Residual], func(t *batch.Tensor) bool { return t != nil && t.Type == dtype.Float64 }) {
		return stepAdafactorIn[float64](u, threads, &scratches64)
	}
	return stepAdafactorIn[float32](u, threads, &scratches32)
}

func stepAdafactorIn[T float](u *batch.Update, threads Threads, pool *sync.Pool) error {
	memory, reused := pool.Get().(*scratch[T])
	if !reused {
		memory = new(scratch[T])
	}
	defer pool.Put(memory)
	a := &adafactor[T]{
		Update: u, AdafactorCoefficients: rules.AdafactorStep(u.Coefficients),
		threads: threads, length: u.Tensors[batch.Weight].Len, scratch: memory,
	}
	for role, t := range u.Tensors[:batch.Elementwise] {
		if t != nil {
			a.views[role] = newView(t, nil)
		}
	}
	if u.Hyper.Rule == rules.AdafactorVector {
		return a.stepVector()
	}
	return newFactored(a).step()
}

func zeros[T any](memory []T, n int64) []T {
	memory = slices.Grow(memory[:0], int(n))[:n]
	clear(memory)
	return memory
}

// inUnits calls body on each tile of each unit, which lies between bound(unit) and bound(unit+1).
func (a *adafactor[T]) inUnits(units int64, bound func(int64) int64, body func(w *worker, unit, from int64, n int)) error {
	return a.threads.spread(units, 1, a.length, func(w *worker, first, end int64) {
		for unit := first; unit < end; unit++ {
			to := min(bound(unit+1), a.length)
			for from := bound(unit); from < to; from += tileLength {
				body(w, unit, from, int(min(to-from, tileLength)))
			}
		}
	})
}

// tileOf is one of the worker's scratch tiles.
func tileOf[T float](w *worker, tile batch.Role) []T {
	if unsafe.Sizeof(T(0)) == 8 {
		return unsafe.Slice((*T)(unsafe.Pointer(&w.doubles[tile])), tileLength)
	}
	return unsafe.Slice((*T)(unsafe.Pointer(&w.singles[tile])), tileLength)
}

// load returns n values of a role, and zeros up to a multiple of call.Multiple: in place, or in a scratch tile.
func (a *adafactor[T]) load(w *worker, role, tile batch.Role, from int64, n int) []T {
	padded := roundUp(n, call.Multiple)
	values, _ := w.fetch(&a.views[role], tile, from, n, padded)
	stored := format.Of(a.Tensors[role].Type)
	if stored.Rounds() {
		codecs, singles := &w.kernels.Codecs[stored.Type], unsafe.Pointer(&w.singles[tile])
		if role == batch.Weight && a.Tensors[batch.Residual] != nil {
			residuals, _ := w.fetch(&a.views[batch.Residual], batch.Residual, from, n, padded)
			w.codec(codecs.Join, singles, values, residuals, padded)
		} else {
			w.codec(codecs.Decode[role.Quantity(a.Hyper.Rule)], singles, values, nil, padded)
		}
		values = singles
	}
	if unsafe.Sizeof(T(0)) == 4 || stored.Type == dtype.Float64 {
		return unsafe.Slice((*T)(values), padded)
	}
	wide := tileOf[T](w, tile)[:padded]
	for i, x := range unsafe.Slice((*float32)(values), padded) {
		wide[i] = T(x)
	}
	return wide
}

func (a *adafactor[T]) measureWeights(w *worker, unit, from int64, n int) {
	weights := a.load(w, batch.Weight, otherTile, from, n)
	if unsafe.Sizeof(T(0)) == 4 {
		clear(w.sums[:])
		w.codec(w.kernels.Codecs[dtype.Float32].SumSquares, nil, unsafe.Pointer(&weights[0]), unsafe.Pointer(&w.sums), len(weights))
		a.weightSquares[unit] += total(w.sums[:])
		return
	}
	for _, x := range weights {
		a.weightSquares[unit] += float64(float64(x) * float64(x))
	}
}

// atLeast ignores NaN, as torch does here, so that one bad element does not spoil the step of the others.
func atLeast(floor, x float64) float64 {
	if x > floor {
		return x
	}
	return floor
}

// lastPass is the update that writes the weights, by an element-wise rule and with the same rounding and noise.
func (a *adafactor[T]) lastPass(of *rule.Rule) *batch.Update {
	root := math.Sqrt(float64(a.length))
	size := atLeast(a.Hyper.Value("eps2"), math.Sqrt(total(a.weightSquares))/root) * a.Rate
	clipping := atLeast(1, math.Sqrt(total(a.directionSquares))/(root*a.Hyper.Value("d")))

	hyper := of.Defaults()
	hyper.Rounding = a.Hyper.Rounding
	for _, name := range []string{"lr", "weight_decay", "eps1"} {
		hyper.Set(name, a.Hyper.Value(name))
	}
	hyper.Set("gain", a.Gain)
	hyper.Set("step_size", size/clipping)
	param := *a.Param
	param.Hyper = &hyper
	clear(param.Tensors[batch.Slot(len(of.Slots)):batch.Residual])
	last := &batch.Update{Param: &param, Coefficients: new(rule.Coefficients), Noise: a.Noise}
	of.Formula.Prepare(&rule.Step{Hyper: &hyper, GradScale: a.GradScale}, last.Coefficients)
	return last
}

func (a *adafactor[T]) stepVector() error {
	units := ceilDiv(a.length, unitLength)
	a.weightSquares, a.directionSquares = zeros(a.weightSquares, units), zeros(a.directionSquares, units)
	bound := func(unit int64) int64 { return unit * unitLength }
	floor := a.Hyper.Value("eps1") * a.Hyper.Value("eps1")
	err := a.inUnits(units, bound, func(w *worker, unit, from int64, n int) {
		a.measureWeights(w, unit, from, n)
		variances, sum := a.load(w, batch.Slot0, otherTile, from, n), 0.0
		for i, grad := range a.load(w, batch.Grad, gradTile, from, n)[:n] {
			scaled := float64(grad) * a.GradScale
			square := scaled * scaled
			sum += square / max(a.averaged(float64(variances[i]), square), floor)
		}
		a.directionSquares[unit] += sum
	})
	if err != nil {
		return err
	}
	return Step([]batch.Update{*a.lastPass(rules.AdafactorDescent)}, a.threads)
}

// averaged moves a mean square toward a new one. The conversions stop arm64 fusing a product into the sum.
func (a *adafactor[T]) averaged(mean, square float64) float64 {
	return float64(mean*(1-a.Gain)) + float64(square*a.Gain)
}
