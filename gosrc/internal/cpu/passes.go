package cpu

// The passes that take a program's sums. They write no tensor, and keep nothing but the totals: a later pass
// computes again what it needs. They walk in row-major order, in units of a fixed length, so that neither the
// layout nor the threads change a sum.

import (
	"unsafe"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/format"
	"goptim/gosrc/internal/kernel/call"
	"goptim/gosrc/internal/program"
)

// waveLength is about how many elements each thread measures before they are written, while they are still cached.
const waveLength = 1 << 18

// wave is some updates whose sums are taken together, so that many small tensors share the threads.
type wave struct {
	updates  []*batch.Update
	elements int64
	totals   []float64 // which the updates' are part of

	pass     int
	units    []unit
	partials []float64
	body     func(w *worker, from, to int64) // the method measureUnits, bound once
}

// unit is up to unitLength elements, which have their own partial totals.
type unit struct {
	update   *batch.Update
	from     int64
	partials int // the index of its first
}

func (v *wave) add(u *batch.Update) {
	v.updates = append(v.updates, u)
	v.elements += u.Tensors[batch.Weight].Len
}

func (v *wave) full(threads Threads) bool { return v.elements >= waveLength*int64(threads.Count) }

func (v *wave) reset() {
	clear(v.updates)
	v.updates, v.elements = v.updates[:0], 0
}

// measure gives each update its Totals, which last until the next call, and stores what its program reports.
func (v *wave) measure(threads Threads) error {
	if len(v.updates) == 0 {
		return nil
	}
	sums, passes := 0, 0
	for _, u := range v.updates {
		sums, passes = sums+len(u.Hyper.Rule.Program.Sums), max(passes, len(u.Hyper.Rule.Program.Measures))
	}
	v.totals = zeros(v.totals, int64(sums))
	left := v.totals
	for _, u := range v.updates {
		p := u.Hyper.Rule.Program
		u.Totals, left = left[:len(p.Sums)], left[len(p.Sums):]
		for i := range u.Totals {
			u.Totals[i] = p.SumOp(i).Start()
		}
	}
	for v.pass = 0; v.pass < passes; v.pass++ {
		if err := v.measurePass(threads); err != nil {
			return err
		}
	}
	for _, u := range v.updates {
		report(u)
	}
	return nil
}

func (v *wave) measurePass(threads Threads) error {
	v.units = v.units[:0]
	defer func() { clear(v.units) }()
	partials := 0
	for _, u := range v.updates {
		passes := u.Hyper.Rule.Program.Measures
		for from := int64(0); v.pass < len(passes) && from < u.Tensors[batch.Weight].Len; from += unitLength {
			v.units = append(v.units, unit{update: u, from: from, partials: partials})
			partials += passes[v.pass].SumCount
		}
	}
	v.partials = zeros(v.partials, int64(partials))
	if err := threads.spread(int64(len(v.units)), 2, v.elements, v.body); err != nil {
		return err
	}
	for _, unit := range v.units {
		p, totals := unit.update.Hyper.Rule.Program, unit.update.Totals
		pass := &p.Measures[v.pass]
		for i, part := range v.partials[unit.partials:][:pass.SumCount] {
			sum := pass.FirstSum + i
			totals[sum] = p.SumOp(sum).Join(totals[sum], part)
		}
	}
	return nil
}

func (v *wave) measureUnits(w *worker, from, to int64) {
	j := &w.job
	for _, unit := range v.units[from:to] {
		if j.Update != unit.update {
			j.prepare(unit.update, w.kernels)
			for role, t := range j.operands {
				j.views[role] = newView(t, nil)
				j.consecutive = j.consecutive && t.RowMajor
			}
		}
		pass := &j.Hyper.Rule.Program.Measures[v.pass]
		w.interpret(j, pass)
		if partials := v.partials[unit.partials:]; j.double {
			measureUnit(w, &w.interpreters.double, unit.from, partials)
		} else {
			measureUnit(w, &w.interpreters.single, unit.from, partials)
		}
	}
}

func measureUnit[T float](w *worker, in *interpreter[T], from int64, totals []float64) {
	j, p := &w.job, w.job.Hyper.Rule.Program
	elements := int(min(j.length-from, unitLength))
	in.startSums(p, elements)
	for left := elements; left > 0; {
		n := min(left, tileLength)
		if j.direct && j.consecutive && left > tileLength {
			n = left - left%tileLength
		}
		tensors := w.read(j, in.bound.pass, from, n)
		in.measure(&tensors, n)
		from, left = from+int64(n), left-n
	}
	in.endSums(p, elements, totals)
}

// read returns n elements of the tensors that a pass reads, padded, and in the type of the arithmetic.
func (w *worker) read(j *job, pass *program.Pass, from int64, n int) (values call.Streams) {
	t := tile{job: j, from: from, padded: roundUp(n, max(call.Multiple, j.block))}
	for index, reads := range pass.Reads {
		if !reads {
			continue
		}
		role, stored := batch.Role(index), j.Tensors[index].Type
		t.stored[role], _ = w.fetch(&j.views[role], role, from, n, t.padded)
		if t.compensates(role) {
			t.stored[batch.Residual], _ = w.fetch(&j.views[batch.Residual], batch.Residual, from, n, t.padded)
		}
		values[role] = t.stored[role]
		if f := format.Of(stored); f.Rounds() {
			w.decode(&t, role, f)
			values[role] = unsafe.Pointer(&w.singles[role])
		}
		if j.double && stored != dtype.Float64 {
			for i, x := range unsafe.Slice((*float32)(values[role]), t.padded) {
				w.doubles[role][i] = float64(x)
			}
			values[role] = unsafe.Pointer(&w.doubles[role])
		}
	}
	return values
}

// report stores the numbers that a measured update's program asks for.
func report(u *batch.Update) {
	p := u.Hyper.Rule.Program
	if len(p.Reports) == 0 {
		return
	}
	var numbers program.Numbers
	numbers.Compute(p, u.Totals, u.Tensors[batch.Weight].Len, true)
	for i, ref := range p.Reports {
		if scalar := u.Tensors[batch.Scalar0+batch.Role(i)]; scalar.Type == dtype.Float64 {
			*(*float64)(scalar.Data()) = numbers.At(ref)
		} else {
			*(*float32)(scalar.Data()) = float32(numbers.At(ref))
		}
	}
}
