package netio

import (
	"net/netip"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
)

// route implements Route. This file sends, lease_linux.go gathers what the kernel
// does with the flow, and path_linux.go concludes from that.
type route struct {
	port *port
	// device is nil unless frames go by AF_XDP.
	device *device
	// lent is what Buffer last returned, with a frame's headers.
	lent []byte
	via  Via
	path Path
	lease

	id     uint64
	remote netip.AddrPort
	// source is the address to send from. The kernel chooses if it is invalid.
	source netip.Addr
	target target
	open   container.Link[route] // among the port's routes, until Close
	opened mono.Time

	serves bool
	// entry is the session's in the table, while it is leased. Otherwise own stands in.
	entry, own *bpf.Session
}

// discarded is the route.via of a datagram that is too long to send.
const discarded = Batch + 1

func (p *port) Route(id uint64, remote netip.AddrPort, from *Arrival) (Route, error) {
	r := &route{port: p, id: id, opened: mono.Now()}
	if err := r.Move(remote, from); err != nil {
		return nil, err
	}
	p.routes.Push(&r.open, r)
	return r, nil
}

func (r *route) Move(remote netip.AddrPort, from *Arrival) error {
	p, source, guess := r.port, netip.Addr{}, r.port.only
	if from != nil {
		source, guess = from.Local, from.Ifindex
	} else if guess == 0 {
		guess = p.host.onLink(remote.Addr().Unmap())
	}
	t, err := p.targetOf(remote, source)
	if err != nil {
		return err
	}
	if r.open.Linked() {
		p.Flush() // what waits there points to the target
	}
	r.stopAwaiting()
	r.remote, r.source, r.target = netip.AddrPortFrom(remote.Addr().Unmap(), remote.Port()), source, t
	r.lease = lease{egress: guess, ingress: guess}
	r.resolve()
	return nil
}

func (p *port) targetOf(remote netip.AddrPort, source netip.Addr) (target, error) {
	to, bound := remote.Addr().Unmap(), p.socket.bound
	switch {
	case p.closed:
		return target{}, transport.Faultf(transport.ErrClosed, "the endpoint is closed")
	case !to.IsValid() || to.IsUnspecified() || remote.Port() == 0:
		return target{}, transport.Faultf(transport.ErrInvalid, "%v is not an address that can be dialled", remote).Try("name the peer's own address and port")
	case to.IsMulticast() || p.host.broadcasts[to]:
		return target{}, transport.Faultf(transport.ErrInvalid, "%v is not the address of one host", to).Try("name the peer's own address")
	case !p.socket.reaches(to):
		return target{}, transport.Faultf(transport.ErrUnreachable, "%v cannot be reached from %v, which is of the other IP version", to, bound.Addr()).
			Try("listen on \":%d\" to use both", bound.Port())
	}
	scope, err := p.monitor.host.Load().scope(to, p.only)
	return p.socket.target(netip.AddrPortFrom(to, remote.Port()), source.Unmap(), scope), err
}

func (r *route) Path() *Path { return &r.path }

func (r *route) Buffer(via Via, size int) []byte {
	if d := r.device; via == Frame && d != nil && size <= r.path.MaxFrame {
		header := r.template.size
		if r.lent = d.sender.Buffer(header + size); r.lent == nil {
			r.port.flush(d)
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
		r.port.socket.commit(&r.target, n, r.via == Batch)
	}
}

func (r *route) Serve(on bool) {
	if r.serves != on && r.open.Linked() {
		r.serves = on
		r.resolve()
	}
}

func (r *route) Entry() *bpf.Session {
	if r.entry != nil {
		return r.entry
	}
	if r.own == nil {
		r.own = new(bpf.Session)
	}
	return r.own
}

func (r *route) Close() {
	r.open.Remove()
	r.stopAwaiting()
	if r.entry != nil {
		r.entry.Remove()
	}
	r.device, r.entry = nil, nil
}
