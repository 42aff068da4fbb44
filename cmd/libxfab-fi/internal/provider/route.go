//go:build provider

package provider

// An FI_EP_RDM endpoint connects on first use. A directed receive names one Peer,
// so two endpoints must agree on one connection for both directions. If both dial
// at once, the dial of the one with the lower id stands.

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/directory"
	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/fi"
	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/greeting"
	"github.com/xfab-io/xfab/fabric"
)

// A route leads from an endpoint to one other.
type route struct {
	endpoint *Endpoint
	name     netip.AddrPort
	peer     *fabric.Peer      // nil until connected
	remote   greeting.Greeting // what peer said
	former   *fabric.Peer      // the one before, which may have left messages
	stopDial func()            // nil unless dialing

	backlog   []*operation // sends and accesses that wait, in order, for peer, a key or exclusive
	exclusive *operation   // an atomic in flight that nothing may pass
	lastWord  seenWord
	keys      map[uint64]directory.Entry
	lookingUp bool
}

// crossedReason is what a listener sends to the dial that does not stand.
const crossedReason = "the two endpoints have another connection"

// routeTo returns the route for an address that the program has passed.
func (e *Endpoint) routeTo(index uint64) (*route, error) {
	if e.only != nil {
		return e.only, nil
	}
	if index < uint64(len(e.byIndex)) && e.byIndex[index] != nil {
		return e.byIndex[index], nil
	}
	name, err := e.av.name(index)
	if err != nil {
		return nil, err
	}
	if missing := len(e.av.names) - len(e.byIndex); missing > 0 {
		e.byIndex = append(e.byIndex, make([]*route, missing)...)
	}
	e.byIndex[index] = e.routeNamed(name)
	return e.byIndex[index], nil
}

func (e *Endpoint) routeNamed(name netip.AddrPort) *route {
	r := e.routes[name]
	if r == nil {
		e.sweep()
		r = &route{endpoint: e, name: name}
		e.routes[name] = r
		if h := e.channel.host; name == h.name {
			r.peer, r.remote = h.Self(), e.greeting(name, nil)
			e.byPeer[r.peer] = r
		}
	}
	return r
}

func (e *Endpoint) forgetIndex(index uint64, name netip.AddrPort) {
	if index < uint64(len(e.byIndex)) {
		e.byIndex[index] = nil
	}
	if r := e.routes[name]; r != nil {
		r.dropIfUnused()
	}
}

// sweep drops, each time the routes have doubled, those that were kept for
// messages which have since been received.
func (e *Endpoint) sweep() {
	if len(e.routes) > 2*e.swept {
		for _, r := range e.routes {
			r.dropIfUnused()
		}
		e.swept = len(e.routes)
	}
}

// dropIfUnused keeps the routes of passing strangers from piling up.
func (r *route) dropIfUnused() {
	e := r.endpoint
	if r.peer != nil || r.stopDial != nil || e.av != nil && e.av.index(r.name) != fi.NoAddress {
		return
	}
	if !r.leftMessage(fabric.Match{Ignore: fabric.AnyTag}) {
		delete(e.byPeer, r.former)
		delete(e.routes, r.name)
	}
}

// leftMessage reports whether the former peer left a message that m matches.
func (r *route) leftMessage(m fabric.Match) bool {
	if m.From = r.former; m.From == nil {
		return false
	}
	_, found, _ := r.endpoint.channel.host.Probe(m)
	return found
}

// source returns the fi_addr_t of a sender, if it is in the address vector.
func (e *Endpoint) source(p *fabric.Peer) uint64 {
	if p == nil || e.av == nil {
		return fi.NoAddress
	}
	if r := e.byPeer[p]; r != nil {
		return e.av.index(r.name)
	}
	g, _ := greeting.Parse(p.Hello(), false)
	return e.av.index(g.From)
}

// admit decides on a dialer of an FI_EP_RDM endpoint.
func (e *Endpoint) admit(p *fabric.Peer) ([]byte, error) {
	g, err := greeting.Parse(p.Hello(), false)
	if err != nil {
		return nil, err
	}
	e.domain.mu.Lock()
	defer e.domain.mu.Unlock()
	if e.closed {
		return nil, errors.New("the endpoint is closing")
	}
	r := e.routeNamed(g.From)
	taken := r.stopDial != nil && e.id < g.ID || r.peer != nil && r.remote.ID == g.ID && r.peer.Err() == nil
	if !taken {
		r.adopt(p, g)
	} else if g.To == e.channel.host.name {
		return nil, errors.New(crossedReason)
	}
	// Otherwise the dialer knows this endpoint by another address, and cannot tell
	// that they are connected. It gets a second connection, to send on.
	return e.greeting(g.From, nil).Marshal(), nil
}

