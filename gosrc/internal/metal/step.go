package metal

import (
	"slices"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/format"
	"goptim/gosrc/internal/metal/args"
	"goptim/gosrc/internal/rule"
)

// Step applies checked updates, in order.
func Step(updates []batch.Update) error {
	updates = slices.DeleteFunc(slices.Clone(updates), func(u batch.Update) bool {
		return u.Tensors[batch.Weight].Len == 0
	})
	if len(updates) == 0 {
		return nil
	}
	var tensors []*batch.Tensor
	for _, u := range updates {
		tensors = append(tensors, u.Tensors[:batch.Elementwise]...)
	}
	return withDevice(tensors, func(d *device) error {
		return d.run("update", func(p pass) {
			for i := range updates {
				encodeUpdate(p, &updates[i])
			}
		})
	})
}

func encodeUpdate(p pass, u *batch.Update) {
	ops, of := operands(u.Tensors[:batch.Elementwise]), u.Hyper.Rule
	scalars := args.Update{
		Coefficients: args.Coefficients{Of: u.Coefficients.Single}, Code: of.Code, SlotCount: uint32(len(of.Slots)),
	}
	for role := range batch.Slot(len(of.Slots)) {
		f := format.Of(ops[role].Type)
		scalars.Stored[role] = args.Storage{
			Type: uint32(f.Type), Quantity: uint32(f.RoundsAs(role, of, u.Hyper.Rounding)),
			Rounding: roundingOf(u, role, f), Salt: role.Salt(of),
		}
	}
	need := indexed
	if !format.NeedsNoise(u.Param) {
		need = anyOrder
	}
	for _, part := range ops.pieces(need, u.First) {
		scalars.Noise = u.Noise.At(part.start[args.Index])
		dispatch(p, ops[:], &part, &scalars, int(part.walk.Count))
	}
}

// roundingOf is how a role is rounded if it has 16 bits. Only a weight can be compensated.
func roundingOf(u *batch.Update, role batch.Role, f *format.Format) rule.Rounding {
	switch {
	case role == batch.Weight && u.Tensors[batch.Residual] != nil:
		return rule.Compensated
	case f.Dithers(role, u.Hyper.Rounding):
		return rule.Stochastic
	}
	return rule.Nearest
}
