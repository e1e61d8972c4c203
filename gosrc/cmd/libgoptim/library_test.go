//go:build cgo

package main_test

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"goptim/gosrc/internal/kernel"
)

func run(t *testing.T, command ...string) string {
	t.Helper()
	output, err := exec.Command(command[0], command[1:]...).CombinedOutput()
	require.NoError(t, err, "%s\n%s", strings.Join(command, " "), output)
	return strings.TrimSpace(string(output))
}

func lines(text string) []string {
	return strings.Split(strings.TrimSpace(strings.ReplaceAll(text, "\r", "")), "\n")
}

// read also makes the file an input of go test's cache.
func read(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

// noisy matches the digest of a step that rounds something at random. A release may change the noise.
var noisy = regexp.MustCompile(`(?m)^(.*(?:int8 \w+|float16 (?:\w+ )?stochastic|float16 compensated) \d+) \w+`)

func noiseless(digests string) []string { return lines(noisy.ReplaceAllString(digests, "$1")) }

func buildLibrary(t *testing.T, dir string) string {
	names := map[string]string{"darwin": "libgoptim.dylib", "windows": "goptim.dll"}
	library := filepath.Join(dir, cmp.Or(names[runtime.GOOS], "libgoptim.so"))
	linkerFlags := "-ldflags=-X=runtime.godebugDefault=asyncpreemptoff=1"
	if runtime.GOOS == "darwin" {
		linkerFlags += " -extldflags=-Wl,-install_name," + library
	}
	run(t, "go", "build", "-buildmode=c-shared", "-buildvcs=false", "-tags=strict", linkerFlags, "-o", library, ".")
	return library
}

func buildProgram(t *testing.T, source, library string) string {
	program := strings.TrimSuffix(source, ".c") + ".exe"
	compiler := strings.Fields(run(t, "go", "env", "CC") + " " + os.Getenv("CFLAGS")) // the sanitizers come in here
	run(t, append(compiler, "-std=c11", "-O2", "-Wall", "-Wextra", "-Wpedantic", "-Werror",
		source, library, "-lm", "-o", program)...)
	return program
}

func TestCProgramsLinkTheLibraryAndStep(t *testing.T) {
	if testing.Short() {
		t.Skip("builds the library")
	}
	dir := t.TempDir()
	library := buildLibrary(t, dir)
	// On Windows, Go writes a header of its own under this name.
	require.NoError(t, os.WriteFile(filepath.Join(dir, "goptim.h"), []byte(read(t, "goptim.h")), 0o600))

	build := func(t *testing.T, name, source string) string {
		path := filepath.Join(dir, name+".c")
		require.NoError(t, os.WriteFile(path, []byte(source), 0o600))
		return buildProgram(t, path, library)
	}

	step := build(t, "step", read(t, "../../../tests/c/step.c"))
	apply, isas := build(t, "apply", read(t, "../../../tests/c/apply.c")), strings.Join(kernel.Names(), ",")
	digests := build(t, "digests", read(t, "../../../tests/released/c/digests.c"))
	for _, isa := range kernel.Supported() {
		t.Run(isa.Name, func(t *testing.T) {
			t.Setenv("GOPTIM_ISA", isa.Name)
			assert.Equal(t, "passed on "+isa.Name, run(t, step))
			assert.Equal(t, isas, run(t, apply))
			assert.Equal(t, noiseless(read(t, "../../../tests/released/c/digests.txt")), noiseless(run(t, digests)))
		})
	}

	t.Run("an unknown instruction set", func(t *testing.T) {
		t.Setenv("GOPTIM_ISA", "mmx")
		output, err := exec.Command(step).CombinedOutput()
		assert.Error(t, err)
		assert.Contains(t, string(output), `GOPTIM_ISA is "mmx", but this CPU runs only`)
		output, _ = exec.Command(apply).Output()
		assert.Equal(t, isas, strings.TrimSpace(string(output)), "the list needs no valid choice")
	})

	t.Run("the manual's example", func(t *testing.T) {
		example := regexp.MustCompile("(?s)```c\\s(.*?/\\* ([0-9. ]+) \\*/.*?)```").FindStringSubmatch(read(t, "../../../docs/c.md"))
		require.NotNil(t, example)
		assert.Equal(t, example[2], run(t, build(t, "example", example[1])))
	})
}
