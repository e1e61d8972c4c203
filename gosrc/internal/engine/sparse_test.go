package engine_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/cpu"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/engine"
	"goptim/gosrc/internal/kernel"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

// sparseSample is a table, and a gradient with a row of values for each of some row numbers.
type sparseSample struct {
	table, values *sample
	rows          []int64
	indexedDims   int
}

func newSparseSample(m mix, rows []int64, indexedDims int, shape ...int64) *sparseSample {
	return &sparseSample{
		table:       newSample(m, 1, tame, shape...),
		values:      newSample(m, 2, tame, slices.Concat([]int64{int64(len(rows))}, shape[indexedDims:])...),
		rows:        rows,
		indexedDims: indexedDims,
	}
}

func (s *sparseSample) width() int { return int(product(s.table.shape[s.indexedDims:])) }

func (s *sparseSample) place(where placement) *param {
	p, values := s.table.place(where), s.values.place(where)
	p.Tensors[batch.Grad], p.storages[batch.Grad] = values.Tensors[batch.Grad], values.storages[batch.Grad]
	indices := make([]int64, s.indexedDims*len(s.rows))
	for i, row := range s.rows {
		for d := s.indexedDims - 1; d >= 0; d-- {
			indices[d*len(s.rows)+i], row = row%s.table.shape[d], row/s.table.shape[d]
		}
	}
	p.Indices = batch.Slice(indices, dtype.Int64)
	p.Indices.Shape = []int64{int64(s.indexedDims), int64(len(s.rows))}
	return p
}

// summed is the table with a dense gradient: each row's values, added in their order.
func (s *sparseSample) summed() *sample {
	dense, width := *s.table, s.width()
	wide := dense.types[batch.Grad] == f64
	doubles := make([]float64, product(dense.shape))
	singles := make([]float32, len(doubles))
	for place, row := range s.rows {
		for column := range width {
			x := s.values.value(&s.values.contents, batch.Grad, place*width+column)
			doubles[int(row)*width+column] += x
			singles[int(row)*width+column] += float32(x)
		}
	}
	if dense.contents[batch.Grad] = bytesOf(doubles); !wide {
		dense.types[batch.Grad], dense.contents[batch.Grad] = f32, bytesOf(singles)
	}
	return &dense
}

// wanted takes the rows that have values from a dense step, and leaves the others as they were.
func (s *sparseSample) wanted(t require.TestingT) contents {
	want := s.summed().stepped(t, placement{}, oneThread)
	named := make([]bool, product(s.table.shape[:s.indexedDims]))
	for _, row := range s.rows {
		named[row] = true
	}
	for role := range batch.Counter {
		size := len(want[role]) / len(named)
		for row := range named {
			if !named[row] && role != batch.Grad {
				copy(want[role][row*size:][:size], s.table.contents[role][row*size:])
			}
		}
	}
	want[batch.Grad] = s.values.contents[batch.Grad]
	return want
}

func (s *sparseSample) stepped(t require.TestingT, where placement, threads cpu.Threads) contents {
	p := s.place(where)
	step(t, threads, p)
	return p.read(t)
}

// skewedRows repeats the first rows often, and the last ones seldom.
func skewedRows(seed uint64, count int, rows int64) []int64 {
	random, drawn := rand.New(rand.NewPCG(seed, 0)), make([]int64, count)
	for i := range drawn {
		drawn[i] = int64(math.Pow(random.Float64(), 4) * float64(rows))
	}
	return drawn
}

func lazyRules() []*rule.Rule {
	return slices.DeleteFunc(rules.All(), func(r *rule.Rule) bool { return !r.Lazy })
}

