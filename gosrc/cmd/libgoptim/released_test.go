//go:build cgo

package main_test

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"goptim/gosrc/internal/kernel"
)

func TestAProgramBuiltForVersion1GetsTheReleasedBits(t *testing.T) {
	if testing.Short() {
		t.Skip("builds the library")
	}
	output := func(t *testing.T, command ...string) string {
		text, err := exec.Command(command[0], command[1:]...).CombinedOutput()
		require.NoError(t, err, "%s\n%s", strings.Join(command, " "), text)
		return string(text)
	}
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(filepath.Join(dir, "released"), os.DirFS("../../../tests/released/c")))
	want, err := os.ReadFile(filepath.Join(dir, "released", "version1.txt"))
	require.NoError(t, err)

	names := map[string]string{"darwin": "libgoptim.dylib", "windows": "goptim.dll"}
	library := filepath.Join(dir, cmp.Or(names[runtime.GOOS], "libgoptim.so"))
	linkerFlags := "-ldflags=-X=runtime.godebugDefault=asyncpreemptoff=1"
	if runtime.GOOS == "darwin" {
		linkerFlags += " -extldflags=-Wl,-install_name," + library
	}
	output(t, "go", "build", "-buildmode=c-shared", "-buildvcs=false", linkerFlags, "-o", library, ".")
	program := filepath.Join(dir, "version1.exe")
	compiler := strings.Fields(output(t, "go", "env", "CC"))
	output(t, append(compiler, "-std=c11", "-O2", "-Wall", "-Wextra", "-Wpedantic", "-Werror",
		filepath.Join(dir, "released", "version1.c"), library, "-o", program)...)

	lines := func(text string) []string {
		return strings.Split(strings.ReplaceAll(text, "\r", ""), "\n")
	}
	for _, isa := range kernel.Supported() {
		t.Run(isa.Name, func(t *testing.T) {
			t.Setenv("GOPTIM_ISA", isa.Name)
			assert.Equal(t, lines(string(want)), lines(output(t, program)))
		})
	}
}
