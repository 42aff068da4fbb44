//go:build amd64 || arm64

package region

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// blank maps fresh memory at an address. Unlike what moveOver puts there, that joins
// the mappings around it. MmapPtr would end a program built with -race, as in moveOver.
func blank(at unsafe.Pointer, size int) (ok bool) {
	_, _, errno := unix.Syscall6(unix.SYS_MMAP, uintptr(at), uintptr(size), readWrite, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED, ^uintptr(0), 0)
	return errno == 0
}
