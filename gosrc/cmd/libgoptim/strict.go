//go:build strict

package main

// The project's own builds have this tag. A user's build from source has not, since a newer compiler may warn of more.
// Go declares as pointers the parameters that goptim.h gives as arrays, and older compilers lack that warning.

// #cgo CFLAGS: -Wall -Wextra -Werror -Wno-array-parameter -Wno-unknown-warning-option
import "C"
