//go:build amd64 || arm64

package kernel

import "unsafe"

// Prefetch asks for the cache lines that hold n bytes, and for at least one. It never faults.
//
//go:noescape
func Prefetch(first unsafe.Pointer, n int)

// PrefetchStarts asks for the first cache line of count rows, at least one, that lie stride bytes apart. Their
// numbers are one field of consecutive batch.Lookup values.
//
// Each row of a large table lies in another page. The CPU walks the page table for several at once only if the
// requests are as close together as in this loop.
//
//go:noescape
func PrefetchStarts(first unsafe.Pointer, stride int64, numbers *int64, count int)