func TestSparseRowsGetTheBitsOfADenseStepAndNoOtherRowChanges(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := drawMix(t, lazyRules())
		indexed := rapid.SliceOfN(rapid.Int64Range(1, 7), 0, 2).Draw(t, "indexed dimensions")
		row := rapid.SampledFrom([][]int64{{}, {1}, {3}, {16}, {50}, {64}, {5, 7}, {300}, {513}, {1024}, {2100}}).Draw(t, "row")
		if slices.Contains(m.types[:], i8) {
			row = rapid.SampledFrom([][]int64{{128}, {2, 128}, {1152}}).Draw(t, "row of blocks")
		}
		rows := rapid.SliceOfN(rapid.Int64Range(0, product(indexed)-1), 0, 40).Draw(t, "rows")
		s := newSparseSample(m, rows, len(indexed), slices.Concat(indexed, row)...)
		where := placement{tight: true}
		if len(rows) > 0 && rapid.Bool().Draw(t, "strided") {
			where.layout = func(_ batch.Role, shape []int64) layout { return drawLayout(t, shape) }
		}
		requireSame(t, s.wanted(t), s.stepped(t, where, drawThreads(t)), m)
	})
}

func TestManyLookupsGiveTheSameBitsOnEveryThreadCountAndInstructionSet(t *testing.T) {
	for _, s := range []*sparseSample{
		newSparseSample(plain, skewedRows(1, 40_000, 70_000), 1, 70_000, 3),
		newSparseSample(plain, slices.Repeat([]int64{2}, 33_000), 1, 3, 2),
		newSparseSample(mixOf(rules.Adam, bf16, bf16, rule.Stochastic), skewedRows(2, 2000, 900), 1, 900, 40),
		newSparseSample(everyRole, skewedRows(3, 600, 300), 1, 300, 128),
	} {
		want := s.wanted(t)
		for i, isa := range kernel.Supported() {
			threads := cpu.Threads{Count: 2 + i, Kernels: isa.Set}
			requireSame(t, want, s.stepped(t, placement{}, threads), s.table.mix, isa.Name)
		}
	}
}

func TestLookupsAreSortedByRowAndThenByPlace(t *testing.T) {
	var sorter cpu.Sorter
	rapid.Check(t, func(t *rapid.T) {
		size := int64(1) << rapid.IntRange(0, 50).Draw(t, "bits")
		rows := skewedRows(rapid.Uint64().Draw(t, "seed"), rapid.SampledFrom([]int{1, 9, 700, 33_000}).Draw(t, "count"), size)
		p := batch.Param{Indices: batch.Slice(rows, dtype.Int64)}
		p.Tensors[batch.Weight] = &batch.Tensor{Shape: []int64{size}, Len: size}
		sorter.Reset()
		got, err := sorter.Sort(&p, drawThreads(t))
		require.NoError(t, err)
		require.Len(t, got, len(rows))
		for i, l := range got {
			ordered := i == 0 || got[i-1].Row < l.Row || got[i-1].Row == l.Row && got[i-1].Place < l.Place
			if !ordered || rows[l.Place] != l.Row {
				t.Fatalf("lookup %d is %v", i, l)
			}
		}
	})
}

func TestSeveralTablesAndADenseWeightStepInOneBatch(t *testing.T) {
	tables := []*sparseSample{
		newSparseSample(plain, skewedRows(1, 3000, 500), 1, 500, 20),
		newSparseSample(plain, nil, 1, 4, 20),
		newSparseSample(plain, skewedRows(2, 5000, 9000), 1, 9000, 8),
	}
	dense := newSample(plain, 3, tame, manyElements)
	params := []*param{tables[0].place(placement{}), tables[1].place(placement{}), dense.place(placement{}), tables[2].place(placement{})}
	step(t, cpu.Threads{Count: 3}, params...)
	requireSame(t, dense.stepped(t, placement{}, oneThread), params[2].read(t))
	for i, p := range slices.Delete(params, 2, 3) {
		requireSame(t, tables[i].wanted(t), p.read(t), i)
	}
}

