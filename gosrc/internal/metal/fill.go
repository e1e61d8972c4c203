package metal

import (
	"fmt"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/metal/args"
	"goptim/gosrc/internal/rng"
)

// Fill writes a valid draw to a measured tensor.
func Fill(out *batch.Tensor, draw *rng.Draw) error {
	if err := checkTensor(out, true, false); err != nil {
		return &batch.Error{Cause: fmt.Errorf("out %w", err)}
	}
	if out.Len == 0 {
		return nil
	}
	plan, ops := draw.Plan(out.Type), operands{out}
	scalars := args.Fill{
		Scalars: plan.Scalars, Transform: uint32(plan.Transform), Runs: uint32(plan.Transform.Runs()),
		Stored: args.Storage{Type: uint32(out.Type)},
	}
	return withDevice(ops[:1], func(d *device) error {
		return d.run("fill", func(p pass) {
			group := plan.Transform.GroupLength()
			for _, part := range ops.pieces(rowMajor, 0) {
				first := part.start[args.Index]
				scalars.Scalars.StartAt(first / group)
				scalars.Skipped = uint32(first % group)
				groups := (first%group + int64(part.walk.Count) + group - 1) / group
				dispatch(p, ops[:1], &part, &scalars, int(groups)*rng.RunLength)
			}
		})
	})
}
