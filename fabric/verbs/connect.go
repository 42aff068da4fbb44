//go:build verbs && linux && cgo

package verbs

import (
	"bytes"
	"crypto/rand"
	"errors"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/rdma"
	"github.com/xfab-io/xfab/fabric/verbs/internal/ibv"
	"github.com/xfab-io/xfab/internal/mono"
)

// A request, a reply and a rejection each carry a greeting: the magic, the
// version, one byte of features or, in a rejection, the reason, and the sender's
// ackExponent. In a request, the link's token follows.
const (
	magic   = "xfab"
	version = rdma.Version

	featureAtomics = 1 << 0

	refusedVersion   = 1
	refusedFull      = 2
	refusedResources = 3
	refusedExponent  = 4 // dial again with the listener's
)

func greeting(detail, exponent byte) []byte { return append([]byte(magic), version, detail, exponent) }

// parseGreeting returns version 0 for what another program sent.
func parseGreeting(private []byte) (theirVersion, detail, exponent byte) {
	var fields [3]byte
	if rest, ok := bytes.CutPrefix(private, []byte(magic)); ok {
		copy(fields[:], rest)
	}
	return fields[0], fields[1], fields[2]
}

// link is the rdma.Link: one reliable connection.
type link struct {
	device  *device
	id      ibv.ID
	remote  netip.AddrPort
	events  rdma.LinkEvents
	adapter *adapter // nil until the route is known
	qp      *ibv.QP
	atomics bool // both devices have them
	// exponent is the lesser of both sides' ackExponent. With the greater, one lost
	// packet would outlast the other side's PeerTimeout.
	exponent uint8
	granted  bool // the queue pair serves RMA

	lookup lookup
	token  token

	dialling    bool // Connected is yet to be raised
	established bool // the peer's queue pair is ready for our requests
	failure     error
	closed      bool

	sendQueue
	// lastSequence is the sequence of the last receive buffer that the link filled; see receiveQueue.
	lastSequence uint64
}

func (d *device) Dial(to netip.AddrPort, events rdma.LinkEvents) (rdma.Link, error) {
	ip := to.Addr().Unmap()
	if ip.IsLoopback() {
		// A device reaches its own host only by its own address.
		ip = d.addr.Addr()
	}
	var from netip.Addr
	if d.cfg.Device != "" {
		i := slices.IndexFunc(d.locals, func(a localAddress) bool { return a.ip.Is4() == ip.Is4() })
		if i < 0 {
			return nil, transport.Faultf(transport.ErrUnreachable, "%q has no address of the same family as %s", d.cfg.Device, ip)
		}
		from = d.locals[i].ip
	}
	id, err := d.withTOS(d.events.NewID())
	if err != nil {
		return nil, explain("make an RDMA connection", err)
	}
	l := &link{device: d, id: id, remote: to, events: events, dialling: true, exponent: ackExponent(d.cfg.PeerTimeout)}
	_, _ = rand.Read(l.token[:]) // never fails
	l.lookup = lookup{from, netip.AddrPortFrom(ip, to.Port()), mono.Now().Add(d.cfg.PeerTimeout / 4 * 3)}
	if err := l.resolve(); err != nil {
		id.Close()
		return nil, err
	}
	d.links[id] = l
	return l, nil
}

// lookup is a dialer's search for its neighbour's hardware address.
type lookup struct {
	from  netip.Addr
	to    netip.AddrPort
	until mono.Time
}

// resolve makes one short try. The kernel can overlook a neighbour's prompt
// answer, and then sees it only when the try runs out.
func (l *link) resolve() error {
	if err := l.id.ResolveAddr(l.lookup.from, l.lookup.to, 50*time.Millisecond); err != nil {
		return explainRoute(l.remote, err)
	}
	return nil
}

