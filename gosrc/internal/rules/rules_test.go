package rules

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/rule"
)

func TestEveryDeclarationIsConsistent(t *testing.T) {
	for _, r := range All() {
		t.Run(r.Name, func(t *testing.T) {
			assert.Same(t, r, ByCode(r.Code))
			assert.Same(t, r, Named(r.Name))
			assert.NotEmpty(t, r.Doc)
			h := r.Defaults()
			require.NoError(t, h.Validate())
			for i, v := range r.Values {
				assert.Equal(t, i, r.Index(v.Name), "%s is declared twice", v.Name)
				assert.NotEmpty(t, v.Want, v.Name)
				assert.False(t, v.Holds(math.NaN()), v.Name)
			}
			for _, slot := range r.Slots {
				if from := slot.Start.From; from != "" && from != rule.FromWeight {
					assert.GreaterOrEqual(t, r.Index(from), 0, "%s starts from no value", slot.Name)
				}
			}
			for _, m := range r.Fused {
				assert.True(t, r.Int8 || m.State != dtype.Int8, "%v is fused but refused", m)
				assert.Equal(t, r.Simplest(m), m, "it is never chosen")
			}
		})
	}
}

func TestOnlyARuleWithACounterReadsTheStepsNumber(t *testing.T) {
	for _, r := range All() {
		h := r.Defaults()
		first := func(number float64) (rule.Coefficients, [rule.MaxScalars]float64) {
			var c rule.Coefficients
			step := rule.Step{Hyper: &h, Number: number, GradScale: 1}
			for i, scalar := range r.Scalars {
				step.Scalars[i] = h.First(scalar.Start)
			}
			r.Formula.Prepare(&step, &c)
			return c, step.Scalars
		}
		want, wantScalars := first(1)
		for i, x := range want.Double {
			assert.False(t, math.IsNaN(x), "%s: coefficient %d", r.Name, i)
		}
		if !r.Counter {
			got, gotScalars := first(0)
			assert.Equal(t, want, got, r.Name)
			assert.Equal(t, wantScalars, gotScalars, r.Name)
		}
	}
}

func TestTheReleasedCodesStay(t *testing.T) {
	assert.Equal(t, []*rule.Rule{Adam, AMSGrad, Adamax, AdamaxUpdate}, All()[:4])
	assert.EqualValues(t, 3, AdamaxUpdate.Code)
	assert.Nil(t, ByCode(-1))
	assert.Nil(t, ByCode(rule.MaxCodes))
	assert.NotContains(t, Public(), Touch)
}

func TestACodeCannotBeTakenTwice(t *testing.T) {
	assert.Panics(t, func() { register(rule.Rule{Name: "another", Code: Adam.Code}) })
}
