// Package rules declares the update rules, each in one file that registers it. After adding one, run
// go generate ./gosrc/...
package rules

import (
	"fmt"
	"slices"

	"goptim/gosrc/internal/rule"
)

var byCode [rule.MaxCodes]*rule.Rule

// register adds a declaration. A faulty one stops the generator, and so never reaches a user.
func register(r rule.Rule) *rule.Rule {
	switch {
	case byCode[r.Code] != nil || Named(r.Name) != nil || r.Code == ProgramCode:
		panic(fmt.Sprintf("rule %s: its name or its code %d is taken", r.Name, r.Code))
	case len(r.Values) > rule.MaxValues || len(r.Slots) > rule.MaxSlots || len(r.Scalars) > rule.MaxScalars:
		panic(fmt.Sprintf("rule %s has too many values, slots or scalars", r.Name))
	}
	byCode[r.Code] = &r
	return &r
}

// Declared lists every rule, in the order of their codes.
func Declared() []*rule.Rule {
	return slices.DeleteFunc(slices.Clone(byCode[:]), func(r *rule.Rule) bool { return r == nil })
}

// All lists the rules that have kernels, private ones included.
func All() []*rule.Rule {
	return slices.DeleteFunc(Declared(), func(r *rule.Rule) bool { return r.Reduces })
}

// Public lists the rules that users may name.
func Public() []*rule.Rule {
	return slices.DeleteFunc(All(), func(r *rule.Rule) bool { return r.Private })
}

// ByCode finds a rule by its code in the C ABI, or returns nil.
func ByCode(code int32) *rule.Rule {
	if code < 0 || code >= rule.MaxCodes {
		return nil
	}
	return byCode[code]
}

// Named finds a rule by its name, or returns nil.
func Named(name string) *rule.Rule {
	for _, r := range byCode {
		if r != nil && r.Name == name {
			return r
		}
	}
	return nil
}
