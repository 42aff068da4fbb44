package fabric

import (
	"context"
	"errors"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/text"
)

var (
	errNotOpened  = transport.Faultf(ErrInvalid, "the Endpoint is nil or zero").Try("use one from Open")
	errNilContext = transport.Faultf(ErrInvalid, "the context is nil").Try("pass context.Background()")
)

// Endpoint is a process's place on the fabric: a port, its peers, their
// messages, and the regions that they may reach.
type Endpoint struct {
	driver  *driver
	service *engine.Service
	addr    string
	arrived chan struct{} // signalled when Accept may have a peer
	closing chan struct{}
	closed  chan struct{}

	// The driver's lock covers these.
	inClose bool
	waiting container.List[waiter] // on its queues
	tally
}

func newEndpoint(d *driver, s *engine.Service, addr string, admit func(*Peer) ([]byte, error)) *Endpoint {
	e := &Endpoint{
		driver: d, service: s, addr: addr, arrived: make(chan struct{}, 1),
		closing: make(chan struct{}), closed: make(chan struct{}),
	}
	s.Owner = e
	s.OnAccept = func(*engine.Peer) { e.signalArrival() }
	s.OnEnd = func(p *engine.Peer) { close(e.peer(p).done) }
	s.OnClose = func() {
		close(e.closing)
		for w := range e.waiting.All {
			w.wake()
		}
	}
	if admit != nil {
		s.OnAdmit = func(p *engine.Peer) { go e.peer(p).admit(admit) }
	}
	return e
}

// valid tells whether e came from Open or Service.
func (e *Endpoint) valid() bool { return e != nil && e.driver != nil }

// check returns why a call cannot start, or nil.
func (e *Endpoint) check(ctx context.Context) error {
	switch {
	case !e.valid():
		return errNotOpened
	case ctx == nil:
		return errNilContext
	}
	return ctx.Err()
}

// Service returns an endpoint that shares e's port, links, limits and regions,
// but has its own peers, matching and Admit. Dialers reach it at its Addr,
// "host:port/name". A name is up to 64 letters, digits, '.', '-' and '_'.
// A service with an empty name only dials, and there may be many such.
// Closing a service leaves the rest open.
func (e *Endpoint) Service(name string, admit func(*Peer) (reply []byte, err error)) (*Endpoint, error) {
	if !e.valid() {
		return nil, &OpError{Op: "service", Err: errNotOpened}
	}
	d := e.driver
	d.lock()
	defer d.unlock()
	if err := e.service.Err(); err != nil {
		return nil, &OpError{Op: "service", Err: err}
	}
	s, err := d.engine.NewService(name)
	if err != nil {
		return nil, &OpError{Op: "service", Err: err}
	}
	addr := ""
	if name != "" {
		addr = d.addr + "/" + name
	}
	service := newEndpoint(d, s, addr, admit)
	service.parent = e
	return service, nil
}

// Addr returns the address for peers to dial: never a wildcard, and loopback
// only if that was asked for or the host has nothing else. A service without a
// name has none.
func (e *Endpoint) Addr() string {
	if e == nil {
		return ""
	}
	return e.addr
}

// Connect makes a new connection, usable at once in both directions. The address
// is "host", "host:port", "[::1]:7640" or "::1", with "/name" appended for a
// Service. Every address of a host name is tried. The listener sees hello,
// of up to Limits.MaxHello bytes, as its Peer's Hello.
func (e *Endpoint) Connect(ctx context.Context, addr string, hello []byte) (*Peer, error) {
	p, err := e.connect(ctx, addr, hello)
	if err != nil {
		return nil, &OpError{Op: "connect", Addr: text.Escape(addr), Err: err}
	}
	return p, nil
}

