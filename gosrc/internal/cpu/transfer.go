package cpu

import (
	"unsafe"

	"goptim/gosrc/internal/kernel"
)

// gather copies n elements to a tile.
func (v *view) gather(tile unsafe.Pointer, from int64, n int) { v.transfer(tile, from, n, false) }

// scatter copies n elements from a tile.
func (v *view) scatter(tile unsafe.Pointer, from int64, n int) { v.transfer(tile, from, n, true) }

func (v *view) transfer(tile unsafe.Pointer, from int64, n int, store bool) {
	switch {
	case v.dims == nil:
		transferRun(unsafe.Slice((*byte)(tile), n*v.size), v.run(from, n), 1, store)
	case v.size == 2:
		transferStrided(v, unsafe.Slice((*uint16)(tile), n), from, store)
	case v.size == 4:
		transferStrided(v, unsafe.Slice((*uint32)(tile), n), from, store)
	default: // 8-bit moments are never strided
		transferStrided(v, unsafe.Slice((*uint64)(tile), n), from, store)
	}
}

func transferStrided[T any](v *view, tile []T, from int64, store bool) {
	var index [maxDims]int64
	var offset int64
	for i, d := range v.dims {
		index[i], from = from%d.size, from/d.size
		offset += index[i] * d.stride
	}
	for inner := v.dims[0]; ; {
		n := min(int64(len(tile)), inner.size-index[0])
		first := unsafe.Add(v.data, offset*int64(v.size))
		if n == inner.size && len(v.dims) > 1 && (n < shortRun || v.crosses()) {
			outer := v.dims[1]
			runs := min(int64(len(tile))/n, outer.size-index[1])
			transferRuns(tile[:n*runs], first, inner, outer.stride, store)
			n, index[1], offset = n*runs, index[1]+runs-1, offset+(runs-1)*outer.stride
		} else {
			transferRun(tile[:n], first, inner.stride, store)
		}
		if tile = tile[n:]; len(tile) == 0 {
			return
		}
		offset -= index[0] * inner.stride
		index[0] = 0
		for i := 1; ; i++ {
			index[i]++
			offset += v.dims[i].stride
			if index[i] < v.dims[i].size {
				break
			}
			offset -= index[i] * v.dims[i].stride
			index[i] = 0
		}
	}
}

// shortRun is the length below which a loop along each run, such as a 3x3 filter's, is mostly overhead.
const shortRun = 16

// transferRuns loops across the runs instead of along them, taking a few elements of each in a pass.
func transferRuns[T any](tile []T, first unsafe.Pointer, run dim, runStride int64, store bool) {
	size, length := int(unsafe.Sizeof(tile[0])), int(run.size)
	along, across := int(run.stride)*size, int(runStride)*size
	start, columnBytes := 0, len(tile)/length*size
	for ; start+passWidth <= length; start += passWidth {
		if runStride == 1 {
			for next := start + columnsAhead; next < min(start+columnsAhead+passWidth, length); next++ {
				kernel.Prefetch(unsafe.Add(first, next*along), columnBytes)
			}
		}
		if column := unsafe.Add(first, start*along); store {
			storePass(tile[start:], length, column, along, across)
		} else {
			loadPass(tile[start:], length, column, along, across)
		}
	}
	for ; start < length; start++ {
		for i, offset := start, start*along; i < len(tile); i, offset = i+length, offset+across {
			if store {
				*at[T](first, offset) = tile[i]
			} else {
				tile[i] = *at[T](first, offset)
			}
		}
	}
}

// passWidth cache lines stay in the L1 cache even if a power-of-two stride puts them all in one set.
const passWidth = 8

// columnsAhead is how early a column is asked for. Columns are too short for the CPU to see them coming.
const columnsAhead = 2 * passWidth

func loadPass[T any](tile []T, length int, first unsafe.Pointer, along, across int) {
	for i, offset := 0, 0; i < len(tile); i, offset = i+length, offset+across {
		t, low := (*[passWidth]T)(unsafe.Pointer(&tile[i])), unsafe.Add(first, offset)
		high := unsafe.Add(low, 4*along)
		t[0], t[1], t[2], t[3] = *at[T](low, 0), *at[T](low, along), *at[T](low, 2*along), *at[T](low, 3*along)
		t[4], t[5], t[6], t[7] = *at[T](high, 0), *at[T](high, along), *at[T](high, 2*along), *at[T](high, 3*along)
	}
}

func storePass[T any](tile []T, length int, first unsafe.Pointer, along, across int) {
	for i, offset := 0, 0; i < len(tile); i, offset = i+length, offset+across {
		t, low := (*[passWidth]T)(unsafe.Pointer(&tile[i])), unsafe.Add(first, offset)
		high := unsafe.Add(low, 4*along)
		*at[T](low, 0), *at[T](low, along), *at[T](low, 2*along), *at[T](low, 3*along) = t[0], t[1], t[2], t[3]
		*at[T](high, 0), *at[T](high, along), *at[T](high, 2*along), *at[T](high, 3*along) = t[4], t[5], t[6], t[7]
	}
}

func at[T any](base unsafe.Pointer, offset int) *T { return (*T)(unsafe.Add(base, offset)) }

func transferRun[T any](tile []T, first unsafe.Pointer, stride int64, store bool) {
	step := int(stride) * int(unsafe.Sizeof(tile[0]))
	switch {
	case stride == 1 && store:
		copy(unsafe.Slice((*T)(first), len(tile)), tile)
	case stride == 1:
		copy(tile, unsafe.Slice((*T)(first), len(tile)))
	case store:
		for i, element := range tile {
			*at[T](first, i*step) = element
		}
	default:
		for i := range tile {
			tile[i] = *at[T](first, i*step)
		}
	}
}
