package cpu

import (
	"sort"
	"unsafe"

	"goptim/gosrc/internal/batch"
)

// Zero clears measured, dense tensors. The system puts a page near the core that first writes it, so the tiles are
// shared out as those of a step are, and no thread helps another.
func Zero(tensors []*batch.Tensor, threads Threads) error {
	threads, err := threads.resolve()
	if err != nil {
		return err
	}
	firstTiles := make([]int64, len(tensors)+1)
	var elements int64
	for i, t := range tensors {
		firstTiles[i+1] = firstTiles[i] + ceilDiv(t.Len, tileLength)
		elements += t.Len
	}
	threads.keepShares = true
	return threads.spread(firstTiles[len(tensors)], stepGrain, elements, func(_ *worker, from, to int64) {
		i := sort.Search(len(tensors), func(i int) bool { return firstTiles[i+1] > from })
		for ; i < len(tensors) && firstTiles[i] < to; i++ {
			t, size := tensors[i], int64(tensors[i].Type.Size())
			first, end := max(from-firstTiles[i], 0)*tileLength, min((to-firstTiles[i])*tileLength, t.Len)
			if first < end {
				clear(unsafe.Slice((*byte)(unsafe.Add(t.Data(), first*size)), (end-first)*size))
			}
		}
	})
}
