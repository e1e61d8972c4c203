package kernel

import (
	"math/rand/v2"

	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/kernel/call"
)

func rowTwin[T float32 | float64](name string, stored dtype.Type, find func(*Set) RowKernel[T]) twin {
	return twin{
		name: name + "-" + stored.String(), multiple: call.Multiple,
		types: map[int]dtype.Type{
			call.RowGrads: stored, call.RowWeights: stored, call.Columns: stored, call.RowTile: stored, call.RowSums: dtype.Float64,
		},
		run: func(s *Set, streams *call.Streams, r *rand.Rand, n int) {
			random := func() T { return T(r.NormFloat64()) }
			find(s)(streams, &call.Row[T]{GradScale: random(), Factor: random(), Limit: random(), Decay: random(), StepSize: random()}, n)
		},
	}
}

func twinsOfFactored[T float32 | float64](stored dtype.Type, of func(*Set) *Factored[T]) []twin {
	return []twin{
		rowTwin("addSquares", stored, func(s *Set) RowKernel[T] { return of(s).AddSquares }),
		rowTwin("multiplyRow", stored, func(s *Set) RowKernel[T] { return of(s).MultiplyRow }),
		rowTwin("weigh", stored, func(s *Set) RowKernel[T] { return of(s).Weigh }),
		rowTwin("normalise", stored, func(s *Set) RowKernel[T] { return of(s).Normalise }),
		rowTwin("descend", stored, func(s *Set) RowKernel[T] { return of(s).Descend }),
	}
}

func loopTwin(name string, targets, sources dtype.Type, find func(*Float64) Loop) twin {
	return twin{
		name: name, multiple: call.Multiple, types: map[int]dtype.Type{call.Targets: targets, call.Sources: sources},
		run: func(s *Set, streams *call.Streams, r *rand.Rand, n int) {
			find(&s.Float64)(streams, &call.Average{Terms: 3, Offset: r.Float64(), Beta: r.Float64(), Gain: r.Float64()}, n)
		},
	}
}

func factoredTwins() []twin {
	twins := []twin{
		rowTwin("measureRow", dtype.Float32, func(s *Set) RowKernel[float32] { return s.MeasureRow }),
		loopTwin("widen", dtype.Float64, dtype.Float32, func(k *Float64) Loop { return k.Widen }),
		loopTwin("narrow", dtype.Float32, dtype.Float64, func(k *Float64) Loop { return k.Narrow }),
		loopTwin("add", dtype.Float64, dtype.Float64, func(k *Float64) Loop { return k.Add }),
		loopTwin("inverseRoots", dtype.Float64, dtype.Float64, func(k *Float64) Loop { return k.InverseRoots }),
		loopTwin("divideInto", dtype.Float64, dtype.Float64, func(k *Float64) Loop { return k.DivideInto }),
		loopTwin("mean", dtype.Float64, dtype.Float64, func(k *Float64) Loop { return k.Mean }),
		loopTwin("average", dtype.Float64, dtype.Float64, func(k *Float64) Loop { return k.Average }),
	}
	twins = append(twins, twinsOfFactored(dtype.Float32, func(s *Set) *Factored[float32] { return &s.Factored })...)
	return append(twins, twinsOfFactored(dtype.Float64, func(s *Set) *Factored[float64] { return &s.Float64.Factored })...)
}
