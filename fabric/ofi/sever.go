//go:build ofi && linux && cgo

package ofi

import (
	"encoding/binary"
	"net/netip"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/internal/mono"
)

// A provider that runs over TCP checks a write's key once, as it begins to
// arrive. If the writer falls silent half way and later comes back, the rest
// lands in memory that was released meanwhile. Only the end of the connection
// prevents that, and sockets has no call for it. So when a silent peer is given
// up, the provider's silent connections are shut down beneath it. Keepalives
// keep those of living peers from being silent.
//
// A killed writer's kernel goes on sending, over a connection that cannot be told
// from its neighbours'. So its link outlives it until that write has arrived, or
// its connection counts as silent. rxm needs neither wait nor search for this.

// draining is asked of a link that has failed, and tells whether it must stay open.
func (l *link) draining() bool {
	d := l.d
	if l.drainUntil == 0 && len(l.grants) > 0 && d.profile.overIP && !d.layered {
		l.drainUntil = mono.Now().Add(d.cfg.PeerTimeout * 6 / 10)
		for r := range l.grants {
			l.Revoke(r) // so that no further write begins
		}
	}
	return d.now < l.drainUntil && !l.peerDone.Load()
}

func (d *device) silent(a *address) bool { return d.now.Sub(a.heard) > d.cfg.PeerTimeout/2 }

// severSilent looks at every descriptor of the process, so it does that once a Poll at most.
func (d *device) severSilent() {
	if d.severedAt == d.now {
		return
	}
	d.severedAt = d.now
	lost := map[netip.AddrPort]bool{}
	for _, a := range d.addresses {
		lost[a.socket] = d.silent(a)
	}
	entries, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		d.log.Error("cannot find the provider's connections to a lost peer", "error", err)
	}
	for _, entry := range entries {
		number, _ := strconv.Atoi(entry.Name())
		if _, _, ok := silentEnds(number, d.cfg.PeerTimeout/2); !ok {
			continue
		}
		// The number may pass to another socket at any time, but a copy stays the same one.
		fd, err := unix.FcntlInt(uintptr(number), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			continue
		}
		if local, remote, ok := silentEnds(fd, d.cfg.PeerTimeout/2); ok && (lost[remote] || d.listensAt(local)) {
			_ = unix.Shutdown(fd, unix.SHUT_RDWR) // fails only if it has ended already
		}
		unix.Close(fd)
	}
}

// listensAt tells whether the provider accepts connections at an address.
func (d *device) listensAt(local netip.AddrPort) bool {
	return local.Port() == portOf(d.provider.name) && (d.bound.IsUnspecified() || d.bound.WithZone("") == local.Addr())
}

func portOf(sockaddr []byte) uint16 { return binary.BigEndian.Uint16(sockaddr[2:]) }

// silentEnds returns the ends of fd, if that is a TCP connection on which nothing has come for so long.
func silentEnds(fd int, silence time.Duration) (local, remote netip.AddrPort, ok bool) {
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil || time.Duration(info.Last_data_recv)*time.Millisecond < silence {
		return local, remote, false
	}
	local, remote = addrPort(unix.Getsockname(fd)), addrPort(unix.Getpeername(fd))
	return local, remote, remote.IsValid()
}

func addrPort(sa unix.Sockaddr, _ error) netip.AddrPort {
	switch sa := sa.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(sa.Addr).Unmap(), uint16(sa.Port))
	}
	return netip.AddrPort{}
}
