package engine_test

import (
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"goptim/gosrc/internal/cpu"
	"goptim/gosrc/internal/kernel"
	"goptim/gosrc/internal/kernel/call"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

// codecsOnly copies a set without its fused mixes.
func codecsOnly(from *kernel.Set) *kernel.Set {
	set := *from
	for _, r := range rules.All() {
		for _, m := range r.Fused {
			set.Update[r.Code][m.Weights][m.State][m.Rounding] = nil
		}
	}
	return &set
}

func TestFusedKernelsEqualTheCodecs(t *testing.T) {
	for _, isa := range kernel.Supported() {
		codecs := codecsOnly(isa.Set)
		for _, r := range rules.All() {
			for _, fused := range r.Fused {
				var calls atomic.Int64
				counting := *codecs
				counting.Update[r.Code][fused.Weights][fused.State][fused.Rounding] = func(streams *call.Streams, args *call.Update[float32], n int) {
					calls.Add(1)
					isa.Fused(r, fused)(streams, args, n)
				}
				m := mixOf(r, fused.Weights, fused.State, fused.Rounding)
				if r.Index("decoupled_weight_decay") < 0 {
					m.hyper.Set("weight_decay", 0)
				}
				s := newSample(m, 4, wild, 2500)
				got := s.stepped(t, placement{}, cpu.Threads{Kernels: &counting})
				require.NotZero(t, calls.Load(), "%v did not take its fused kernel", m)
				requireSame(t, s.stepped(t, placement{}, cpu.Threads{Kernels: codecs}), got, m, isa.Name)
			}
		}
	}
}

// Fused kernels have no L2 term, and must not be chosen when there is a penalty.
func TestAnL2PenaltyReachesEveryMixThatHasAFusedKernel(t *testing.T) {
	codecs := cpu.Threads{Kernels: codecsOnly(kernel.Supported()[0].Set)}
	for i, m := range declaredMixes() {
		m.hyper.Set("decoupled_weight_decay", 0)
		s := newSample(m, uint64(i), tame, 33)
		got := s.stepped(t, placement{}, oneThread)
		requireSame(t, s.stepped(t, placement{}, codecs), got, m)
		if of := m.hyper.Rule; of == rules.Adam || of == rules.AMSGrad || of == rules.Adamax {
			s.requireStepped(t, got)
		}
	}
}

func TestEveryRuleGivesTheSameBitsOnEveryInstructionSet(t *testing.T) {
	for i, m := range thinned(declaredMixes(), 7) {
		s := newSample(m, uint64(i), wild, 300)
		want := s.stepped(t, placement{}, oneThread)
		for _, isa := range kernel.Supported()[1:] {
			requireSame(t, want, s.stepped(t, placement{}, cpu.Threads{Kernels: isa.Set}), m, isa.Name)
		}
	}
}

// declaredMixes lists every rule with each type of weights, type of state and rounding.
func declaredMixes() (mixes []mix) {
	for _, r := range rules.All() {
		for _, weights := range floatTypes {
			for _, state := range momentTypes {
				for rounding := range rule.RoundingCount {
					mixes = append(mixes, mixOf(r, weights, state, rounding))
				}
			}
		}
	}
	return mixes
}
