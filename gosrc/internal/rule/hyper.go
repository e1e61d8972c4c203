package rule

import (
	"fmt"
	"math"
)

// Value declares a hyperparameter. Its name is the key of torch's parameter group.
type Value struct {
	Name    string
	Default float64
	Range
}

// Range is the numbers that a hyperparameter may be.
type Range struct {
	Low, High         float64
	LowOpen, HighOpen bool
	Flag              bool   // only Low and High themselves
	Want              string // completes "must be"
}

// The usual ranges. Finite means finite as a float32.
var (
	Finite      = Range{Low: -math.MaxFloat32, High: math.MaxFloat32, LowOpen: true, HighOpen: true, Want: "finite"}
	NotNegative = Range{High: math.MaxFloat32, HighOpen: true, Want: "finite and not negative"}
	BelowOne    = Range{High: 1, HighOpen: true, Want: "in [0, 1)"}
	Flag        = Range{High: 1, Flag: true, Want: "0 or 1"}
)

// Holds reports whether x is in the range, which NaN never is.
func (r *Range) Holds(x float64) bool {
	inside := x > r.Low && x < r.High && !r.Flag
	return inside || x == r.Low && !r.LowOpen || x == r.High && !r.HighOpen
}

// RangeError reports a hyperparameter outside its range.
type RangeError struct {
	Name  string
	Value float64
	Want  string
}

func (e *RangeError) Error() string {
	return fmt.Sprintf("%s is %v, but must be %s", e.Name, e.Value, e.Want)
}

// Hyper is the configuration that one group of parameters shares.
type Hyper struct {
	Rule     *Rule
	Rounding Rounding
	Values   [MaxValues]float64 // in the order of Rule.Values
}

// Defaults returns the rule's default hyperparameters.
func (r *Rule) Defaults() Hyper {
	h := Hyper{Rule: r}
	for i := range r.Values {
		h.Values[i] = r.Values[i].Default
	}
	return h
}

// Index is the place of a hyperparameter among the rule's values, or -1.
func (r *Rule) Index(name string) int {
	for i := range r.Values {
		if r.Values[i].Name == name {
			return i
		}
	}
	return -1
}

// Value is a hyperparameter that the rule declares.
func (h *Hyper) Value(name string) float64 { return h.Values[h.Rule.Index(name)] }

// Flag reports whether a flag that the rule declares is set.
func (h *Hyper) Flag(name string) bool { return h.Value(name) != 0 }

// Set changes a hyperparameter, and reports whether the rule has it.
func (h *Hyper) Set(name string, value float64) bool {
	i := h.Rule.Index(name)
	if i >= 0 {
		h.Values[i] = value
	}
	return i >= 0
}

// First is the number that some state starts as, unless it starts as the weight.
func (h *Hyper) First(start Start) float64 {
	if start.From == "" {
		return start.Number
	}
	return h.Value(start.From)
}

// Validate returns a *RangeError for the first hyperparameter that no step can use.
func (h *Hyper) Validate() error {
	if h.Rounding < 0 || h.Rounding >= RoundingCount {
		return &RangeError{Name: "rounding", Value: float64(h.Rounding), Want: "a known mode"}
	}
	for i := range h.Rule.Values {
		if v := &h.Rule.Values[i]; !v.Holds(h.Values[i]) {
			return &RangeError{Name: v.Name, Value: h.Values[i], Want: v.Want}
		}
	}
	return nil
}
