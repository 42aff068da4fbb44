//go:build provider

package provider

import (
	"net/netip"
	"time"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/directory"
	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/fi"
	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/greeting"
	"github.com/xfab-io/xfab/fabric"
)

// An Endpoint is an active endpoint of either type.
type Endpoint struct {
	domain  *Domain
	fid     fi.Pointer
	id      uint64
	caps    uint64
	channel *channel

	// OrderAtomics makes atomics to one peer take effect in the order posted.
	OrderAtomics bool

	tx, rx          *CompletionQueue
	counters        counters
	eq              *EventQueue
	av              *AddressVector
	enabled, closed bool

	// An FI_EP_MSG endpoint has one route, from the start.
	only    *route
	request *ConnRequest // the one that it was made to accept
	started bool         // fi_connect or fi_accept has been called

	// An FI_EP_RDM endpoint has one for each name that it has met.
	routes  map[netip.AddrPort]*route
	byIndex []*route // caches routes by fi_addr_t
	byPeer  map[*fabric.Peer]*route
	swept   int // how many routes the last sweep left

	held         []*operation // receives that wait for a connection, or behind one that does
	heldWildcard bool         // one of them is from any sender
	claims       map[uintptr]fabric.Message

	filling      *multiRecv   // the buffer that takes untagged messages now
	behind       []*operation // untagged receives posted after it
	minMultiRecv int

	sending, receiving int // operations whose completions the program has yet to read
	unreported         int // sends that will give no completion unless they fail
	posted             int // operations in the channel's queue
}

func NewEndpoint(d *Domain, fid fi.Pointer, caps uint64) *Endpoint {
	// Capabilities that name no role stand for every role.
	if caps&(fi.Msg|fi.Tagged) != 0 && caps&(fi.Send|fi.Recv) == 0 {
		caps |= fi.Send | fi.Recv
	}
	const memoryRoles = fi.Read | fi.Write | fi.RemoteRead | fi.RemoteWrite
	if caps&(fi.RMA|fi.Atomic) != 0 && caps&memoryRoles == 0 {
		caps |= memoryRoles
	}
	return &Endpoint{
		domain: d, fid: fid, id: random64(), caps: caps, minMultiRecv: defaultMinMultiRecv,
		routes: map[netip.AddrPort]*route{}, byPeer: map[*fabric.Peer]*route{}, claims: map[uintptr]fabric.Message{},
	}
}

// OpenUnconnected makes e an FI_EP_RDM endpoint. It accepts peers from now on,
// since its name may be handed out before fi_enable.
func (e *Endpoint) OpenUnconnected(src netip.AddrPort) error {
	ready := make(chan struct{})
	h, err := openHost(src, func(p *fabric.Peer) ([]byte, error) {
		<-ready
		return e.admit(p)
	})
	if err != nil {
		return err
	}
	e.domain.mu.Lock()
	err = e.attach(h)
	e.closed = err != nil
	e.domain.mu.Unlock()
	close(ready)
	if err != nil {
		h.release()
	}
	return err
}

// attach puts e on the domain's channel to h. If it succeeds, e owns one use of h.
func (e *Endpoint) attach(h *host) (err error) {
	d := e.domain
	c := d.channels[h]
	if c == nil {
		c = &channel{domain: d, host: h, queues: []*queue{{Queue: h.NewQueue()}}}
	}
	if e.caps&(fi.RemoteRead|fi.RemoteWrite) != 0 && c.directory == nil {
		if c.directory, err = directory.New(h.Endpoint, d.regions); err != nil {
			return err
		}
	}
	d.channels[h], e.channel = c, c
	c.users++
	d.users.Add(1)
	return nil
}

func (e *Endpoint) greeting(to netip.AddrPort, data []byte) greeting.Greeting {
	g := greeting.Greeting{Connected: e.only != nil, ID: e.id, From: e.channel.host.name, To: to, Data: data}
	if e.caps&(fi.RemoteRead|fi.RemoteWrite) != 0 {
		g.Directory = e.channel.directory.Key()
	}
	return g
}

