package tcp

import (
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

// maxStrangers bounds the connections that belong to no session.
const maxStrangers = 256

// listen opens one listener, or if Listen names an address one for that and one for each rail.
func (t *Transport) listen() error {
	ip, device := t.cfg.Listen.Addr().Unmap(), t.cfg.Device
	if len(t.rails) > 0 {
		device = ""
	}
	addrs := []netip.Addr{ip}
	for _, r := range t.rails {
		if ip.IsValid() && !ip.IsUnspecified() && r.prefix.Addr() != ip {
			addrs = append(addrs, r.prefix.Addr())
		}
	}
	for _, ip := range addrs {
		if err := t.listenAt(ip, device); err != nil {
			for _, s := range t.listeners {
				s.close()
			}
			t.listeners = nil
			return listenFault(netip.AddrPortFrom(ip, t.port), err)
		}
	}
	return nil
}

func (t *Transport) listenAt(ip netip.Addr, device string) error {
	if !ip.IsValid() {
		if err := t.listenAt(netip.IPv6Unspecified(), device); !errors.Is(err, unix.EAFNOSUPPORT) {
			return err
		}
		ip = netip.IPv4Unspecified()
	}
	l := new(listener)
	s, err := t.newSocket(ip, device, func(fd int) error {
		_ = unix.SetsockoptInt(fd, unix.SOL_IPV6, unix.IPV6_V6ONLY, 0) // fails for IPv4
		err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
		if err == nil {
			err = unix.Bind(fd, sockaddr(netip.AddrPortFrom(ip, t.port)))
		}
		if err == nil {
			err = unix.Listen(fd, unix.SOMAXCONN)
		}
		return err
	}, l)
	if err == nil {
		l.socket, t.listeners, t.port = s, append(t.listeners, s), s.local().Port()
	}
	return err
}

func listenFault(at netip.AddrPort, err error) error {
	switch {
	case errors.Is(err, unix.EADDRINUSE):
		return transport.Faultf(err, "TCP port %d is already in use", at.Port()).
			Try("listen on another port, or stop its owner, which `ss -tlpn sport = :%d` names", at.Port())
	case errors.Is(err, unix.EACCES):
		return transport.Faultf(err, "TCP port %d is reserved for privileged processes", at.Port()).
			Try("listen on a port from 1024 up, or grant CAP_NET_BIND_SERVICE")
	case errors.Is(err, unix.EADDRNOTAVAIL):
		return invalid("%v is not an address of this host", at.Addr()).Try(`listen on ":PORT", or on one that "ip -brief address" lists`)
	}
	return transport.SystemFault("listen for TCP", err)
}

type listener struct{ *socket }

func (l *listener) expired() { l.ready(readable) }

func (l *listener) ready(uint32) {
	for range maxTurns {
		fd, remote, err := unix.Accept4(l.fd, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
		if errors.Is(err, unix.EAGAIN) {
			return
		}
		if err != nil {
			break
		}
		s := &stranger{remote: addrPort(remote)}
		if s.socket, err = l.t.adopt(fd, s); err == nil {
			s.awaitSession()
			s.ready(readable)
		}
	}
	l.expireAfter(time.Millisecond) // No event tells of those that still wait.
}

// awaitSession has s expire after one PeerTimeout, or when too many others have followed it.
func (s *socket) awaitSession() {
	t := s.t
	if t.strangers.Len() == maxStrangers {
		t.strangers.First().owner.expired()
	}
	t.strangers.Push(&s.stranger, s)
	s.expireAfter(t.cfg.PeerTimeout)
}

// joinSession undoes awaitSession.
func (s *socket) joinSession() {
	s.stranger.Remove()
	s.t.timers.Stop(&s.timer)
}

// stranger is a connection whose hello has yet to come.
type stranger struct {
	*socket
	remote netip.AddrPort
	hello  hello
	have   int
	// refused says that its session has been told that there is no room.
	refused bool
}

func (s *stranger) expired() {
	s.t.drops["tcp_stranger"]++
	s.reset()
}

func (s *stranger) ready(events uint32) {
	t, h := s.t, &s.hello
	if s.refused {
		if events&broken != 0 {
			s.reset()
		}
		return
	}
	s.have = s.fill(h[:], s.have)
	switch b := t.offers[h.session()]; {
	case s.have < helloSize && events&broken == 0:
	case s.have < helloSize:
		s.expired()
	case h.purpose() == forPackets && t.takesSessions:
		t.tunnel.accept(s.socket, s.remote)
	case h.purpose() != forChunks || b == nil || !b.key.signed(h[:], nil) || !b.takeNumber(h.number()):
		s.expired()
	case t.subflows.Len() >= t.maxSubflows || len(b.subflows) == maxSessionSubflows:
		s.refused = true // The dialer closes it. A reset would come first, and pass for a firewall's.
		b.note(reason{kind: tooMany})
		b.tellRetired(h.number(), reason{kind: tooMany}, false)
	default:
		s.joinSession()
		b.accept(s.socket, h)
	}
}
