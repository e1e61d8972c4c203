//go:build linux

// Package standin lets tests run the real host code and shaders without a Mac. It builds a strict imitation
// of the Objective-C runtime and Metal, which compiles the shaders as C++. No shipped code imports it.
package standin

import (
	"os"
	"os/exec"
	"sync"
	"testing"
	"unsafe"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"goptim/gosrc/internal/metal"
	"goptim/gosrc/internal/metal/objc"
	"goptim/shaders"
)

// Metal is the loaded stand-in.
type Metal struct {
	*objc.Runtime
	Toolchain
	// Fail makes a stage fail once: a selector then returns nil; "pipeline" and "execution" give an NSError.
	Fail func(stage string)
	// Count is the number of times that a selector was sent.
	Count func(selector string) int
	// References is the number of object references that the host holds.
	References func() int
	// TakeViolations returns and forgets the rules that were broken, one a line.
	TakeViolations func() string
	// SwitchDevice makes another GPU the default one.
	SwitchDevice func()
	// Flush sets whether the GPU treats subnormals as zero, which it does at first.
	Flush func(on bool)

	reset    func(compiler uintptr, macOS int)
	compiler uintptr
}

// Load builds the stand-in in an empty folder.
func Load(dir string) (*Metal, error) {
	toolchain, err := NewToolchain(dir)
	if err != nil {
		return nil, err
	}
	path, err := toolchain.library(`#include "runtime.cc"`, "-std=c++17")
	if err != nil {
		return nil, err
	}
	library, err := purego.Dlopen(path, purego.RTLD_NOW)
	if err != nil {
		return nil, err
	}
	m := &Metal{Toolchain: toolchain}
	for name, function := range map[string]any{
		"fail": &m.Fail, "count": &m.Count, "references": &m.References, "take_violations": &m.TakeViolations,
		"switch_device": &m.SwitchDevice, "flush": &m.Flush, "reset": &m.reset,
	} {
		purego.RegisterLibFunc(function, library, "standin_"+name)
	}
	m.compiler = purego.NewCallback(m.compile)
	m.Runtime, err = objc.Load(path)
	return m, err
}

func (m *Metal) compile(source *byte, length int, result *byte, room int) (ok uintptr) {
	text, err := m.shaders(unsafe.String(source, length))
	if err != nil {
		text = err.Error()
	} else {
		ok = 1
	}
	copy(unsafe.Slice(result, room), text[:min(len(text), room-1)]+"\x00")
	return ok
}

// Install puts package metal on a fresh imitation of a macOS version, until restore is called.
func (m *Metal) Install(macOS int, source string) (restore func()) {
	m.reset(m.compiler, macOS)
	return metal.Substitute(m, source)
}

var (
	folder string
	shared = sync.OnceValues(func() (m *Metal, err error) {
		if folder, err = os.MkdirTemp("", "goptim-standin"); err != nil {
			return nil, err
		}
		return Load(folder)
	})
)

// Main is the TestMain of a package that uses the stand-in.
func Main(m *testing.M) {
	m.Run()
	_ = os.RemoveAll(folder) // a leftover temporary folder fails no test
}

// Tool returns the first of the programs that is installed. With none it skips the test, or fails it in CI.
func Tool(t *testing.T, names ...string) string {
	t.Helper()
	if testing.Short() {
		t.Skip("compiles C++")
	}
	for _, name := range names {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	require.NotEqual(t, "true", os.Getenv("CI"), "CI needs one of %v", names)
	t.Skipf("needs one of %v", names)
	return ""
}

// Start runs a test on the shipped shaders and macOS 15.
func Start(t *testing.T) *Metal { return StartWith(t, 15, shaders.Source()) }

// StartWith installs the stand-in for one test, which fails if the host breaks a rule or leaks an object.
func StartWith(t *testing.T, macOS int, source string) *Metal {
	t.Helper()
	Tool(t, "g++")
	m, err := shared()
	require.NoError(t, err)
	restore := m.Install(macOS, source)
	t.Cleanup(func() {
		restore()
		assert.Empty(t, m.TakeViolations())
		assert.Zero(t, m.References(), "retains and releases are unbalanced")
	})
	return m
}
