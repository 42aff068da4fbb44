package unixsock

import (
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// PeerInGroup is whether the other end was in the group when it connected.
func (c *Conn) PeerInGroup(gid uint32) bool {
	if c.Peer.Gid == gid {
		return true
	}
	groups := make([]uint32, 64)
	err := c.control(func(fd int) error {
		for {
			size := uint32(4 * len(groups))
			_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_PEERGROUPS,
				uintptr(unsafe.Pointer(&groups[0])), uintptr(unsafe.Pointer(&size)), 0)
			switch errno {
			case 0:
				groups = groups[:size/4]
				return nil
			case unix.ERANGE:
				groups = make([]uint32, size/4)
			default:
				return errno
			}
		}
	})
	return err == nil && slices.Contains(groups, gid)
}
