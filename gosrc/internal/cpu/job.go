package cpu

import (
	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/format"
	"goptim/gosrc/internal/kernel"
	"goptim/gosrc/internal/kernel/call"
	"goptim/gosrc/internal/rule"
)

// job is an update with all that its tiles share.
type job struct {
	*batch.Update
	views   [batch.Elementwise]view // of the roles that the update has
	indexes view                    // whose offsets are row-major indexes, if dithering walks in another order
	length  int64

	double       bool // the arithmetic is float64, in doubleKernel
	kernel       kernel.Update
	doubleKernel func(streams *call.Streams, args *call.Update[float64], n int)
	takesWeights bool // the kernel takes the weight and the gradient as they are stored, not through codecs
	takesSlots   bool // and the slots
	direct       bool // nothing is left for the codecs to do

	block       int  // the elements that share a scale, or 0
	consecutive bool // in every operand
	banded      bool // some operand needs bands
	dithered    bool
}

// prepare takes an update that has elements.
func (j *job) prepare(u *batch.Update, kernels *kernel.Set) {
	j.Update, j.length, j.indexes = u, u.Tensors[batch.Weight].Len, view{}
	j.pickKernel(kernels)
	order := j.order()
	j.consecutive, j.banded = true, false
	for role, t := range j.operands {
		v := &j.views[role]
		if order == nil && t.RowMajor { // in place, since copying a view would cost more than a small tensor's step
			v.data, v.size, v.dims, v.first = t.Data(), t.Type.Size(), nil, 0
			continue
		}
		*v = newView(t, order)
		if v.dims != nil {
			j.consecutive, j.banded = false, j.banded || v.needsBand()
		}
	}
}

// pickKernel finds the kernel that leaves the least to the codecs.
func (j *job) pickKernel(kernels *kernel.Set) {
	of, weights, grads := j.Hyper.Rule, j.Tensors[batch.Weight].Type, j.Tensors[batch.Grad].Type
	double := weights == dtype.Float64 || grads == dtype.Float64
	state, alike, seen := dtype.Float32, true, false
	j.block = 0
	for i := range of.Slots {
		stored := j.Tensors[batch.Slot(i)].Type
		double = double || stored == dtype.Float64
		j.block = max(j.block, int(format.Of(stored).Block))
		if !of.Slots[i].Wide {
			state, alike, seen = stored, alike && (!seen || stored == state), true
		}
	}
	j.dithered = format.NeedsNoise(j.Param)
	j.kernel, j.takesWeights, j.takesSlots, j.direct = nil, false, false, false
	j.double, j.doubleKernel = double, kernels.Float64.Update[of.Code]
	if of.Program != nil { // a worker's interpreter stands in for the kernel
		j.direct = !double && alike && state == dtype.Float32 && weights == state && grads == state
	}
	if double || of.Program != nil {
		return
	}
	mix := rule.Mix{Weights: weights, State: state, Rounding: j.Hyper.Rounding}
	if alike && (!j.Coefficients.Rare || weights == dtype.Float32 && state == dtype.Float32) {
		if j.kernel = kernels.Fused(of, mix); j.kernel != nil && grads == weights {
			j.takesWeights, j.takesSlots, j.direct = true, true, j.block == 0
			return
		}
		mix.Weights = dtype.Float32
		if j.kernel = kernels.Fused(of, mix); j.kernel != nil {
			j.takesSlots = true
			return
		}
	}
	j.kernel = kernels.Fused(of, rule.Float32)
}

// order picks how to walk the elements: as the weight lies in memory, if it can. Noise and blocks belong to
// row-major indexes, so that no result depends on a layout. Noise can follow another order, run by run,
// while its keys stay the same.
func (j *job) order() []int {
	weight := j.Tensors[batch.Weight]
	order := memoryOrder(weight)
	if order == nil || !j.dithered {
		return order
	}
	indexes := newView(&batch.Tensor{Shape: weight.Shape}, order)
	if j.block > 0 || j.length > sameKeys(j.First) || indexes.dims == nil || indexes.dims[0].size < call.Multiple {
		return nil
	}
	j.indexes = indexes
	return order
}

// sameKeys counts the elements, from a row-major index on, whose noise has the keys of the first.
func sameKeys(index int64) int64 { return 1<<32 - int64(uint32(index)) }

// operands yields the tensors that have one element per weight.
func (j *job) operands(yield func(batch.Role, *batch.Tensor) bool) {
	for role, t := range j.Tensors[:batch.Elementwise] {
		if t != nil && !yield(batch.Role(role), t) {
			return
		}
	}
}

// takes reports whether the kernel reads a role as it is stored.
func (j *job) takes(role batch.Role) bool {
	if role.IsSlot() {
		return j.takesSlots
	}
	return j.takesWeights
}
