//go:build race

package region

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// The race detector does atomics in C, where a fault ends the process.
const raceDetector = true

type unwritable uintptr

func (u unwritable) Addr() uintptr { return uintptr(u) }

// storeSame has the kernel add 0 to *p atomically, and panics with a fault if it cannot.
func storeSame(p *uint32) {
	const wakeOpPrivate, addZero = 5 | 128, 1 << 28 // FUTEX_WAKE_OP_PRIVATE, FUTEX_OP(FUTEX_OP_ADD, 0, 0, 0)
	_, _, errno := unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(p)), wakeOpPrivate, 0, 0, uintptr(unsafe.Pointer(p)), addZero)
	if errno == unix.EFAULT {
		panic(unwritable(uintptr(unsafe.Pointer(p))))
	}
}
