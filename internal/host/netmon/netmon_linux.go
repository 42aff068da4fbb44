package netmon

import (
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// The pause after a signal doubles while changes keep coming, so that a host
// whose tables never settle keeps its processor. IPsec's notices have no pause, as
// traffic passes in clear until they are heard.
const (
	minPause = 10 * time.Millisecond
	maxPause = 160 * time.Millisecond
)

// Monitor follows some netlink multicast groups. It costs nothing while they are quiet.
type Monitor struct {
	// C gets a value after every change; changes that come together share one.
	// The first after a quiet time is told at once. C is never closed.
	C <-chan struct{}

	socket *os.File
}

// Links follows the links and their addresses, and any further RTNLGRP groups.
func Links(more ...int) (*Monitor, error) {
	return Open(unix.NETLINK_ROUTE, append([]int{unix.RTNLGRP_LINK, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR}, more...)...)
}

// Open follows groups, given by number, of a netlink protocol in the calling
// thread's network namespace. Open it before reading the tables, and nothing is missed.
func Open(protocol int, groups ...int) (*Monitor, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, protocol)
	if err != nil {
		return nil, fmt.Errorf("open a netlink socket: %w", err)
	}
	err = unix.Bind(fd, &unix.SockaddrNetlink{})
	for _, group := range groups {
		if err == nil {
			err = unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_ADD_MEMBERSHIP, group)
		}
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("subscribe to netlink notices: %w", err)
	}
	c := make(chan struct{}, 1)
	m := &Monitor{C: c, socket: os.NewFile(uintptr(fd), "netlink")}
	go m.run(c, protocol != unix.NETLINK_XFRM)
	return m, nil
}

func (m *Monitor) run(c chan<- struct{}, pauses bool) {
	raw, err := m.socket.SyscallConn()
	if err != nil {
		return // closed already
	}
	pause := minPause
	changed := func(fd uintptr) bool {
		if drain(int(fd)) {
			return true
		}
		pause = minPause
		return false
	}
	for raw.Read(changed) == nil {
		select {
		case c <- struct{}{}:
		default:
		}
		if pauses {
			time.Sleep(pause)
			pause = min(2*pause, maxPause)
		}
	}
}

// drain discards the waiting notices, and reports whether there were any. An
// error counts as one: ENOBUFS stands for those that were lost.
func drain(fd int) bool {
	const most = 4096 // more than the socket holds, unless they come as fast as they go
	var notice [1]byte
	for n := range most {
		if _, err := unix.Read(fd, notice[:]); errors.Is(err, unix.EAGAIN) {
			return n > 0
		}
	}
	return true
}

// Close stops the Monitor. It may be called again, and on nil.
func (m *Monitor) Close() {
	if m != nil {
		_ = m.socket.Close() // nothing was written
	}
}
