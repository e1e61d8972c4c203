package metal

import (
	"fmt"
	"unsafe"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/metal/args"
)

// SumSquares adds the squares of all elements of measured tensors. Each square is rounded to 24 bits.
func SumSquares(tensors []*batch.Tensor) (sum float64, err error) {
	var filled []*batch.Tensor
	lanes := 0
	for i, t := range tensors {
		if err := checkTensor(t, false, false); err != nil {
			return 0, &batch.Error{Index: i, Cause: fmt.Errorf("the tensor %w", err)}
		}
		if t.Len > 0 {
			filled = append(filled, t)
			lanes = max(lanes, int(min(t.Len, args.SumLanes)))
		}
	}
	if lanes == 0 {
		return 0, nil
	}
	err = withDevice(filled, func(d *device) error {
		sum, err = d.sumSquares(filled, lanes)
		return err
	})
	return sum, err
}

func (d *device) sumSquares(tensors []*batch.Tensor, lanes int) (float64, error) {
	sums, err := d.newBuffer(d.id, lanes*int(unsafe.Sizeof(args.Squares{})))
	if err != nil {
		return 0, err
	}
	defer sums.Release()
	err = d.run("sum_squares", func(p pass) {
		p.bind(1, sums.ID, 0)
		for _, t := range tensors {
			ops, elementType := operands{t}, uint32(t.Type)
			for _, part := range ops.pieces(anyOrder, 0) {
				dispatch(p, ops[:1], &part, &elementType, min(int(part.walk.Count), args.SumLanes))
			}
		}
	})
	if err != nil {
		return 0, err
	}
	value := func(s args.Sum) float64 { return float64(s.Total) - float64(s.Excess) }
	const squaredScale = args.RangeScale * args.RangeScale
	var sum float64
	for _, lane := range View[args.Squares](sums) {
		sum += value(lane.Small)/squaredScale + value(lane.Medium) + value(lane.Large)*squaredScale
	}
	return sum, nil
}
