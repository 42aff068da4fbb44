//go:build provider

package main

// What the exports need to reach C's memory and helpers, and Go's objects.

/*
#cgo CFLAGS: -Wall
#cgo LDFLAGS: -lfabric
#include "provider.h"
*/
import "C"

import (
	"unsafe"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/provider"
)

func init() {
	provider.Param = func(name string) string { return C.GoString(C.xfab_param(cString(name))) }
	provider.LogWarning = func(text string) { logLine(C.XFAB_WARNING, text) }
	provider.LogFailure = func(text string) { logLine(C.XFAB_FAILURE, text) }
}

func cString(s string) *C.char { return (*C.char)(unsafe.Pointer(&append([]byte(s), 0)[0])) }

func logLine(severity uint32, text string) { C.xfab_log(severity, cString(text)) }

// remember returns the prov_errno under which fi_cq_strerror finds a sentence.
func remember(sentence string) C.int { return C.xfab_remember(cString(sentence)) }

// cPointer turns the address of C memory back into a pointer.
func cPointer(address uintptr) unsafe.Pointer { return *(*unsafe.Pointer)(unsafe.Pointer(&address)) }

// cBytes views C memory.
func cBytes(p unsafe.Pointer, n C.size_t) []byte {
	if p == nil {
		return nil
	}
	return unsafe.Slice((*byte)(p), n)
}

// object returns the Go side of an object. Every call from C starts here.
func object[T any](handle C.uintptr_t) T {
	reserveStack(handle == 0)
	return handles.get(uintptr(handle)).(T)
}

// reserveStack makes the goroutine's stack long enough for a signal handler. One
// that the program installed without SA_ONSTACK runs on whatever stack it
// interrupts, and would overrun a goroutine's few kilobytes. Only the check on
// entry, which grows the stack to hold the frame, is ever run. The frame is just
// over 128 KiB, so the stack gets 256: enough for a signal in here too. The build
// keeps the collector from shrinking it again; see mk/provider.mk.
//
//go:noinline
func reserveStack(never bool) {
	if never {
		var a, b halfFrame // one variable of this size would go on the heap
		keep(&a, &b)
	}
}

type halfFrame [65 << 10]byte

//go:noinline
func keep(_, _ *halfFrame) {}
