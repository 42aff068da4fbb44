package tcp

import (
	"cmp"
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/container"
)

const (
	readable = unix.EPOLLIN
	writable = unix.EPOLLOUT
	broken   = unix.EPOLLERR | unix.EPOLLHUP | unix.EPOLLRDHUP
)

// socket never blocks. Its owner hears once of each change of its state.
type socket struct {
	t  *Transport
	fd int
	// serial tells its events from those of an earlier socket with the same fd.
	serial int32
	owner  owner
	timer  container.Timer[*socket]
	// stranger links it while it belongs to no session.
	stranger container.Link[socket]
}

type owner interface {
	ready(events uint32)
	// expired follows the socket's timer.
	expired()
}

// adopt makes fd a socket, or closes it.
func (t *Transport) adopt(fd int, o owner) (*socket, error) {
	t.serial++
	s := &socket{t: t, fd: fd, serial: t.serial, owner: o}
	err := t.openEpoll()
	if err == nil {
		err = unix.EpollCtl(t.epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: readable | writable | broken | unix.EPOLLET, Fd: int32(fd), Pad: s.serial})
	}
	if err != nil {
		_ = unix.Close(fd)
		t.closeIdleEpoll()
		return nil, err
	}
	s.timer.Item, t.sockets[int32(fd)], t.expecting = s, s, true
	s.set(unix.SOL_TCP, unix.TCP_NODELAY, 1)
	return s, nil
}

func (t *Transport) openEpoll() error {
	if t.epoll >= 0 {
		return nil
	}
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return err
	}
	if err = t.cfg.Poller.Add(epoll); err != nil {
		return errors.Join(err, unix.Close(epoll))
	}
	t.epoll = epoll
	return nil
}

func (t *Transport) closeIdleEpoll() {
	if t.epoll >= 0 && len(t.sockets) == 0 {
		t.cfg.Poller.Remove(t.epoll)
		_ = unix.Close(t.epoll)
		t.epoll = -1
	}
}

func (t *Transport) inNamespace(f func() error) error {
	if t.namespace == nil {
		return f()
	}
	return t.namespace.Do(f)
}

// newSocket opens one for addresses like ip, which keeps to device unless that is empty.
func (t *Transport) newSocket(ip netip.Addr, device string, prepare func(fd int) error, o owner) (*socket, error) {
	fd, family := -1, unix.AF_INET6
	if ip.Is4() {
		family = unix.AF_INET
	}
	err := t.inNamespace(func() (err error) {
		fd, err = unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return err
	})
	if err != nil {
		return nil, err
	}
	if device = cmp.Or(ip.Zone(), device); device != "" {
		err = unix.BindToDevice(fd, device)
	}
	if err == nil {
		err = prepare(fd)
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	return t.adopt(fd, o)
}

// connect starts a connection, from the address from unless that is invalid or a wildcard.
func (t *Transport) connect(from netip.Addr, device string, to netip.AddrPort, o owner) (*socket, error) {
	return t.newSocket(to.Addr(), device, func(fd int) (err error) {
		if from = from.Unmap(); from.IsValid() && !from.IsUnspecified() {
			err = unix.Bind(fd, sockaddr(netip.AddrPortFrom(from, 0)))
		}
		if err == nil {
			err = unix.Connect(fd, sockaddr(to))
		}
		if errors.Is(err, unix.EINPROGRESS) {
			return nil
		}
		return err
	}, o)
}

func sockaddr(a netip.AddrPort) unix.Sockaddr {
	if a.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	return &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port())}
}

func addrPort(a unix.Sockaddr) netip.AddrPort {
	switch a := a.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(a.Addr), uint16(a.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(a.Addr).Unmap(), uint16(a.Port))
	}
	return netip.AddrPort{}
}

func (s *socket) local() netip.AddrPort {
	a, _ := unix.Getsockname(s.fd) // fails only for want of kernel memory
	return addrPort(a)
}

// set is for the options that only tune.
func (s *socket) set(level, name, value int) { _ = unix.SetsockoptInt(s.fd, level, name, value) }

// failure is why the socket is broken.
func (s *socket) failure() unix.Errno {
	errno, _ := unix.GetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_ERROR) // or else it was closed in order
	return cmp.Or(unix.Errno(errno), unix.ECONNRESET)
}

// fill reads into b from have on, and returns how much of it has now come.
func (s *socket) fill(b []byte, have int) int {
	n, _ := unix.Read(s.fd, b[have:]) // An error also shows in the events.
	return have + max(n, 0)
}

// greet sends the first bytes, for which there is always room.
func (s *socket) greet(b []byte) {
	_, _ = unix.SendmsgN(s.fd, b, nil, nil, unix.MSG_NOSIGNAL) // An error also shows in the events.
}

func (s *socket) expireAfter(wait time.Duration) { s.t.timers.Set(&s.timer, s.t.now.Add(wait)) }

// reset is close without the delivery of what was written.
func (s *socket) reset() {
	_ = unix.SetsockoptLinger(s.fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}) // only spares the kernel work
	s.close()
}

func (s *socket) close() {
	s.stranger.Remove()
	s.t.timers.Stop(&s.timer)
	delete(s.t.sockets, int32(s.fd))
	// A child between fork and exec would keep it in the epoll.
	_ = unix.EpollCtl(s.t.epoll, unix.EPOLL_CTL_DEL, s.fd, nil)
	_ = unix.Close(s.fd)
	s.t.closeIdleEpoll()
}
