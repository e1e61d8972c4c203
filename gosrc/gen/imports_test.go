package main

import (
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The files are parsed, since go list would see only those of this platform.
func TestInternalImportsNothingFromTheGenerator(t *testing.T) {
	imports := 0
	require.NoError(t, filepath.WalkDir("../internal", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || filepath.Ext(path) != ".go" {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.ImportsOnly)
		if err != nil {
			return err
		}
		for _, imported := range file.Imports {
			assert.NotContains(t, imported.Path.Value, "goptim/gosrc/gen", path)
			imports++
		}
		return nil
	}))
	assert.Positive(t, imports)
}
