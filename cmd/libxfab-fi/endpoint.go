//go:build provider

package main

import (
	"net/netip"
	"time"

	"github.com/xfab-io/xfab/fabric"
)

// An endpoint is an active endpoint of either type.
type endpoint struct {
	domain  *domain
	fid     descriptor
	id      uint64
	caps    uint64
	channel *channel

	tx, rx          *completionQueue
	eq              *eventQueue
	av              *addressVector
	enabled, closed bool

	// An FI_EP_MSG endpoint has one route, from the start.
	only    *route
	request *connRequest // the one that it was made to accept
	started bool         // fi_connect or fi_accept has been called

	// An FI_EP_RDM endpoint has one for each name that it has met.
	routes  map[netip.AddrPort]*route
	byIndex []*route // caches routes by fi_addr_t
	byPeer  map[*fabric.Peer]*route
	swept   int // how many routes the last sweep left

	held         []*operation // receives that wait for a connection, or behind one that does
	heldWildcard bool         // one of them is from any sender
	claims       map[uintptr]fabric.Message

	sending, receiving int // operations whose completions the program has yet to read
	unreported         int // sends that will give no completion unless they fail
	posted             int // operations in the channel's queue
}

func newEndpoint(d *domain, fid descriptor, caps uint64) *endpoint {
	// Capabilities that name no role stand for every role.
	if caps&(fiMsg|fiTagged) != 0 && caps&(fiSend|fiRecv) == 0 {
		caps |= fiSend | fiRecv
	}
	const memoryRoles = fiRead | fiWrite | fiRemoteRead | fiRemoteWrite
	if caps&(fiRMA|fiAtomic) != 0 && caps&memoryRoles == 0 {
		caps |= memoryRoles
	}
	return &endpoint{
		domain: d, fid: fid, id: random64(), caps: caps,
		routes: map[netip.AddrPort]*route{}, byPeer: map[*fabric.Peer]*route{}, claims: map[uintptr]fabric.Message{},
	}
}

// openUnconnected makes e an FI_EP_RDM endpoint. It accepts peers from now on,
// since its name may be handed out before fi_enable.
func (e *endpoint) openUnconnected(src netip.AddrPort) error {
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
func (e *endpoint) attach(h *host) (err error) {
	d := e.domain
	c := d.channels[h]
	if c == nil {
		c = &channel{domain: d, host: h, queue: h.NewQueue()}
	}
	if e.caps&(fiRemoteRead|fiRemoteWrite) != 0 && c.directory == nil {
		if c.directory, err = newDirectory(h, d.regions); err != nil {
			return err
		}
	}
	d.channels[h], e.channel = c, c
	c.users++
	d.users.Add(1)
	return nil
}

func (e *endpoint) greeting(to netip.AddrPort, data []byte) greeting {
	g := greeting{connected: e.only != nil, id: e.id, from: e.channel.host.name, to: to, data: data}
	if e.caps&(fiRemoteRead|fiRemoteWrite) != 0 {
		g.directory = e.channel.directory.table.Key()
	}
	return g
}

func (e *endpoint) bind(to closer, flags uint64) error {
	e.domain.mu.Lock()
	defer e.domain.mu.Unlock()
	if e.enabled {
		return refuse(eBadState, "bind an endpoint before enabling it")
	}
	switch to := to.(type) {
	case *completionQueue:
		return e.bindCQ(to, flags)
	case *addressVector:
		if to.domain != e.domain {
			return eDomain
		}
		if e.av != nil {
			return refuse(eInvalid, "the endpoint has an address vector already")
		}
		e.av, to.endpoints[e] = to, true
	case *eventQueue:
		if e.eq != nil {
			return refuse(eInvalid, "the endpoint has an event queue already")
		}
		e.eq = to
		to.users.Add(1)
	default:
		return refuse(eInvalid, "an endpoint binds only to completion queues, an event queue and an address vector")
	}
	return nil
}

func (e *endpoint) bindCQ(cq *completionQueue, flags uint64) error {
	switch {
	case cq.domain != e.domain:
		return eDomain
	case flags&(fiSend|fiRecv) == 0, flags&^(fiSend|fiRecv|fiSelective) != 0:
		return eBadFlags
	case flags&fiSend != 0 && e.tx != nil, flags&fiRecv != 0 && e.rx != nil:
		return refuse(eInvalid, "the endpoint has a completion queue for that direction already")
	}
	if flags&fiSend != 0 {
		e.tx = cq
		cq.watch(e.channel)
	}
	if flags&fiRecv != 0 {
		e.rx = cq
		cq.watch(e.channel)
	}
	return nil
}

func (e *endpoint) enable() error {
	e.domain.mu.Lock()
	defer e.domain.mu.Unlock()
	return e.enableLocked()
}

func (e *endpoint) enableLocked() error {
	switch {
	case e.enabled:
		return nil
	case e.tx == nil && e.caps&(fiSend|fiRead|fiWrite) != 0, e.rx == nil && e.caps&fiRecv != 0:
		return eNoCQ
	case e.only == nil && e.av == nil:
		return eNoAV
	case e.only != nil && e.eq == nil:
		return eNoEQ
	}
	e.enabled = true
	if e.only == nil {
		e.awaitNotices(nil)
	}
	return nil
}

// await polls, with the lock released in between, until done or for at most limit.
func (e *endpoint) await(limit time.Duration, done func() bool) bool {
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
func (e *endpoint) sendInjected() {
	if !e.await(e.channel.host.limits.PeerTimeout, func() bool { return e.unreported == 0 }) {
		logLine(failure, "xfab: close: sends posted without a completion were dropped, because their peer did not take them in time")
	}
}

// close discards pending operations without completions, as fi_endpoint(3) says.
func (e *endpoint) close() error {
	d, c := e.domain, e.channel
	d.mu.Lock()
	e.sendInjected()
	e.closed = true
	for _, r := range e.routes {
		r.abandon(errCanceled)
	}
	e.failHeld(errCanceled, func(*operation) bool { return true })
	if e.only != nil {
		e.hangUp()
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
	for _, cq := range []*completionQueue{e.tx, e.rx} {
		if cq != nil {
			cq.unwatch(c)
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
