package agent

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// followPause gathers a burst of changes into one refresh.
const followPause = 10 * time.Millisecond

// changes tells that some link or address has changed. What changed is read
// afresh, so a notice that the kernel had no room for does no harm.
type changes struct{ socket *os.File }

func subscribe() (*changes, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("follow the interface: %w", err)
	}
	c := &changes{os.NewFile(uintptr(fd), "netlink")}
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Groups: unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR}); err != nil {
		c.close()
		return nil, fmt.Errorf("follow the interface: %w", err)
	}
	return c, nil
}

func (c *changes) close() { c.socket.Close() }

// wait returns true after a change, and false once closed.
func (c *changes) wait() bool {
	var notice [1]byte
	_ = c.socket.SetReadDeadline(time.Time{}) // if it is closed, Read says so
	for first := true; ; first = false {
		_, err := c.socket.Read(notice[:])
		if err != nil && !errors.Is(err, unix.ENOBUFS) {
			return errors.Is(err, os.ErrDeadlineExceeded)
		}
		if first {
			_ = c.socket.SetReadDeadline(time.Now().Add(followPause))
		}
	}
}

func (a *Agent) follow() {
	for a.changes.wait() {
		a.mu.Lock()
		before := a.device
		a.mu.Unlock()
		// With a table that may be stale, the program could take others' packets.
		if err := a.namespace.Do(a.refresh); err != nil {
			a.end(err)
			return
		}
		a.mu.Lock()
		better := a.device.Queues > before.Queues || a.device.Up && !before.Up
		a.mu.Unlock()
		if better {
			a.wakeWatchers()
		}
	}
}

// refresh brings the program's tables and the leases up to date with the kernel's.
func (a *Agent) refresh() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	link, err := netlink.LinkByIndex(a.ifindex)
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		return fmt.Errorf("the interface %s is gone", a.device.Name)
	}
	if err != nil {
		return fmt.Errorf("inspect %s: %w", a.device.Name, err)
	}
	a.device = describe(link)
	for l := range a.leases {
		if steerableFrame(l.shape) < steerableFrame(shapeFor(a.device)) {
			a.revoke(l) // its next claim gets larger buffers
		}
	}
	addrs, err := hostAddresses(a.ifindex)
	if err != nil {
		return err
	}
	return a.program.SetHost(a.device.MAC, addrs)
}

// hostAddresses lists the addresses at which the host takes packets from the
// interface, that interface's own first.
func hostAddresses(ifindex int) ([]netip.Addr, error) {
	all, err := consistently(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	// An interrupted list can only lack addresses, and the change brings another refresh.
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return nil, fmt.Errorf("list the host's addresses: %w", err)
	}
	var own, others []netip.Addr
	for _, a := range all {
		addr, ok := netip.AddrFromSlice(a.IP)
		switch addr = addr.Unmap(); {
		case !ok || addr.IsLoopback() || addr.IsMulticast() || a.Flags&unix.IFA_F_TENTATIVE != 0:
		case a.LinkIndex == ifindex:
			own = append(own, addr)
		case !addr.IsLinkLocalUnicast():
			others = append(others, addr)
		}
	}
	return append(own, others...), nil
}
