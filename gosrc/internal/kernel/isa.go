package kernel

import (
	"fmt"
	"os"
	"strings"
	"sync"
)

// ISA is an instruction set that this CPU can run.
type ISA struct {
	Name string
	*Set
}

// Supported lists the instruction sets of this CPU, fastest first. The last is the portable one.
var Supported = sync.OnceValue(func() []ISA { return append(vectorSets(), ISA{"portable", portableKernels()}) })

// Getenv reads the environment. A host process, whose later changes Go's copy would miss, replaces it.
var Getenv = os.Getenv

// Active is the instruction set in use: the fastest, unless GOPTIM_ISA names another.
var Active = sync.OnceValues(func() (ISA, error) { return Named(Getenv("GOPTIM_ISA")) })

// Names lists the names of the supported instruction sets.
func Names() []string {
	var names []string
	for _, isa := range Supported() {
		names = append(names, isa.Name)
	}
	return names
}

// Named finds a supported instruction set. The empty name gives the fastest.
func Named(name string) (ISA, error) {
	for _, isa := range Supported() {
		if name == "" || strings.EqualFold(name, isa.Name) {
			return isa, nil
		}
	}
	return ISA{}, fmt.Errorf("GOPTIM_ISA is %q, but this CPU runs only %s", name, strings.Join(Names(), ", "))
}
