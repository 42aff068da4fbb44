package agent

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bpf"
)

// provePort returns the packets that the kernel would give to a client's socket
// and to no other. Those are all that the client may have by AF_XDP.
func provePort(fd int, namespace uint64, ifindex int) (bpf.Binding, error) {
	option := func(level, name int) int {
		value, err := unix.GetsockoptInt(fd, level, name)
		if err != nil {
			return -1
		}
		return value
	}
	var b bpf.Binding
	switch name, _ := unix.Getsockname(fd); name := name.(type) {
	case *unix.SockaddrInet4:
		b.Addr = netip.AddrPortFrom(netip.AddrFrom4(name.Addr), uint16(name.Port))
	case *unix.SockaddrInet6:
		b.Addr = netip.AddrPortFrom(netip.AddrFrom16(name.Addr).Unmap(), uint16(name.Port))
		b.DualStack = option(unix.IPPROTO_IPV6, unix.IPV6_V6ONLY) == 0
	}
	cookie, _ := namespaceCookie(fd) // zero is no namespace's
	device := option(unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX)

	var fault string
	switch {
	case option(unix.SOL_SOCKET, unix.SO_TYPE) != unix.SOCK_DGRAM || option(unix.SOL_SOCKET, unix.SO_PROTOCOL) != unix.IPPROTO_UDP:
		fault = "is not a UDP socket"
	case b.Addr.Port() == 0:
		fault = "is not bound"
	case cookie != namespace:
		fault = "is in another network namespace"
	case device != 0 && device != ifindex:
		fault = "is bound to another interface"
	case option(unix.SOL_SOCKET, unix.SO_REUSEADDR) != 0 || option(unix.SOL_SOCKET, unix.SO_REUSEPORT) != 0:
		fault = "may share its port (SO_REUSEADDR or SO_REUSEPORT)"
	default:
		return b, nil
	}
	return bpf.Binding{}, refuse(ErrDenied, "the socket that should prove the port %s", fault)
}
