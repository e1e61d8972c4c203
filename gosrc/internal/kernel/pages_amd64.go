package kernel

import "unsafe"

// OpenPages is for a long walk that is about to read n bytes, a multiple of 1,024. It asks for a few lines near the
// start of each of the next pages, and never faults.
//
// The CPU's own prefetcher stops at the end of a page, so a walk over one or two arrays leaves memory partly idle.
// These requests set it to work in several pages at once.
//
//go:noescape
func OpenPages(first unsafe.Pointer, n int)
