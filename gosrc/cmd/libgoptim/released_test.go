//go:build cgo

package main_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"goptim/gosrc/internal/kernel"
)

func lines(text string) []string {
	return strings.Split(strings.TrimSpace(strings.ReplaceAll(text, "\r", "")), "\n")
}

func TestAProgramBuiltForVersion1GetsTheReleasedBits(t *testing.T) {
	if testing.Short() {
		t.Skip("builds the library")
	}
	dir := t.TempDir()
	library := buildLibrary(t, dir)
	// Copied after the build, since on Windows Go writes a goptim.h of its own.
	for _, name := range []string{"goptim.h", "version1.c"} {
		source := read(t, "../../../tests/released/c/"+name)
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(source), 0o600))
	}
	program := buildProgram(t, filepath.Join(dir, "version1.c"), library)
	want := lines(read(t, "../../../tests/released/c/version1.txt"))
	for _, isa := range kernel.Supported() {
		t.Run(isa.Name, func(t *testing.T) {
			t.Setenv("GOPTIM_ISA", isa.Name)
			assert.Equal(t, want, lines(run(t, program)))
		})
	}
}