func (e *Endpoint) Bind(to Object, flags uint64) error {
	e.domain.mu.Lock()
	defer e.domain.mu.Unlock()
	if e.enabled {
		return fi.Errorf(fi.ErrBadState, "bind an endpoint before enabling it")
	}
	switch to := to.(type) {
	case *CompletionQueue:
		return e.bindCQ(to, flags)
	case *Counter:
		return e.bindCounter(to, flags)
	case *AddressVector:
		if to.domain != e.domain {
			return fi.ErrDomain
		}
		if e.av != nil {
			return fi.Errorf(fi.ErrInvalid, "the endpoint has an address vector already")
		}
		e.av, to.endpoints[e] = to, true
	case *EventQueue:
		if e.eq != nil {
			return fi.Errorf(fi.ErrInvalid, "the endpoint has an event queue already")
		}
		e.eq = to
		to.users.Add(1)
	default:
		return fi.Errorf(fi.ErrInvalid, "an endpoint binds only to completion queues, counters, an event queue and an address vector")
	}
	return nil
}

func (e *Endpoint) bindCQ(cq *CompletionQueue, flags uint64) error {
	switch {
	case cq.domain != e.domain:
		return fi.ErrDomain
	case flags&(fi.Send|fi.Recv) == 0, flags&^(fi.Send|fi.Recv|fi.Selective) != 0:
		return fi.ErrBadFlags
	case flags&fi.Send != 0 && e.tx != nil, flags&fi.Recv != 0 && e.rx != nil:
		return fi.Errorf(fi.ErrInvalid, "the endpoint has a completion queue for that direction already")
	}
	if flags&fi.Send != 0 {
		e.tx = cq
		cq.watch(e.channel)
	}
	if flags&fi.Recv != 0 {
		e.rx = cq
		cq.watch(e.channel)
	}
	return nil
}

func (e *Endpoint) Enable() error {
	e.domain.mu.Lock()
	defer e.domain.mu.Unlock()
	return e.enableLocked()
}

func (e *Endpoint) enableLocked() error {
	switch {
	case e.enabled:
		return nil
	case e.tx == nil && e.caps&(fi.Send|fi.Read|fi.Write) != 0, e.rx == nil && e.caps&fi.Recv != 0:
		return fi.ErrNoCQ
	case e.only == nil && e.av == nil:
		return fi.ErrNoAV
	case e.only != nil && e.eq == nil:
		return fi.ErrNoEQ
	}
	e.enabled = true
	if e.only == nil {
		e.awaitNotices(nil)
	}
	return nil
}

// await polls, with the lock released in between, until done or for at most limit.
func (e *Endpoint) await(limit time.Duration, done func() bool) bool {
	deadline := time.Now().Add(limit)
	for e.channel.progress(); !done(); e.channel.progress() {
		if time.Now().After(deadline) {
			return false
		}
		e.domain.mu.Unlock()
		time.Sleep(time.Millisecond)
		e.domain.mu.Lock()
	}
	return true
}

// sendInjected waits for the sends that the program has no way to wait for.
func (e *Endpoint) sendInjected() {
	if !e.await(e.channel.host.limits.PeerTimeout, func() bool { return e.unreported == 0 }) {
		LogFailure("xfab: close: sends posted without a completion were dropped, because their peer did not take them in time")
	}
}

// Close discards pending operations without completions, as fi_endpoint(3) says.
func (e *Endpoint) Close() error {
	d, c := e.domain, e.channel
	d.mu.Lock()
	e.sendInjected()
	e.closed = true
	if e.filling != nil {
		e.filling.cancel()
	}
	for _, r := range e.routes {
		r.abandon(errCanceled)
	}
	e.failHeld(errCanceled, func(*operation) bool { return true })
	if e.only != nil {
		e.disconnect()
	}
	if c.users--; c.users == 0 {
		c.close()
	}
	d.mu.Unlock()
	if e.request != nil {
		e.request.discard()
	}
	c.host.release()

	d.mu.Lock()
	defer d.mu.Unlock()
	e.await(c.host.limits.PeerTimeout, func() bool { return e.posted == 0 })
	for _, cq := range []*CompletionQueue{e.tx, e.rx} {
		if cq != nil {
			cq.unwatch(c)
		}
	}
	for _, counter := range e.counters {
		if counter != nil {
			counter.unwatch(c)
		}
	}
	if e.av != nil {
		delete(e.av.endpoints, e)
	}
	if e.eq != nil {
		e.eq.leave(e.fid)
	}
	d.users.Add(-1)
	return nil
}
