package cpu

import (
	"math"
	"unsafe"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/format"
	"goptim/gosrc/internal/kernel/call"
)

// tile is a run of one job's elements, consecutive in memory and padded with zeros for the kernels.
type tile struct {
	*job
	from          int64
	count, padded int
	stored        call.Streams // by role, each in its stored type
}

// tile steps up to tileLength elements of any layout and any mix of types.
func (w *worker) tile(j *job, from int64, n int) {
	t := tile{job: j, from: from, count: n, padded: roundUp(n, max(call.Multiple, j.block))}
	var copied [batch.Elementwise]bool
	for role := range j.operands {
		t.stored[role], copied[role] = w.fetch(&j.views[role], role, from, n, t.padded)
	}
	if j.direct {
		w.streams = t.stored
		j.kernel(&w.streams, &w.args, t.padded)
	} else {
		w.throughCodecs(&t)
	}
	for role := range j.operands {
		if copied[role] && role != batch.Grad {
			j.views[role].scatter(t.stored[role], from, n)
		}
	}
}

// throughCodecs widens each operand that the kernel cannot take, runs the rule, and narrows what it wrote.
func (w *worker) throughCodecs(t *tile) {
	values := t.stored
	for role, tensor := range t.operands {
		if role == batch.Residual {
			continue
		}
		f := format.Of(tensor.Type)
		if f.Block > 0 {
			values[role.Scale()] = t.scales(role)
		}
		if f.Rounds() && !t.takes(role) {
			values[role] = unsafe.Pointer(&w.singles[role])
			w.decode(t, role, f)
		}
	}
	if t.double {
		w.inFloat64(t, &values)
	} else {
		w.streams = values
		w.streams[call.Results] = unsafe.Pointer(&w.singles)
		t.kernel(&w.streams, &w.args, t.padded)
	}
	for role, tensor := range t.operands {
		if role == batch.Residual || role == batch.Grad {
			continue
		}
		if f := format.Of(tensor.Type); f.Rounds() && (f.Block > 0 || !t.takes(role)) {
			w.encode(t, role, f, values[batch.Grad])
		}
	}
}

// decode widens an operand into the worker's float32 tile.
func (w *worker) decode(t *tile, role batch.Role, f *format.Format) {
	codecs := &w.kernels.Codecs[f.Type]
	decode := codecs.Decode[role.Quantity(t.Hyper.Rule)]
	if t.compensates(role) {
		decode = codecs.Join
	}
	w.codec(decode, unsafe.Pointer(&w.singles[role]), t.stored[role], t.extra(role, f), t.padded)
}

// encode narrows an operand from the worker's float32 tile. Its noise takes in the gradients, as float32.
func (w *worker) encode(t *tile, role batch.Role, f *format.Format, grads unsafe.Pointer) {
	codecs, quantity := &w.kernels.Codecs[f.Type], f.RoundsAs(role, t.Hyper.Rule, t.Hyper.Rounding)
	values, extra := unsafe.Pointer(&w.singles[role]), t.extra(role, f)
	if f.Block > 0 && !t.takes(role) {
		clear(w.singles[role][t.count:t.padded]) // what a rule makes of the padding must not set a scale
		w.codec(codecs.Measure, values, t.stored[role], extra, t.padded)
	}
	if f.Block > 0 && w.dropSpoilt(t, role, f) {
		w.codec(codecs.Measure, values, t.stored[role], extra, t.padded)
	}
	encode := codecs.Nearest[quantity]
	if t.compensates(role) {
		encode = codecs.Split
	} else if f.Dithers(role, t.Hyper.Rounding) {
		encode, w.noise.Salt = codecs.Stochastic[quantity], role.Salt(t.Hyper.Rule)
		w.streams[call.Grads] = grads
	}
	w.codec(encode, values, t.stored[role], extra, t.padded)
}

func (t *tile) compensates(role batch.Role) bool {
	return role == batch.Weight && t.Tensors[batch.Residual] != nil
}

// extra is the Extra stream of an operand's codecs.
func (t *tile) extra(role batch.Role, f *format.Format) unsafe.Pointer {
	if f.Block > 0 {
		return t.scales(role)
	}
	return t.stored[batch.Residual]
}

func (t *tile) scales(slot batch.Role) unsafe.Pointer {
	return unsafe.Add(t.Tensors[slot.Scale()].Data(), t.from/int64(t.block)*4)
}

// inFloat64 runs the rule in float64, converting the operands whose values are float32 there and back.
// If there is noise to draw, it leaves float32 gradients among the values.
func (w *worker) inFloat64(t *tile, values *call.Streams) {
	var singles [batch.Elementwise][]float32
	w.streams = *values
	for role, tensor := range t.operands {
		if role != batch.Residual && tensor.Type != dtype.Float64 {
			singles[role] = unsafe.Slice((*float32)(values[role]), t.padded)
			w.streams[role] = unsafe.Pointer(&w.doubles[role])
		}
		for i, x := range singles[role] {
			w.doubles[role][i] = float64(x)
		}
	}
	if t.dithered && singles[batch.Grad] == nil {
		for i, x := range unsafe.Slice((*float64)(values[batch.Grad]), t.padded) {
			w.singles[batch.Grad][i] = float32(x)
		}
		values[batch.Grad] = unsafe.Pointer(&w.singles[batch.Grad])
	}
	t.doubleKernel(&w.streams, &w.doubleArgs, t.padded)
	singles[batch.Grad] = nil
	for role, narrowed := range singles {
		positive := narrowed != nil &&
			format.Of(t.Tensors[role].Type).RoundsAs(batch.Role(role), t.Hyper.Rule, t.Hyper.Rounding) == dtype.SecondMoment
		for i, x := range w.doubles[role][:len(narrowed)] {
			if x > 0 && positive {
				x = math.Max(x, 0x1p-126)
			}
			narrowed[i] = float32(x)
		}
	}
}