func TestTheNormIsTakenAfterRepeatedRowsAreSummed(t *testing.T) {
	for _, of := range floatTypes {
		for _, width := range []int64{1, 50, 1100} {
			s := newSparseSample(mixOf(rules.Adam, of, f32, rule.Nearest), skewedRows(1, int(300_000/width), 90), 1, 90, width)
			norm := func(p *param, threads cpu.Threads) float64 {
				b := batchOf(p)
				b.MaxNorm = 1
				require.NoError(t, engine.Engine{Threads: threads}.Step(b))
				return b.Norm
			}
			got := norm(s.place(placement{}), oneThread)
			assert.InEpsilon(t, norm(s.summed().place(placement{}), oneThread), got, 1e-12)
			assert.Equal(t, math.Float64bits(got), math.Float64bits(norm(s.place(placement{}), cpu.Threads{Count: 3})))
		}
	}
}

func TestIndicesMayBeStridedInt32(t *testing.T) {
	s := newSparseSample(plain, []int64{4, 0, 4}, 1, 5, 3)
	p := s.place(placement{})
	p.Indices = batch.Slice([]int32{4, -1, 0, -1, 4}, dtype.Int32)
	p.Indices.Shape, p.Indices.Strides = []int64{3}, []int64{2}
	step(t, oneThread, p)
	requireSame(t, s.wanted(t), p.read(t))
}

func TestABadSparseGradientIsRefusedWithNothingWritten(t *testing.T) {
	index := func(at int, to int64) func(*param) {
		return func(p *param) { elementsOf[int64](storageOf(p.Indices))[at] = to }
	}
	for _, c := range []struct {
		words string
		mix   mix
		spoil func(*param)
	}{
		{"names row 6 (at lookup 2), but the weight has 6 rows", plain, index(2, 6)},
		{"names row -1 (at lookup 0)", plain, index(0, -1)},
		{"names index 4 of dimension 1 (at lookup 1), but that has size 4", plain, index(4, 4)},
		{"indices is float64, but must be int64 or int32", plain, func(p *param) { p.Indices.Type = f64 }},
		{"indices spans bytes 0 to 48", plain, func(p *param) { p.Indices.Bytes = 40 }},
		{"indices has shape [6, 1], which cannot index", plain, func(p *param) { p.Indices.Shape = []int64{6, 1} }},
		{"indices has shape [], which cannot index", plain, func(p *param) { p.Indices.Shape = nil }},
		{"has values of shape [3, 64], but 2 rows", plain, func(p *param) { p.Indices.Shape[1] = 2 }},
		{"needs rows of a multiple of 128 elements, not 64", everyRole, func(*param) {}},
		{"adamax_update cannot step only some rows", mixOf(rules.AdamaxUpdate, f32, f32, rule.Nearest), func(*param) {}},
	} {
		first := newSample(plain, 1, tame, 9).place(placement{})
		p := newSparseSample(c.mix, []int64{3, 0, 23}, 2, 6, 4, 64).place(placement{})
		firstBefore, before := first.read(t), p.read(t)
		c.spoil(p)
		var refused *batch.Error
		require.ErrorAs(t, engine.Engine{}.Step(batchOf(first, p)), &refused, c.words)
		assert.Equal(t, 1, refused.Index)
		require.ErrorContains(t, refused, c.words)
		requireSame(t, firstBefore, first.read(t))
		requireSame(t, before, p.read(t))
	}
}

func TestValuesThatAreTheWeightItselfAreRefused(t *testing.T) {
	p := newSparseSample(plain, []int64{1, 0}, 1, 2, 8).place(placement{})
	p.Tensors[batch.Grad] = p.Tensors[batch.Weight]
	require.ErrorContains(t, engine.Engine{}.Step(batchOf(p)), "share memory")
}

func TestEveryRowKernelGivesTheBitsOfItsDenseKernel(t *testing.T) {
	for _, r := range lazyRules() {
		s := newSparseSample(mixOf(r, f32, f32, rule.Nearest), skewedRows(1, 90, 50), 1, 50, 96)
		want := s.wanted(t)
		for _, isa := range kernel.Supported() {
			require.NotNil(t, isa.Row[r.Code])
			requireSame(t, want, s.stepped(t, placement{}, cpu.Threads{Count: 1, Kernels: isa.Set}), r.Name, isa.Name)
		}
	}
}
