//go:build unix

package main

// #include <stdlib.h>
import "C"

import (
	"unsafe"

	"goptim/gosrc/internal/kernel"
)

// On Unix, Go reads a copy of the environment, which misses the host's later changes. On Windows it asks the
// system, and there C's getenv would miss them: each C runtime in a process keeps a copy of its own.
func init() {
	kernel.Getenv = func(name string) string {
		terminated := []byte(name + "\x00")
		return C.GoString(C.getenv((*C.char)(unsafe.Pointer(&terminated[0]))))
	}
}