func (d *device) handle(e ibv.Event) {
	if e.ID.Datagram() {
		d.handleProbe(e)
		return
	}
	if e.Kind == ibv.ConnectRequest {
		d.withAdapter(e.ID, func(a *adapter, err error) { d.answer(e, a, err) })
		return
	}
	if e.ID == d.listener && e.Kind == ibv.DeviceRemoval {
		d.cfg.Logger.Error("the RDMA device was removed, so no more peers are accepted; open a new endpoint", "addr", d.addr)
	}
	l := d.links[e.ID]
	if l == nil || l.failure != nil {
		return
	}
	var err error
	switch theirVersion, detail, exponent := parseGreeting(e.Private); {
	case e.Kind == ibv.Rejected && l.dialling && theirVersion == version && detail == refusedExponent && 0 < exponent && exponent < l.exponent:
		err = l.redial(exponent)
	case e.Kind == ibv.AddrError && e.Status == -int(syscall.ETIMEDOUT) && mono.Now() < l.lookup.until:
		err = l.resolve()
	case e.Kind == ibv.AddrResolved:
		if err = l.id.ResolveRoute(d.cfg.PeerTimeout); err != nil {
			err = explainRoute(l.remote, err)
		}
	case e.Kind == ibv.RouteResolved:
		d.withAdapter(l.id, func(a *adapter, err error) {
			if err == nil && !l.closed {
				err = l.request(a)
			}
			if err != nil {
				l.fail(err)
			}
		})
	case e.Kind == ibv.Established:
		err = l.establish(e)
	default:
		err = explainEvent(l.remote, e)
	}
	if err != nil {
		l.fail(err)
	}
}

// redial starts again, since a queue pair's timeout is fixed as it connects.
func (l *link) redial(exponent uint8) error {
	id, err := l.device.withTOS(l.device.events.NewID())
	if err != nil {
		return explain("make an RDMA connection", err)
	}
	l.disconnect()
	l.id, l.adapter, l.exponent, l.device.links[id] = id, nil, exponent, l
	return l.resolve()
}

func (l *link) request(a *adapter) error {
	if err := l.attach(a); err != nil {
		return err
	}
	params := l.adapter.params(l.exponent)
	params.Private = append(params.Private, l.token[:]...)
	if err := l.id.Connect(params); err != nil {
		return explain("request an RDMA connection", err)
	}
	return nil
}

// answer accepts or rejects a dialer. err is why a could not be had.
func (d *device) answer(e ibv.Event, a *adapter, err error) {
	l := &link{device: d, id: e.ID, remote: e.ID.Remote(), exponent: ackExponent(d.cfg.PeerTimeout)}
	d.links[l.id] = l
	refuse := func(reason byte) {
		l.id.Reject(greeting(reason, l.exponent))
		l.Close()
	}
	theirVersion, features, exponent := parseGreeting(e.Private)
	if theirVersion != version {
		if theirVersion != 0 {
			d.cfg.Logger.Warn("refused a peer", "cause", rdma.OtherVersion(l.remote, theirVersion))
		}
		refuse(refusedVersion)
		return
	}
	if exponent > l.exponent {
		refuse(refusedExponent)
		return
	}
	copy(l.token[:], e.Private[min(len(e.Private), len(greeting(0, 0))):])
	l.exponent = max(exponent, 1) // 0 would mean never
	if err == nil {
		err = l.attach(a)
	}
	if err != nil {
		d.cfg.Logger.Warn("refused a peer", "peer", l.remote, "cause", err)
		refuse(refusedResources)
		return
	}
	l.agree(features)
	if l.events = d.incoming(l); l.events == nil {
		refuse(refusedFull)
		return
	}
	params := l.adapter.params(l.exponent)
	params.Served, params.Initiated = min(params.Served, e.Served), min(params.Initiated, e.Initiated)
	if err := l.id.Accept(params); err != nil {
		l.fail(explain("accept an RDMA connection", err))
	} else if err := l.setAccess(0); err != nil {
		l.fail(err)
	}
}

// setAccess is first called as soon as the connection manager has opened the queue
// pair to all RMA. Keys are shared and can be guessed, so none must work before a Grant.
func (l *link) setAccess(access ibv.Access) error {
	if err := l.qp.SetAccess(access); err != nil {
		return explain("set a connection's rights on "+l.adapter.name, err)
	}
	l.granted = access != 0
	return nil
}

func (l *link) agree(features byte) {
	l.atomics = l.adapter.can.Atomics && features&featureAtomics != 0
}

