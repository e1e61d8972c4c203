package shaders_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"goptim/shaders"
)

// This needs Xcode but no GPU. The host asks for Metal 3.2 from macOS 15, and for 3.0 before it.
func TestApplesCompilerTakesTheSource(t *testing.T) {
	folder := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(folder, "goptim.metal"), []byte(shaders.Source()), 0o644))
	for _, version := range []string{"metal3.0", "metal3.2"} {
		compile := exec.Command("xcrun", "-sdk", "macosx", "metal", "-std="+version, "-fno-fast-math",
			"goptim.metal", "-o", "goptim.metallib")
		compile.Dir = folder
		log, err := compile.CombinedOutput()
		assert.NoError(t, err, "%s:\n%s", version, log)
	}
}
