package optimizer

import (
	"errors"
	"fmt"
)

// ErrZeroOptimizer means that an optimizer did not come from a constructor.
var ErrZeroOptimizer = errors.New("the optimizer was not made by New, NewAdamW, NewAdam or NewAdamax")

// ErrEvaluating refuses a step while the weights are those for evaluation.
var ErrEvaluating = errors.New("the weights are those for evaluation: call Train before Step")

// LengthError reports a list, or one entry of it, that has the wrong length.
type LengthError struct {
	Name      string // "params" or "grads"
	Index     int    // of the entry, or -1 for the list itself
	Len, Want int
}

func (e *LengthError) Error() string {
	switch {
	case e.Index >= 0 && e.Name == "grads":
		return fmt.Sprintf("grads[%d] has length %d, but params[%d] has length %d", e.Index, e.Len, e.Index, e.Want)
	case e.Index >= 0:
		return fmt.Sprintf("params[%d] has length %d, but had length %d in an earlier step", e.Index, e.Len, e.Want)
	case e.Name == "grads":
		return fmt.Sprintf("grads has length %d, but params has length %d", e.Len, e.Want)
	}
	return fmt.Sprintf("params has length %d, but had length %d in an earlier step: it may only grow", e.Len, e.Want)
}

// LoadError reports bytes that are not a saved optimizer that this one can become.
type LoadError struct{ Reason string }

func (e *LoadError) Error() string { return "cannot load the optimizer: " + e.Reason }

func loadError(format string, args ...any) error {
	return &LoadError{Reason: fmt.Sprintf(format, args...)}
}
