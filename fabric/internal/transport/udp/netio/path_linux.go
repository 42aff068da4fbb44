package netio

import (
	"cmp"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/fabric/internal/transport"
)

const (
	// minMTU is assumed while the interface is not known.
	minMTU = 1280
	// loopbackIndex is the same in every network namespace.
	loopbackIndex = 1
)

// resolve derives the Path, and the session's entry in the table, from the lease,
// the host's interfaces and the port's claims.
func (r *route) resolve() {
	p, path, to := r.port, &r.path, r.remote.Addr()
	if _, ours := p.host.addresses[to]; r.copiedAt == 0 && (ours || to.IsLoopback()) {
		r.egress = loopbackIndex
	}
	// The sizes outlast an interface, so that an outage does not look like a small MTU.
	i := p.host.interfaces[r.egress]
	if i.index != 0 {
		path.Device, path.SameHost, path.MaxKernel = i.name, i.loopback(), min(i.mtu-overhead(to), maxDatagram)
	}
	path.MaxKernel = cmp.Or(path.MaxKernel, minMTU-overhead(to))

	var out, in *device
	var send, receive Obstacle
	if send, path.Err = r.flowObstacle(i); send.Reason != NoObstacle {
		receive = send
	} else {
		out, send = r.deviceFor(r.egress, true)
		in, receive = r.deviceFor(cmp.Or(r.ingress, r.egress), false)
	}
	send, receive = cmp.Or(send, r.leaseObstacle()), cmp.Or(receive, r.leaseObstacle())
	if receive.Reason == NoObstacle && r.entry == nil {
		if r.entry = p.table.Add(r.id, r.Entry()); r.entry == nil {
			receive = Obstacle{TableFull, "the XDP program's session table has no room for this peer; close some peers, or spread them over more endpoints"}
		} else {
			r.own = nil
		}
	}

	path.Obstacle, path.Inbound = send, receive
	path.XDP, path.Receives = send.Reason == NoObstacle, receive.Reason == NoObstacle
	path.Leasable = path.XDP || path.Receives || send.Pending() || receive.Pending()
	r.device, path.ZeroCopy, path.MaxFrame = nil, false, path.MaxKernel
	if path.XDP {
		r.device, path.ZeroCopy, path.MaxFrame = out, out.zeroCopy, min(path.MaxKernel, out.mtu()-overhead(to))
	} else if !send.Pending() && path.Err == nil && p.queues != nil {
		p.logFallback(path.Device, send.Why)
	}
	if path.Receives {
		r.enter(in, out == in && path.XDP)
	} else if r.entry != nil {
		r.own, r.entry = r.entry.Remove(), nil // or idle sessions would fill the table
	}
}

// enter lets in's program take the session's packets, and answer them if replies leave by it too.
func (r *route) enter(in *device, symmetric bool) {
	t := &r.template
	r.entry.Lease(bpf.Flow{
		Remote: r.remote, Local: r.local, Ifindex: in.index, MAC: in.iface.mac,
		Answers: r.serves && symmetric, NextHop: t.nextHop(), HopLimit: t.hopLimit(), IPStart: [4]byte(t.bytes[ethernetSize:]),
	}, epoch()+int64(r.until))
	r.path.Inbound, r.path.RingOnly = in.inbound(), in.sender == nil
}

// flowObstacle is what keeps both directions off AF_XDP, whatever the claims. i is the egress.
func (r *route) flowObstacle(i iface) (Obstacle, error) {
	var err error
	reason := NoRoute
	switch {
	case r.refusal == unix.EPERM:
		reason, err = Firewall, transport.Faultf(transport.ErrUnreachable, "this host's firewall, or an IPsec policy, drops packets to %v", r.remote).
			Try("let them out; see `nft list ruleset` and `ip xfrm policy`")
	case r.refusal != 0 || r.copiedAt != 0 && i.index != 0 && !i.up():
		err = r.noRoute()
	case i.up() && !i.carrier():
		reason, err = NoCarrier, transport.Faultf(transport.ErrUnreachable, "interface %q has no carrier", i.name).Try("check its cable, or its other end")
	case r.port.queues == nil:
		return Obstacle{Declined, r.port.noQueues}, nil
	case r.path.SameHost:
		return Obstacle{SameHost, "the peer is on this host, and AF_XDP works only between hosts"}, nil
	default:
		return Obstacle{}, nil
	}
	return Obstacle{reason, err.Error()}, err
}

