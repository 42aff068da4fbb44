package netio

import (
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
)

// minMTU is assumed for an interface that is too new for us to know.
const minMTU = 1280

// route implements Route. The follower reads ends; the rest is under the endpoint's lock.
type route struct {
	ends
	port   *port
	open   container.Link[route] // among the port's routes, until Close
	opened mono.Time
	way    way
	path   Path

	target target
	// device is nil unless frames go by AF_XDP.
	device   *device
	template template

	// lent is what Buffer last returned, with a frame's headers.
	lent []byte
	via  Via
}

// discarded is the route.via of a datagram that is too long to send.
const discarded = Train + 1

func (p *port) Route(remote netip.AddrPort, local netip.Addr) (Route, error) {
	e, err := p.endsOf(remote, local)
	if err != nil {
		return nil, err
	}
	r := &route{ends: e, port: p, opened: mono.Now(), way: p.tables.way(e, p.follower.host.Load())}
	if err := r.way.noRoute(e); err != nil {
		return nil, err
	}
	r.settle()
	p.routes.Push(&r.open, r)
	p.follower.follow(r, true)
	return r, nil
}

func (p *port) endsOf(remote netip.AddrPort, local netip.Addr) (ends, error) {
	to, bound := remote.Addr().Unmap(), p.socket.bound
	switch {
	case p.closed:
		return ends{}, transport.Faultf(transport.ErrClosed, "the endpoint is closed")
	case !to.IsValid() || to.IsUnspecified() || remote.Port() == 0:
		return ends{}, transport.Faultf(transport.ErrInvalid, "%v is not an address that can be dialled", remote).Try("name the peer's own address and port")
	case !p.socket.reaches(to):
		return ends{}, transport.Faultf(transport.ErrUnreachable, "%v cannot be reached from %v, which is of the other IP version", to, bound.Addr()).
			Try("listen on \":%d\" to use both", bound.Port())
	}
	scope, err := p.follower.host.Load().scope(to, p.only)
	if local = local.Unmap().WithZone(""); !p.socket.wildcard() {
		local = bound.Addr()
	} else if local.Is4() != to.Is4() || local.IsUnspecified() {
		local = netip.Addr{}
	}
	return ends{
		remote: netip.AddrPortFrom(to.WithZone(""), remote.Port()), local: netip.AddrPortFrom(local, bound.Port()),
		bound: !p.socket.wildcard(), scope: scope,
	}, err
}

func (r *route) Path() *Path { return &r.path }

func (r *route) Buffer(via Via, size int) []byte {
	if d := r.device; via == Frame && d != nil && size <= r.path.MaxFrame {
		header := r.template.size
		if r.lent = d.sender.Buffer(header + size); r.lent == nil {
			d.flush()
			if r.lent = d.sender.Buffer(header + size); r.lent == nil {
				return nil
			}
		}
		r.via = Frame
		return r.lent[header:]
	}
	switch {
	case size > maxDatagram:
		r.via = discarded
		return make([]byte, size)
	case size > r.path.MaxKernel || via == Frame && r.device != nil:
		// Sent another way, it would prove an MTU that this way does not have.
		r.via = discarded
	default:
		r.via = max(via, Single)
	}
	return r.port.socket.buffer(size)
}

func (r *route) Commit(n int) {
	switch {
	case n == 0:
	case r.via == Frame:
		frame := r.lent[:r.template.size+n]
		r.template.finish(frame)
		r.device.sender.Commit(len(frame))
		r.device.unsent = true
	case r.via == discarded:
		r.port.drops[dropTooLong]++
	default:
		r.port.socket.commit(&r.target, n, r.via == Train)
	}
}

func (r *route) Close() {
	if r.open.Linked() {
		r.open.Remove()
		r.device = nil
		r.port.follower.follow(r, false)
	}
}

// settle derives all else from the route's way and the port's claims.
func (r *route) settle() {
	p, w := r.port, &r.way
	r.target, r.device = p.socket.target(r.remote, w.source, r.scope), nil
	if err := w.noRoute(r.ends); err != nil {
		// The sizes stay, so that a short outage does not look like a small MTU.
		r.path.XDP, r.path.Pending, r.path.ZeroCopy, r.path.Why, r.path.Err = false, false, false, err.Error(), err
		return
	}
	mtu := w.mtu
	if w.iface.index == 0 {
		mtu = minMTU
	}
	payload := min(mtu-overhead(w.source), maxDatagram)
	r.path = Path{Device: w.iface.name, SameHost: w.kind == unix.RTN_LOCAL, MaxFrame: payload, MaxKernel: payload}
	if w.iface.index != 0 && !r.path.SameHost && !w.iface.carrier() {
		r.path.Err = transport.Faultf(transport.ErrUnreachable, "interface %q has no carrier", w.iface.name).Try("check its cable, or its other end")
	}
	if r.path.Why, r.path.Pending = r.obstacle(); r.path.Why != "" {
		if !r.path.Pending && p.claimer != nil {
			p.logFallback(&r.path)
		}
		return
	}
	r.device = (*p.claims)[w.index].device
	r.template = newTemplate(w.iface.mac, w.next.mac, netip.AddrPortFrom(w.source, r.local.Port()), r.remote)
	r.path.XDP, r.path.ZeroCopy = true, r.device.zeroCopy
	r.path.MaxFrame = min(payload, r.device.mtu()-overhead(w.source))
}

// obstacle says why the route cannot use AF_XDP, if so, and whether that will soon pass.
func (r *route) obstacle() (why string, pending bool) {
	p, w := r.port, &r.way
	switch {
	case p.claimer == nil:
		return p.noClaimer, false
	case r.path.SameHost:
		return "the peer is on this host, and AF_XDP works only between hosts", false
	case w.iface.index == 0:
		return "the interface has only just appeared", true
	case w.iface.unfit() != "":
		return w.iface.unfit(), false
	case w.wrapped:
		return fmt.Sprintf("the route to %v adds a tunnel's headers; for AF_XDP, use a plain route", r.remote.Addr()), false
	case r.path.Err != nil:
		return r.path.Err.Error(), false
	}
	switch cl := (*p.claims)[w.index]; {
	case !cl.answers(r.opened):
		p.claimer.want(w.index, r.opened)
		return "the AF_XDP sockets are not ready yet", true
	case cl.err != nil:
		return cl.err.Error(), false
	}
	switch next := w.hop(r.ends).addr; w.next.state {
	case stale, reachable:
		return "", false
	case failed:
		return fmt.Sprintf("the next hop %v does not answer on %q; check that it is up, and `ip neigh`", next, w.iface.name), true
	default:
		return fmt.Sprintf("the hardware address of the next hop %v is not known yet", next), true
	}
}

// neglected is whether the next hop's entry needs traffic that AF_XDP hides from the kernel.
func (r *route) neglected() bool {
	return (r.way.next.state == absent || r.way.next.state == stale) && (*r.port.claims)[r.way.index].device != nil
}
