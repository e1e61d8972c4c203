package main

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"goptim/gosrc/gen/formula"
	"goptim/gosrc/internal/batch"
	"goptim/gosrc/internal/dtype"
	"goptim/gosrc/internal/metal/args"
	"goptim/gosrc/internal/rng"
	"goptim/gosrc/internal/rule"
)

// declarations mirrors the constants and types that the host shares with the shaders.
func declarations() string {
	transforms, quantities := map[string]rng.Transform{}, map[string]dtype.Quantity{}
	for _, s := range formula.Samplers {
		transforms[s.Name] = s.Transform
	}
	for q := range dtype.QuantityCount {
		quantities[q.String()] = q
	}
	text := "\n" + enum(transforms) + enum(quantities) +
		enum(map[string]dtype.Type{"Float32": dtype.Float32, "Float16": dtype.Float16, "BFloat16": dtype.BFloat16}) +
		enum(map[string]rule.Rounding{
			"Nearest": rule.Nearest, "Stochastic": rule.Stochastic, "Compensated": rule.Compensated,
		}) +
		enum(map[string]batch.Role{
			"Weight": batch.Weight, "Grad": batch.Grad, "Slot0": batch.Slot0, "Residual": batch.Residual,
		}) +
		enum(map[string]int{"Index": args.Index, "Operands": args.Operands, "MaxSlots": rule.MaxSlots}) +
		enum(map[string]int{"RunLength": rng.RunLength, "MaxRuns": rng.MaxRuns, "SumLanes": args.SumLanes}) +
		fmt.Sprintf("constant float RangeLimit = %s;\nconstant float RangeScale = %s;\n",
			floatLiteral(args.RangeLimit), floatLiteral(args.RangeScale))

	s := structs{declared: map[reflect.Type]bool{}}
	for _, root := range []any{args.Walk{}, args.Update{}, args.Squares{}, args.Fill{}} {
		s.declare(reflect.TypeOf(root))
	}
	return text + s.text
}

func enum[T ~int | ~int32 | ~uint32](values map[string]T) string {
	var members []string
	for _, name := range slices.Sorted(maps.Keys(values)) {
		members = append(members, fmt.Sprintf("%s = %du", name, values[name]))
	}
	return "enum : uint { " + strings.Join(members, ", ") + " };\n"
}

// structs collects declarations, each after those that it uses.
type structs struct {
	declared map[reflect.Type]bool
	text     string
}

// declare returns the Metal name of a type. Every scalar is 4 bytes, so neither language pads.
func (s *structs) declare(t reflect.Type) string {
	switch t.Kind() {
	case reflect.Float32:
		return "float"
	case reflect.Uint32, reflect.Int32:
		return "uint"
	case reflect.Struct:
	default:
		panic("a shader cannot take a " + t.String())
	}
	name, _, _ := strings.Cut(t.Name(), "[")
	if !s.declared[t] {
		s.declared[t] = true
		fields := ""
		for _, field := range reflect.VisibleFields(t) {
			switch {
			case field.Anonymous: // its fields follow
			case field.Type.Kind() == reflect.Array:
				fields += fmt.Sprintf("    %s %s[%d];\n", s.declare(field.Type.Elem()), field.Name, field.Type.Len())
			default:
				fields += fmt.Sprintf("    %s %s;\n", s.declare(field.Type), field.Name)
			}
		}
		s.text += fmt.Sprintf("\nstruct %s {\n%s};\n", name, fields)
	}
	// The keyword lets a field share its type's name.
	return "struct " + name
}
