package cpu

// One tensor's step of Adafactor. Every pass walks in row-major order, in units that depend on the shape alone, which
// fixes the order of each sum.

import (
	"slices"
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

// The scratch tiles of the passes, which the rule of a matrix's last pass has no use for.
const (
	gradTile   = batch.Slot0 + 1
	resultTile = batch.Slot0 + 2
	otherTile  = batch.Slot0 + 3
)

type float interface{ float32 | float64 }

func isSingle[T float]() bool { return unsafe.Sizeof(T(0)) == 4 }

type adafactor struct {
	*batch.Update
	rules.AdafactorCoefficients[float64]
	passes passes
	length int64
	views  [batch.Elementwise]view // in row-major order

	units                           int64
	weightSquares, directionSquares []float64 // by unit
	stack                                     // unless it is a vector
	last                            lastPass
}

// lastPass is the update that writes the weights, by an element-wise rule and with the same rounding and noise.
type lastPass struct {
	batch.Update
	param        batch.Param
	hyper        rule.Hyper
	step         rule.Step
	coefficients rule.Coefficients
	directions   batch.Tensor // stands for a matrix's gradient
}

// prepare takes an update that has elements.
func (a *adafactor) prepare(u *batch.Update, memory *arena) {
	a.Update, a.AdafactorCoefficients, a.length = u, rules.AdafactorStep(u.Coefficients), u.Tensors[batch.Weight].Len
	double := false
	for role, t := range u.Tensors[:batch.Elementwise] {
		if t != nil {
			a.views[role], double = newView(t, nil), double || t.Type == dtype.Float64
		}
	}
	if double {
		preparePasses[float64](a, memory)
	} else {
		preparePasses[float32](a, memory)
	}
	a.weightSquares, a.directionSquares = take[float64](memory, a.units), take[float64](memory, a.units)
}

func preparePasses[T float](a *adafactor, memory *arena) {
	rows := slices.IndexFunc(a.Hyper.Rule.Slots, func(s rule.Slot) bool { return s.Reduced != 0 })
	if rows < 0 {
		a.passes, a.units = vector[T]{a}, ceilDiv(a.length, unitLength)
		return
	}
	f := factored[T]{a}
	f.prepare(batch.Slot(rows), memory)
	a.passes = f
}

// prepareLastPass follows the passes that take the sums.
func (a *adafactor) prepareLastPass() {
	l := &a.last
	sums := rule.Sums{Weights: total(a.weightSquares), Directions: total(a.directionSquares), Count: float64(a.length)}
	l.hyper = a.Hyper.Rule.LastPass(a.Hyper, a.Coefficients, sums)
	l.hyper.Rounding = a.Hyper.Rounding
	l.step = rule.Step{Hyper: &l.hyper, GradScale: a.GradScale}
	l.hyper.Rule.Formula.Prepare(&l.step, &l.coefficients)

	l.param = *a.Param
	l.param.Hyper = &l.hyper
	clear(l.param.Tensors[batch.Slot(len(l.hyper.Rule.Slots)):batch.Residual])
	l.Update = batch.Update{Param: &l.param, Coefficients: &l.coefficients, Noise: a.Noise}
	if a.matrices > 0 {
		l.param.Tensors[batch.Grad] = &l.directions
	}
	if size := a.Tensors[batch.Scalar0]; size != nil {
		size.SetNumber(sums.WeightsRMS())
	}
}

func zeros[T any](memory []T, n int64) []T {
	memory = slices.Grow(memory[:0], int(n))[:n]
	clear(memory)
	return memory
}

// tileOf is one of the worker's scratch tiles.
func tileOf[T float](w *worker, tile batch.Role) []T {
	if isSingle[T]() {
		return unsafe.Slice((*T)(unsafe.Pointer(&w.singles[tile])), tileLength)
	}
	return unsafe.Slice((*T)(unsafe.Pointer(&w.doubles[tile])), tileLength)
}

// load returns n values of one of the views of the worker's job, and zeros up to a multiple of call.Multiple: in
// place, or in a scratch tile.
func load[T float](a *adafactor, w *worker, role, tile batch.Role, from int64, n int) []T {
	padded := roundUp(n, call.Multiple)
	values, _ := w.fetch(&w.job.views[role], tile, from, n, padded)
	stored := format.Of(a.Tensors[role].Type)
	if stored.Rounds() {
		codecs, singles := &w.kernels.Codecs[stored.Type], unsafe.Pointer(&w.singles[tile])
		if role == batch.Weight && a.Tensors[batch.Residual] != nil {
			residuals, _ := w.fetch(&w.job.views[batch.Residual], batch.Residual, from, n, padded)
			w.codec(codecs.Join, singles, values, residuals, padded)
		} else {
			w.codec(codecs.Decode[role.Quantity(a.Hyper.Rule)], singles, values, nil, padded)
		}
		values = singles
	}
	if isSingle[T]() || stored.Type == dtype.Float64 {
		return unsafe.Slice((*T)(values), padded)
	}
	wide := tileOf[T](w, tile)[:padded]
	w.loop(w.kernels.Float64.Widen, address(wide), values, padded)
	return wide
}

// square is rounded, so that arm64 cannot fuse it into a sum.
func square[T float](x T) T { return T(x * x) } //nolint:unconvert // the conversion is what rounds it

// atLeast keeps a NaN, as max does, and is several times as fast.
func atLeast(floor, x float64) float64 {
	if x < floor {
		return floor
	}
	return x
}

// vector is the passes of a weight whose second moment is whole, in the arithmetic of T.
type vector[T float] struct{ *adafactor }

func (v vector[T]) pieces(p phase) (count, work int64) {
	switch p {
	case measuring:
		return v.units, 4 * v.length
	case descending:
		return v.units, v.length
	default:
		return 0, 0
	}
}

func (v vector[T]) run(w *worker, p phase, unit int64) {
	from, to := unit*unitLength, min((unit+1)*unitLength, v.length)
	if p == descending {
		w.job.prepare(&v.last.Update, w.kernels)
		w.update(&w.job, from, to)
		return
	}
	w.job.views = v.views
	var weights, directions float64
	for ; from < to; from += tileLength {
		n := int(min(to-from, tileLength))
		weights, directions = v.addWeightSquares(w, from, n, weights), directions+v.sumDirectionSquares(w, from, n)
	}
	v.weightSquares[unit], v.directionSquares[unit] = weights, directions
}

func (v vector[T]) addWeightSquares(w *worker, from int64, n int, sum float64) float64 {
	weights := load[T](v.adafactor, w, batch.Weight, otherTile, from, n)
	if isSingle[T]() {
		clear(w.sums[:])
		w.codec(w.kernels.Codecs[dtype.Float32].SumSquares, nil, unsafe.Pointer(&weights[0]), unsafe.Pointer(&w.sums), len(weights))
		return sum + total(w.sums[:])
	}
	for _, x := range weights {
		sum += square(float64(x))
	}
	return sum
}

func (v vector[T]) sumDirectionSquares(w *worker, from int64, n int) (sum float64) {
	variances := load[T](v.adafactor, w, batch.Slot0, otherTile, from, n)[:n]
	grads := load[T](v.adafactor, w, batch.Grad, gradTile, from, n)[:n]
	scale, gain, offset, floor := v.GradScale, v.Gain, v.Offset, v.Floor*v.Floor
	for i, grad := range grads {
		squared := square(float64(grad) * scale)
		// The conversions stop arm64 fusing a product into the sum.
		sum += squared / atLeast(floor, float64(float64(variances[i])*(1-gain))+float64((squared+offset)*gain))
	}
	return sum
}