// attach gives the link a queue pair on the device that its route leads through.
func (l *link) attach(a *adapter) (err error) {
	if err := a.receives.start(a.domain); err != nil {
		return explain("make a shared receive queue on "+a.name, err)
	}
	// A kernel without this option keeps its default, which only gives up at another time.
	_ = l.id.SetAckTimeout(l.exponent)
	// No attribute tells how much a device takes inline, and bnxt_re refuses more without an errno.
	inline := a.inline
	l.qp, err = newQP(l.id, a.domain, a.cq, a.receives.srq, a.sendDepth, inline)
	for err != nil && inline > 0 {
		inline -= 32
		l.qp, err = newQP(l.id, a.domain, a.cq, a.receives.srq, a.sendDepth, inline)
	}
	if err != nil {
		return explain("make a queue pair on "+a.name, err)
	}
	a.inline, a.links[l.qp.Number] = inline, l
	l.adapter, l.lastSequence, l.requests = a, a.receives.lastSequence, make([]request, a.sendDepth)
	return nil
}

// The device repeats a packet after ackUnit << exponent.
const ackUnit = 4096 * time.Nanosecond

// ackExponent gives the shortest wait for an acknowledgement with which the
// device's retries outlast timeout.
func ackExponent(timeout time.Duration) uint8 {
	const most = 31
	exponent := uint8(1)
	for exponent < most && ibv.Retries*(ackUnit<<exponent) < timeout {
		exponent++
	}
	return exponent
}

func (l *link) establish(e ibv.Event) error {
	if !l.dialling {
		l.ready()
		return nil
	}
	theirVersion, features, _ := parseGreeting(e.Private)
	if theirVersion != version {
		return transport.Faultf(transport.ErrRefused, "the program that listens at %s is not xfab", l.remote).Try("check the port")
	}
	if err := l.setAccess(0); err != nil {
		return err
	}
	l.agree(features)
	l.ready()
	l.dialling = false
	l.events.Connected()
	return nil
}

// ready lets requests flow. A listener learns it from the connection manager or
// from the first frame, whichever is faster.
func (l *link) ready() {
	if l.established {
		return
	}
	l.established = true
	// The connection manager makes a sender that finds no buffer wait 655 ms.
	// Where the device refuses to change that, the link is slower under load, but correct.
	const wait640us = 12
	_ = l.qp.SetRNRTimer(wait640us)
	l.schedule()
}

// fail notes the first reason for the link's end, which Poll then reports.
func (l *link) fail(why error) {
	if l.failure != nil || l.closed {
		return
	}
	var fault *transport.Fault
	if !l.dialling && !errors.Is(why, transport.ErrPeerLost) && errors.As(why, &fault) {
		why = &transport.Fault{Kind: transport.ErrPeerLost, Cause: fault.Cause, Remedy: fault.Remedy}
	}
	l.failure = why
	l.device.failing = append(l.device.failing, l)
}

func (l *link) reportFailure() {
	if l.adapter != nil && !l.closed {
		// The peer's last frames may still be behind the news of its leaving.
		l.adapter.collectAll()
		l.adapter.dispatch()
	}
	if !l.closed {
		l.events.Failed(l.failure)
	}
}

func (l *link) Info() transport.ConnInfo {
	info := transport.ConnInfo{Remote: l.remote, Send: name, Receive: name, Bulk: name}
	if l.adapter != nil {
		info.Device = l.adapter.name
	}
	return info
}

func (l *link) Close() {
	l.closed = true
	for id, owner := range l.device.probes {
		if owner == l {
			l.device.endProbe(id)
		}
	}
	l.disconnect()
}

func (l *link) disconnect() {
	delete(l.device.links, l.id)
	a := l.adapter
	if a == nil {
		l.id.Close()
		return
	}
	l.id.Disconnect()
	// Some devices drop a queue pair's completions with it, and those name receive buffers.
	a.collectAll()
	l.id.Close()
	a.collectAll()
	delete(a.links, l.qp.Number)
	l.abandon()
	if len(a.links) == 0 {
		a.receives.stop()
	}
}
