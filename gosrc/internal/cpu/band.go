package cpu

import (
	"unsafe"

	"goptim/gosrc/internal/batch"
)

// A tile of a transposed matrix holds a run or two, and so uses a sliver of each cache line that it touches.
// A band holds enough runs to use them whole. Its float32 copy fits the L2 cache.
const bandLength = stepGrain * tileLength

// needsBand reports whether a tile holds fewer of the view's runs than a cache line holds float32s.
func (v *view) needsBand() bool { return v.crosses() && tileLength/v.dims[0].size < 16 }

// updateInBands is update on copies of the operands that need bands.
func (w *worker) updateInBands(j *job, from, to int64) {
	staged := &w.staged
	*staged = *j
	defer func() { *staged = job{} }() // a pooled worker must not keep tensors alive
	for ; from < to; from += bandLength {
		n := int(min(to-from, bandLength))
		staged.consecutive = true
		for role := range j.operands {
			if v := &j.views[role]; v.needsBand() {
				staged.views[role] = w.stage(v, role, from, n)
			} else if v.dims != nil {
				staged.consecutive = false
			}
		}
		w.update(staged, from, from+int64(n))
		for role := range j.operands {
			if v := &j.views[role]; v.needsBand() && role != batch.Grad {
				v.scatter(staged.views[role].data, from, n)
			}
		}
	}
}

// stage copies n elements to a role's scratch memory, which only the workers that meet such operands pay for.
func (w *worker) stage(v *view, role batch.Role, from int64, n int) view {
	if len(w.bands[role]) < n*v.size {
		w.bands[role] = make([]byte, n*v.size)
	}
	staged := view{data: unsafe.Pointer(&w.bands[role][0]), size: v.size, first: from}
	v.gather(staged.data, from, n)
	return staged
}
