package agent

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

func disconnect(fd int) error {
	var unspecified unix.RawSockaddr
	if _, _, errno := unix.Syscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&unspecified)), unsafe.Sizeof(unspecified)); errno != 0 {
		return errno
	}
	return nil
}