// noRoute explains why the kernel has no way to the remote address.
func (r *route) noRoute() error {
	p, to, bound := r.port, r.remote.Addr(), r.port.socket.bound.Addr()
	unreachable := func(format string, args ...any) *transport.Fault {
		return transport.Faultf(transport.ErrUnreachable, format, args...)
	}
	_, listed := p.host.addresses[bound]
	last, down := p.host.interfaces[r.egress], p.host.anyDown()
	switch {
	case p.only != 0 && p.host.interfaces[p.only].index == 0:
		return unreachable("interface %q is gone", p.onlyName).Try("make it again, with its address")
	case last.index != 0 && !last.up():
		return unreachable("interface %q, which leads to %v, is down", last.name, to).Try("run `ip link set %s up`", last.name)
	case bound.IsLoopback():
		return unreachable("%v cannot be reached from the loopback address %v", to, bound).Try("listen on \":PORT\", or on an address of the network")
	case !listed && !p.socket.wildcard():
		return unreachable("%v is no longer an address of this host", bound).Try("restore it, or listen on \":PORT\" to follow changes of address")
	case down.index != 0:
		return unreachable("no route to %v, and interface %q is down", to, down.name).Try("check `ip link`, and `ip route get %v`", to)
	case r.refusal == unix.EADDRNOTAVAIL:
		return unreachable("this host has no address to reach %v from", to).Try("check `ip addr`")
	}
	return unreachable("no route to %v", to).Try("check the address, and `ip route get %v`", to)
}

// deviceFor returns an interface's sockets, or why they cannot serve the flow in one direction.
func (r *route) deviceFor(index int, sending bool) (*device, Obstacle) {
	p := r.port
	i, cl := p.host.interfaces[index], (*p.claims)[index]
	switch {
	case !i.up():
		return nil, Obstacle{NotReady, "the kernel has not shown yet by which interface the peer is reached"}
	case i.unfit() != "":
		return nil, Obstacle{Unfit, i.unfit()}
	case !cl.answers(r.opened):
		p.queues.want(index, r.opened)
		return nil, Obstacle{NotReady, "the AF_XDP sockets or the ring are not ready yet"}
	case cl.err != nil:
		return nil, Obstacle{NoQueue, cl.err.Error()}
	case sending && cl.device.sender == nil:
		return nil, Obstacle{NoQueue, cl.device.lease.Shortfall.Error()}
	}
	d, local := cl.device, netip.AddrPortFrom(cmp.Or(r.local, r.sentFrom.Addr(), r.source), p.socket.bound.Port())
	if !local.IsValid() {
		return d, Obstacle{} // there is no lease before an answer shows it
	}
	send, receive := d.lease.Forbids(local, netip.AddrPortFrom(r.remote.Addr().WithZone(""), r.remote.Port()))
	switch {
	case sending && send != nil:
		return nil, Obstacle{Forbidden, send.Error()}
	case !sending && receive != nil:
		return nil, Obstacle{Forbidden, receive.Error()}
	case sending && d.sendErr != nil:
		return nil, Obstacle{SendFailed, fmt.Sprintf("%q refuses what AF_XDP sends: %v", i.name, d.sendErr)}
	}
	return d, Obstacle{}
}

// leaseObstacle is why the kernel has granted no lease, if it has not.
func (r *route) leaseObstacle() Obstacle {
	switch {
	case r.altered == Wrapped:
		return Obstacle{Wrapped, "the kernel adds a tunnel's headers or IP options to this flow; for AF_XDP, use a plain route"}
	case r.altered == Translated || r.unmatched == Translated:
		return Obstacle{Translated, "this host's NAT translates the flow, and AF_XDP would skip that; for AF_XDP, exempt the port from it"}
	case r.until != 0:
		return Obstacle{}
	case r.unmatched == NoCopy:
		return Obstacle{NoCopy, "the kernel does not show how this flow's packets leave: they are encrypted, or net.core.tstamp_allow_data is 0"}
	}
	return Obstacle{NoLease, "AF_XDP needs a keepalive answered within the last second, and the session is new, idle or unanswered"}
}
