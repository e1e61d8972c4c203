package main

import (
	"fmt"
	"strings"

	"goptim/gosrc/gen/formula"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/format"
	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rng"
	"goptim/gosrc/internal/rule"
	"goptim/gosrc/internal/rules"
)

func formulas() string { return updates() + roundings() + compensation() + noise() + samplers() }

// branch is what a dispatcher returns for one constant.
type branch struct{ constant, call string }

// dispatcher emits a function that chooses a call by the value of one of its parameters.
func dispatcher(signature, selector string, branches []branch) string {
	text := fmt.Sprintf("\nstatic inline %s {\n    switch (%s) {\n", signature, selector)
	for i, b := range branches {
		label := "case " + b.constant
		if i == len(branches)-1 {
			label = "default"
		}
		text += fmt.Sprintf("    %s: return %s;\n", label, b.call)
	}
	return text + "    }\n}\n"
}

func updates() string {
	const parameters = "Element e, constant Coefficients &c"
	text := "\nstruct Element {\n    float Weight, Grad, Slots[MaxSlots];\n};\n"
	var branches []branch
	for _, r := range rules.All() {
		before := rule.Element{Weight: float("e.Weight"), Grad: float("e.Grad")}
		for i := range before.Slots {
			before.Slots[i] = float(fmt.Sprintf("e.Slots[%d]", i))
		}
		after := r.Formula.Apply(before, func(i int) ir.F {
			return float(fmt.Sprintf("c.Of[%d]", i))
		})
		outputs := []*ir.Node{after.Weight.Node}
		for _, slot := range after.Slots[:len(r.Slots)] {
			outputs = append(outputs, slot.Node)
		}
		text += function(fmt.Sprintf("Element rule_%s(%s)", r.Name, parameters),
			"Element{%s, e.Grad, {"+placeholders(len(r.Slots))+"}}", outputs...)
		branches = append(branches, branch{fmt.Sprint(r.Code), "rule_" + r.Name + "(e, c)"})
	}
	return text + dispatcher("Element apply_rule(uint code, "+parameters+")", "code", branches)
}

func placeholders(count int) string { return strings.TrimSuffix(strings.Repeat("%s, ", count), ", ") }

// roundings emits four functions of a quantity and a value, which return the bits to store.
func roundings() string {
	text, x, noise := "", float("x"), word("noise")
	for _, mode := range []struct {
		name, parameters, arguments string
		noise                       *ir.U
	}{
		{"nearest", "float x", "x", nil},
		{"dither", "float x, uint noise", "x, noise", &noise},
	} {
		emit := func(name string, bits func(dtype.Quantity) *ir.Node) {
			var branches []branch
			for q := range dtype.QuantityCount {
				text += function(fmt.Sprintf("uint %s_%v(%s)", name, q, mode.parameters), "%s", bits(q))
				branches = append(branches, branch{q.String(), fmt.Sprintf("%s_%v(%s)", name, q, mode.arguments)})
			}
			text += dispatcher(fmt.Sprintf("uint %s(uint quantity, %s)", name, mode.parameters), "quantity", branches)
		}
		emit(mode.name+"_half", func(q dtype.Quantity) *ir.Node { return format.RoundHalf(x, q, mode.noise).Node })
		emit(mode.name+"_bfloat", func(q dtype.Quantity) *ir.Node {
			return format.RoundBFloat(format.QuietNaN(x), q, mode.noise).Shr(16).Node
		})
	}
	return text
}

func compensation() string {
	weight, residual, master := float("weight"), word("residual"), float("master")
	half, halfResidual := format.SplitHalf(master)
	bfloat, bfloatResidual := format.SplitBFloat(master)
	// The shaders load and store plain 16-bit words, where the CPU's residual streams are signed.
	signed, saturated := residual.Shl(16).Sar(16), bfloatResidual.Min(ir.Int(1<<15-1))
	return "\nstruct Split {\n    uint Weight, Residual;\n};\n" +
		function("float join_half(float weight, uint residual)", "%s", format.JoinHalf(weight, signed).Node) +
		function("float join_bfloat(float weight, uint residual)", "%s", format.JoinBFloat(weight, signed).Node) +
		function("Split split_half(float master)", "Split{%s, %s}", half.Node, halfResidual.Node) +
		function("Split split_bfloat(float master)", "Split{%s, %s}", bfloat.Node, saturated.Node)
}

func noise() string {
	hash, noise := format.Hash(format.Spread(word("keyed_index")), float("grad")), format.Noise(word("hash"), float("result"), word("salt"))
	return function("uint hash_element(uint keyed_index, float grad)", "%s", hash.Node) +
		function("uint rounding_noise(uint hash, float result, uint salt)", "%s", noise.Node)
}

func samplers() string {
	const parameters = "uint counter, constant Scalars &s"
	text := "\nstruct Samples {\n    float of[MaxRuns];\n};\n"
	var branches []branch
	for _, s := range formula.Samplers {
		counter := word("counter")
		var values []*ir.Node
		for _, value := range s.Values(ir.New[rng.Scalars]("", "", ""), counter) {
			values = append(values, value.Node)
		}
		for _, n := range ir.Reachable(values...) {
			if n.Op == ir.OpScalar && n != counter.Node {
				n.Name = "s." + n.Name
			}
		}
		text += function(fmt.Sprintf("Samples sample_%s(%s)", s.Name, parameters),
			"Samples{{"+placeholders(len(values))+"}}", values...)
		branches = append(branches, branch{s.Name, "sample_" + s.Name + "(counter, s)"})
	}
	return text + dispatcher("Samples apply_transform(uint transform, "+parameters+")", "transform", branches)
}
