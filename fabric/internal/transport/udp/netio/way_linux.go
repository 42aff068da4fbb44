package netio

import (
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

// ends is what a route was asked for. It never changes.
type ends struct {
	remote netip.AddrPort // without a zone
	local  netip.AddrPort // with an invalid IP if the tables choose
	// bound is whether the socket can send from local alone.
	bound bool
	// scope is the only interface to use, or zero.
	scope int
}

// A way is what the kernel's tables say about a pair of ends.
type way struct {
	// errno is why there is no route.
	errno unix.Errno
	fibEntry
	iface iface
	// next is the next hop's entry. Only the follower fills it in, because
	// asking may wait for a lock that the whole kernel shares.
	next neighbour
}

func (w *way) hop(e ends) hop {
	if w.gateway.IsValid() {
		return hop{w.index, w.gateway}
	}
	return hop{w.index, e.remote.Addr()}
}

// way looks up all but the next hop's entry.
func (t *tables) way(e ends, h *host) way {
	from := e.local
	if from.Addr().IsValid() && !t.ours(from, h) {
		if e.bound {
			return way{errno: unix.EADDRNOTAVAIL}
		}
		// The address is gone, and a peer knows its session from any other.
		from = netip.AddrPortFrom(netip.Addr{}, from.Port())
	}
	entry, err := t.route(from, e.remote, e.scope)
	if err == nil && !entry.source.IsValid() {
		err = unix.EADDRNOTAVAIL
	}
	if err != nil {
		w := way{errno: unix.EIO}
		errors.As(err, &w.errno)
		return w
	}
	w := way{fibEntry: entry, iface: h.interfaces[entry.index]}
	if w.mtu == 0 || w.mtu > w.iface.mtu {
		w.mtu = w.iface.mtu
	}
	return w
}

// ours is whether we may send from addr. A whole prefix can be local, as 127/8 is.
func (t *tables) ours(addr netip.AddrPort, h *host) bool {
	if _, ok := h.addresses[addr.Addr()]; ok {
		return true
	}
	entry, err := t.route(netip.AddrPort{}, addr, 0)
	return err == nil && entry.kind == unix.RTN_LOCAL
}

// noRoute explains why the tables offer no way to e's remote, or is nil.
func (w *way) noRoute(e ends) error {
	to := e.remote.Addr()
	switch {
	case w.errno == 0 && w.kind != unix.RTN_UNICAST && w.kind != unix.RTN_LOCAL:
		return transport.Faultf(transport.ErrInvalid, "%v is not the address of one host", to).Try("name the peer's own address")
	case w.errno == 0:
		return nil
	case w.errno == unix.EADDRNOTAVAIL && e.bound:
		return transport.Faultf(transport.ErrUnreachable, "%v is no longer an address of this host", e.local.Addr()).
			Try("restore it, or listen on \":PORT\" to follow changes of address")
	case w.errno == unix.EADDRNOTAVAIL:
		return transport.Faultf(transport.ErrUnreachable, "this host has no address to reach %v from", to).Try("check `ip addr`")
	case w.errno == unix.EINVAL && e.local.Addr().IsLoopback():
		return transport.Faultf(transport.ErrUnreachable, "%v cannot be reached from the loopback address %v", to, e.local.Addr()).
			Try("listen on \":PORT\", or on an address of the network")
	}
	return transport.Faultf(transport.ErrUnreachable, "no route to %v", to).Try("check the address, and `ip route get %v`", to)
}
