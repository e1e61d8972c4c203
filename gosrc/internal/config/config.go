// Package config turns the options of the public Go optimizers into checked settings.
package config

import (
	"math"
	"slices"
	"strings"

	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

// Config is the settings of one optimizer.
type Config struct {
	Hyper       rule.Hyper
	MaxGradNorm float64 // 0 for no clipping
	Threads     int     // the most to use; 0 for GOMAXPROCS

	AMSGrad bool  // what WithAMSGrad asks for
	unknown error // the first hyperparameter that an option set and the rule lacks
}

// Option changes one default.
type Option func(*Config)

// RuleError reports a name that is not a rule's.
type RuleError struct{ Name string }

func (e *RuleError) Error() string {
	var names []string
	for _, r := range Rules() {
		names = append(names, r.Name)
	}
	return `there is no rule "` + e.Name + `": choose from ` + strings.Join(names, ", ")
}

// Rules lists the public rules that update a weight in place.
func Rules() []*rule.Rule {
	return slices.DeleteFunc(rules.Public(), func(r *rule.Rule) bool { return r.Output != "" })
}

// Find returns one of Rules, or a *RuleError.
func Find(name string) (*rule.Rule, error) {
	if r := rules.Named(name); slices.Contains(Rules(), r) {
		return r, nil
	}
	return nil, &RuleError{Name: name}
}

// New applies options to a rule's defaults, and checks the result.
func New(name string, lr float64, options []Option) (*Config, error) {
	r, err := Find(name)
	if err != nil {
		return nil, err
	}
	c := &Config{Hyper: r.Defaults(), AMSGrad: r == rules.AMSGrad}
	c.Set("lr", lr)
	for _, option := range options {
		if option != nil {
			option(c)
		}
	}
	if c.unknown != nil {
		return nil, c.unknown
	}
	if err := c.applyAMSGrad(); err != nil {
		return nil, err
	}
	if err := c.Validate(); err != nil {
		return nil, err
	}
	return c, nil
}

// AsAdamW puts torch.optim.AdamW's own defaults before the options of Adam.
func AsAdamW(options []Option) []Option {
	defaults := func(c *Config) {
		c.Set("weight_decay", 0.01)
		c.Set("decoupled_weight_decay", 1)
	}
	return append([]Option{defaults}, options...)
}

// applyAMSGrad chooses between two rules that have the same hyperparameters.
func (c *Config) applyAMSGrad() error {
	switch {
	case c.AMSGrad && c.Hyper.Rule == rules.Adam:
		c.Hyper.Rule = rules.AMSGrad
	case !c.AMSGrad && c.Hyper.Rule == rules.AMSGrad:
		c.Hyper.Rule = rules.Adam
	case c.AMSGrad && c.Hyper.Rule != rules.AMSGrad:
		return &rule.RangeError{Name: "amsgrad", Value: 1, Want: "off for every rule but Adam and AdamW"}
	}
	return nil
}

// Set changes a hyperparameter for an option. New fails if the rule lacks it.
func (c *Config) Set(name string, value float64) {
	if c.Hyper.Set(name, value) || c.unknown != nil {
		return
	}
	var names []string
	for _, declared := range c.Hyper.Rule.Values {
		names = append(names, declared.Name)
	}
	c.unknown = &rule.RangeError{
		Name: name, Value: value, Want: "left out: " + c.Hyper.Rule.Name + " takes only " + strings.Join(names, ", "),
	}
}

// Validate returns a *rule.RangeError for the first setting that is out of range.
func (c *Config) Validate() error {
	switch lr := c.Hyper.Value("lr"); {
	case c.Threads < 0:
		return &rule.RangeError{Name: "threads", Value: float64(c.Threads), Want: "at least 0"}
	case lr < 0:
		return &rule.RangeError{Name: "lr", Value: lr, Want: "at least 0"}
	case c.MaxGradNorm < 0 || math.IsNaN(c.MaxGradNorm):
		return &rule.RangeError{Name: "max_grad_norm", Value: c.MaxGradNorm, Want: "above 0, or 0 for no clipping"}
	}
	return c.Hyper.Validate()
}

// SetLR changes the learning rate, unless it is out of range.
func (c *Config) SetLR(lr float64) error {
	changed := *c
	changed.Hyper.Set("lr", lr)
	if err := changed.Validate(); err != nil {
		return err
	}
	*c = changed
	return nil
}
