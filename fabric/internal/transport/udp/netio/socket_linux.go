package netio

import (
	"encoding/binary"
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

// socketBuffer is what we ask for in each direction. Without CAP_NET_ADMIN the
// kernel grants at most net.core.rmem_max and wmem_max.
const socketBuffer = 8 << 20

var native = binary.NativeEndian

// socket is the kernel's UDP socket. It reserves the port, and carries whatever
// AF_XDP does not.
type socket struct {
	fd     int
	family int
	// bound has an unspecified IP if the socket takes every address.
	bound netip.AddrPort
	// capacity is how many bytes of payload the receive buffer holds.
	capacity int
	// gso is whether the kernel has segmentation offload for UDP.
	gso bool
	// copies is whether it can be asked for a copy of a datagram as it left.
	copies bool
	// errors is set while the error queue may hold something.
	errors  bool
	drops   *dropCounts
	out     outbox
	in      inbox
	reports errorQueue
}

// openSocket binds listen, which has no zone, and on device alone unless that is zero.
func openSocket(listen netip.AddrPort, device int, drops *dropCounts) (*socket, error) {
	s := &socket{drops: drops}
	if err := s.open(listen, device); err != nil {
		return nil, err
	}
	s.out.init()
	s.in.init()
	s.reports.init()
	return s, nil
}

// rebind moves the socket to another device. Only a privileged process may change
// that of a socket, so a new one takes the place of the old, under the same number.
func (s *socket) rebind(device int) error {
	fresh := new(socket)
	if err := fresh.open(s.bound, device); err != nil {
		return err
	}
	return errors.Join(unix.Dup3(fresh.fd, s.fd, unix.O_CLOEXEC), fresh.close())
}

func (s *socket) open(listen netip.AddrPort, device int) error {
	ip := listen.Addr()
	s.family = unix.AF_INET6
	if ip.Is4() {
		s.family = unix.AF_INET
	}
	const kind = unix.SOCK_DGRAM | unix.SOCK_NONBLOCK | unix.SOCK_CLOEXEC
	var err error
	s.fd, err = unix.Socket(s.family, kind, 0)
	if !ip.IsValid() {
		ip = netip.IPv6Unspecified()
		if errors.Is(err, unix.EAFNOSUPPORT) {
			ip, s.family = netip.IPv4Unspecified(), unix.AF_INET
			s.fd, err = unix.Socket(s.family, kind, 0)
		}
	}
	if err != nil {
		return transport.SystemFault("open a UDP socket", err)
	}
	s.bound = netip.AddrPortFrom(ip, listen.Port())
	if err = s.configure(device); err == nil {
		err = s.bind(device)
	}
	if err != nil {
		_ = s.close()
	}
	return err
}

func (s *socket) configure(device int) error {
	type option struct{ level, name, value int }
	// The IPv4 options also govern the IPv4 traffic of an IPv6 socket.
	options := []option{
		{unix.SOL_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_PROBE},
		{unix.SOL_IP, unix.IP_RECVERR, 1},
	}
	if s.family == unix.AF_INET6 {
		options = append(options,
			option{unix.SOL_IPV6, unix.IPV6_V6ONLY, 0},
			option{unix.SOL_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_PROBE},
			option{unix.SOL_IPV6, unix.IPV6_DONTFRAG, 1},
			option{unix.SOL_IPV6, unix.IPV6_RECVERR, 1})
	}
	// An arrival's interface, like that of a keepalive's copy, comes with its addresses.
	if s.family == unix.AF_INET6 {
		options = append(options, option{unix.SOL_IPV6, unix.IPV6_RECVPKTINFO, 1})
	} else {
		options = append(options, option{unix.SOL_IP, unix.IP_PKTINFO, 1})
	}
	if device != 0 {
		options = append(options, option{unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, device})
	}
	for _, o := range options {
		if err := unix.SetsockoptInt(s.fd, o.level, o.name, o.value); err != nil {
			return transport.SystemFault("set up a UDP socket", err)
		}
	}

	// The rest only makes it faster.
	s.copies = unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_TIMESTAMPING, unix.SOF_TIMESTAMPING_OPT_CMSG) == nil
	s.gso = unix.SetsockoptInt(s.fd, unix.SOL_UDP, unix.UDP_SEGMENT, 0) == nil
	_ = unix.SetsockoptInt(s.fd, unix.SOL_UDP, unix.UDP_GRO, 1)
	for forced, plain := range map[int]int{unix.SO_RCVBUFFORCE: unix.SO_RCVBUF, unix.SO_SNDBUFFORCE: unix.SO_SNDBUF} {
		if unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, forced, socketBuffer) != nil {
			_ = unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, plain, socketBuffer)
		}
	}
	granted, err := unix.GetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_RCVBUF)
	if err != nil {
		return transport.SystemFault("size a UDP socket", err)
	}
	s.capacity = granted / 2 // the kernel doubles the request, for its own overhead
	return nil
}

func (s *socket) bind(device int) error {
	ip, port := s.bound.Addr(), int(s.bound.Port())
	var addr unix.Sockaddr = &unix.SockaddrInet6{Addr: ip.As16(), Port: port, ZoneId: uint32(device)}
	if s.family == unix.AF_INET {
		addr = &unix.SockaddrInet4{Addr: ip.As4(), Port: port}
	}
	switch err := unix.Bind(s.fd, addr); {
	case errors.Is(err, unix.EADDRINUSE) && port == 0:
		return transport.Faultf(unix.EADDRINUSE, "no UDP port is free").Try("close some sockets, or widen net.ipv4.ip_local_port_range")
	case errors.Is(err, unix.EADDRINUSE):
		return transport.Faultf(unix.EADDRINUSE, "UDP port %d is already in use", port).
			Try("listen on another port, or stop its owner, which `ss -ulpn sport = :%d` names", port)
	case errors.Is(err, unix.EADDRNOTAVAIL):
		return notOurAddress(ip)
	case errors.Is(err, unix.EACCES):
		return transport.Faultf(unix.EACCES, "UDP port %d is reserved for privileged processes", port).
			Try("listen on a port from 1024 up, or grant CAP_NET_BIND_SERVICE")
	case err != nil:
		return transport.SystemFault("bind "+s.bound.String(), err)
	}
	addr, err := unix.Getsockname(s.fd)
	switch addr := addr.(type) {
	case *unix.SockaddrInet4:
		port = addr.Port
	case *unix.SockaddrInet6:
		port = addr.Port
	default:
		return transport.SystemFault("read a socket's address", err)
	}
	s.bound = netip.AddrPortFrom(ip, uint16(port))
	return nil
}

func (s *socket) wildcard() bool { return s.bound.Addr().IsUnspecified() }

// reaches is whether the socket has the address family of ip.
func (s *socket) reaches(ip netip.Addr) bool {
	return s.bound.Addr().Is4() == ip.Is4() || s.family == unix.AF_INET6 && s.wildcard()
}

func (s *socket) close() error {
	fd := s.fd
	s.fd = -1 // so that a late send fails, and cannot reach another file
	return unix.Close(fd)
}

func notOurAddress(ip netip.Addr) error {
	return transport.Faultf(transport.ErrInvalid, "%v is not an address of this host", ip).
		Try("listen on one that `ip addr` shows, or on \":PORT\" for all")
}
