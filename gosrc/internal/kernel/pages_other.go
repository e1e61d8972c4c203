//go:build !amd64

package kernel

import "unsafe"

// OpenPages is a hint that suits the prefetchers of x86.
func OpenPages(unsafe.Pointer, int) {}
