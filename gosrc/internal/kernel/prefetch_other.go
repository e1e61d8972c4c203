//go:build !amd64 && !arm64

package kernel

import "unsafe"

// Prefetch is a hint, which portable Go has no way to give.
func Prefetch(unsafe.Pointer, int) {}

// PrefetchStarts is such a hint too.
func PrefetchStarts(unsafe.Pointer, int64, *int64, int) {}
