//go:build amd64 || arm64

package kernel

import "unsafe"

// Prefetch asks for the cache lines that hold n bytes, and for at least one. It never faults.
//
//go:noescape
func Prefetch(first unsafe.Pointer, n int)