// dial connects in the background, unless that is under way.
func (r *route) dial() {
	e := r.endpoint
	if r.stopDial != nil || e.only != nil {
		return
	}
	ctx, stop := context.WithCancel(context.Background())
	r.stopDial = stop
	hello := e.greeting(r.name, nil)
	go func() {
		defer stop()
		p, g, err := e.channel.host.dialUncrossed(ctx, hello)
		e.domain.mu.Lock()
		defer e.domain.mu.Unlock()
		switch {
		case ctx.Err() != nil: // the other side's dial came first, or the endpoint was closed
		case err == nil:
			r.adopt(p, g)
		default:
			LogFailure(err.Error())
			r.abandon(err)
			r.dropIfUnused()
		}
	}()
}

func (h *host) dial(ctx context.Context, hello greeting.Greeting) (*fabric.Peer, greeting.Greeting, error) {
	p, err := h.Connect(ctx, hello.To.String(), hello.Marshal())
	if err != nil {
		return nil, greeting.Greeting{}, err
	}
	g, err := greeting.Parse(p.Hello(), false)
	if err != nil {
		p.Close()
		return nil, g, err
	}
	return p, g, nil
}

// dialUncrossed dials again for as long as the other side has a connection of its
// own. Either that one arrives here and ends ctx, or it is dead and times out.
func (h *host) dialUncrossed(ctx context.Context, hello greeting.Greeting) (*fabric.Peer, greeting.Greeting, error) {
	deadline := time.Now().Add(2 * h.limits.PeerTimeout)
	for pause := 10 * time.Millisecond; ; pause = min(2*pause, h.limits.PeerTimeout/10) {
		p, g, err := h.dial(ctx, hello)
		if reason, _ := fabric.RejectReason(err); reason != crossedReason || time.Now().After(deadline) {
			return p, g, err
		}
		select {
		case <-ctx.Done():
			return nil, g, err
		case <-time.After(pause):
		}
	}
}

// adopt makes p the route's connection, and starts what was waiting for one.
func (r *route) adopt(p *fabric.Peer, g greeting.Greeting) {
	e := r.endpoint
	r.endDial()
	r.retire()
	r.peer, r.remote, e.byPeer[p] = p, g, r
	e.releaseHeld()
	r.advance()
	go r.watch(p)
}

func (r *route) endDial() {
	if r.stopDial != nil {
		r.stopDial()
		r.stopDial = nil
	}
}

// retire sets the connection aside, so that the next operation makes a new one.
func (r *route) retire() {
	if r.peer != nil {
		delete(r.endpoint.byPeer, r.former)
		r.former, r.peer, r.keys = r.peer, nil, nil
	}
}

// abandon fails everything that waits for the route.
func (r *route) abandon(err error) {
	r.endDial()
	for _, o := range r.backlog {
		o.fail(err)
	}
	r.backlog = nil
	r.endpoint.failHeld(err, func(o *operation) bool { return o.route == r })
}

func (r *route) watch(p *fabric.Peer) {
	<-p.Done()
	e, err := r.endpoint, p.Err()
	e.domain.mu.Lock()
	defer e.domain.mu.Unlock()
	if r.peer != p || e.closed {
		return
	}
	if errors.Is(err, fabric.ErrPeerLost) {
		LogFailure(fmt.Sprint(err))
	}
	r.abandon(err)
	if e.only == nil {
		r.retire()
		r.dropIfUnused()
	} else {
		e.eq.push(&Event{Kind: fi.Shutdown, Owner: e.fid})
	}
}

// send starts a send or an access, or queues it behind those that wait.
func (r *route) send(o *operation) {
	if len(r.backlog) > 0 || !r.start(o) {
		r.backlog = append(r.backlog, o)
	}
}

// advance starts as much of the backlog as it can.
func (r *route) advance() {
	for len(r.backlog) > 0 && r.start(r.backlog[0]) {
		r.backlog = r.backlog[1:]
	}
	r.endpoint.channel.flush()
}

// start adds o to the channel's batch, or else sets about getting what it lacks.
func (r *route) start(o *operation) bool {
	if r.exclusive != nil {
		return false
	}
	if r.peer == nil {
		r.dial()
		return false
	}
	if o.needsKey() {
		remote, known := r.keys[o.key]
		if !known {
			if !r.lookingUp {
				r.lookUp(o.key)
			}
			return false
		}
		o.op.Key, o.op.Offset = remote.Key, int64(o.addr-remote.Base)
		if o.isAtomic() {
			o.startAtomic(&remote)
		}
	}
	o.op.Peer = r.peer
	c := r.endpoint.channel
	c.add(o, &o.op)
	if o.confirm {
		c.add(o, &fabric.Op{Kind: fabric.OpFlush, Peer: r.peer})
	}
	return true
}
