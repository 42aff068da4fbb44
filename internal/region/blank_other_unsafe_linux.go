//go:build !amd64 && !arm64

package region

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

func blank(at unsafe.Pointer, size int) (ok bool) {
	_, err := unix.MmapPtr(-1, 0, at, uintptr(size), readWrite, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED)
	return err == nil
}
