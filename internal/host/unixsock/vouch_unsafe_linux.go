package unixsock

import (
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// In a user namespace, every user from outside looks the same. A server then shows its
// privilege by marking the client's end of the connection, which takes CAP_NET_ADMIN or
// CAP_NET_RAW over the network namespace. Who has that can read the client's traffic anyway.

// PeerHidden is whether this process's user namespace may be hiding the peer's user.
func (c *Conn) PeerHidden() bool {
	overflow := "65534"
	if text, err := os.ReadFile("/proc/sys/kernel/overflowuid"); err == nil {
		overflow = strings.TrimSpace(string(text))
	}
	if strconv.Itoa(int(c.Peer.Uid)) != overflow {
		return false
	}
	mapped, err := os.ReadFile("/proc/self/uid_map") // which a kernel without such namespaces lacks
	return err == nil && !slices.Equal(strings.Fields(string(mapped)), []string{"0", "0", "4294967295"})
}

// AskToVouch has ask get this end's descriptor to the peer's Vouch, and reports whether that worked.
func (c *Conn) AskToVouch(ask func(self int) error) bool {
	mark := 0
	return c.control(func(fd int) (err error) {
		if err = unix.Bind(fd, &unix.SockaddrUnix{}); err == nil { // to a name of the kernel's choice
			err = ask(fd)
		}
		if err == nil {
			mark, err = unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK)
		}
		return err
	}) == nil && mark != 0
}

// Vouch marks a socket, if it is this connection's other end. So nobody can have it done for a third party.
func (c *Conn) Vouch(other int) error {
	return c.control(func(fd int) error {
		// An abstract name is unique within a network namespace and a type of socket.
		if peer := identify(fd, unix.SYS_GETPEERNAME); peer.size <= 2 || peer.name.Path[0] != 0 || peer != identify(other, unix.SYS_GETSOCKNAME) {
			return errors.New("that is not the other end of the connection")
		}
		return unix.SetsockoptInt(other, unix.SOL_SOCKET, unix.SO_MARK, 1)
	})
}

// identity has a socket's name as the kernel does. Package unix would confuse an abstract one with a file's.
type identity struct {
	name      unix.RawSockaddrUnix
	size      uint32
	kind      int
	namespace uint64
}

func identify(fd int, call uintptr) (id identity) {
	id.size = unix.SizeofSockaddrUnix
	if _, _, errno := unix.Syscall(call, uintptr(fd), uintptr(unsafe.Pointer(&id.name)), uintptr(unsafe.Pointer(&id.size))); errno != 0 {
		return identity{}
	}
	id.kind, _ = unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE)                 // which no socket refuses
	id.namespace, _ = unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE) // likewise
	return id
}