func (e *Endpoint) connect(ctx context.Context, addr string, hello []byte) (peer *Peer, err error) {
	if err := e.check(ctx); err != nil {
		return nil, err
	}
	a, err := parseAddress(addr)
	if err != nil {
		return nil, err
	}
	if a.host == "" || a.port == 0 {
		return nil, transport.Faultf(ErrInvalid, "%.80q lacks a host, or has port 0", addr).Try("give the host and port at which the other side listens")
	}
	d := e.driver
	addrs, err := a.resolve(ctx, d.limits.PeerTimeout)
	if err != nil {
		return nil, err
	}
	w := d.newWaiter()
	defer w.free()
	d.enter()
	defer d.leave()
	dial := e.service.Connect(addrs, a.service, hello, func(p *engine.Peer, why error) {
		peer, err = e.peer(p), why
		w.wake()
	})
	if cause := d.wait(ctx, w); cause != nil {
		dial.Cancel(waitedFor(cause, "the listener's answer"))
	}
	return peer, err
}

// Accept returns the next peer that has dialed in and was admitted. Calling it is
// optional: peers work without it. A peer that has ended is skipped unless it
// left messages.
func (e *Endpoint) Accept(ctx context.Context) (*Peer, error) {
	// It does not poll, so that a goroutine that only accepts stays out of the others' way.
	err := e.check(ctx)
	for err == nil {
		var next *engine.Peer
		e.driver.lock()
		next, err = e.service.Accept()
		p := e.peer(next)
		e.driver.unlock()
		if p != nil {
			e.signalArrival() // there may be more, for another caller
			return p, nil
		}
		if err == nil {
			select {
			case <-e.arrived:
			case <-e.closing:
			case <-ctx.Done():
				err = waitedFor(ctx.Err(), "a dialer")
			}
		}
	}
	return nil, &OpError{Op: "accept", Err: err}
}

func (e *Endpoint) signalArrival() {
	select {
	case e.arrived <- struct{}{}:
	default:
	}
}

// Self returns the Peer that leads to this endpoint itself, through memory.
func (e *Endpoint) Self() *Peer {
	if !e.valid() {
		return nil
	}
	e.driver.lock()
	defer e.driver.unlock()
	self := e.service.Self()
	if self.Owner == nil && self.Err() != nil {
		close(e.peer(self).done)
	}
	return e.peer(self)
}

// Peers returns the connected peers, oldest first, without Self.
func (e *Endpoint) Peers() []*Peer {
	if !e.valid() {
		return nil
	}
	e.driver.lock()
	defer e.driver.unlock()
	var peers []*Peer
	for _, p := range e.service.Peers() {
		peers = append(peers, e.peer(p))
	}
	return peers
}

// Limits returns the bounds in force.
func (e *Endpoint) Limits() Limits {
	if !e.valid() {
		return Limits{}
	}
	return e.driver.limits
}

// Close closes every peer, as Peer.Close does, and then the services and regions.
// Pending operations fail with ErrClosed. It returns an error if a completed send
// may not have been delivered, also to a peer that ended earlier and was not
// closed. Closing again returns nil.
func (e *Endpoint) Close() error {
	if !e.valid() {
		return nil
	}
	d := e.driver
	d.enter()
	if e.inClose {
		d.unlock()
		<-e.closed
		return nil
	}
	e.inClose = true
	defer close(e.closed)
	if e.service != d.engine.Root() {
		defer d.leave()
		return closeError("", d.await(func(done func(error)) {
			e.service.Close(func(err error) {
				e.retire()
				done(err)
			})
		}))
	}
	missed := d.await(d.engine.Close)
	err := d.stop()
	d.freeRegions()
	d.unlock()
	d.unpublish()
	d.logs.flush()
	if err != nil {
		return &OpError{Op: "close", Err: errors.Join(missed, err), InDoubt: missed != nil}
	}
	return closeError("", missed)
}

func closeError(device string, missed error) error {
	if missed == nil {
		return nil
	}
	return &OpError{Op: "close", Device: device, Err: missed, InDoubt: true}
}
