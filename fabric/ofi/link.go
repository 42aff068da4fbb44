//go:build ofi && linux && cgo

package ofi

import (
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/rdma"
	"github.com/xfab-io/xfab/internal/mono"
)

// The limits on what one link has with the provider. Its first packet and its
// first transfer need no share of what all links may use together, so peers
// that have stalled cannot starve the rest.
const (
	maxLinkOperations = 96
	maxLinkBytes      = 4 << 20

	probeInterval = 20 * time.Millisecond
)

// link is a rdma.Link. stream.go has its frames and transfer.go its RMA.
type link struct {
	d         *device
	id        uint64
	remote    netip.AddrPort
	ev        rdma.LinkEvents
	closeConn func()
	dialed    bool

	// These come from the peer's greeting.
	peer   *address
	peerID uint64
	conn   bootstrapConn
	device string
	rings  bool // it needs doorbells
	rangAt mono.Time

	// A dialer is probing, and a listener expecting, until the fabric has carried a packet.
	probing, expecting     bool
	closed                 bool
	probingSince, probedAt mono.Time
	failure                error // found outside Poll, which reports it
	heard                  mono.Time

	stream

	posted             []*slot
	postedBytes        int
	packets, transfers int       // among posted
	refusedAt          mono.Time // since when the provider has put transfers off, or zero
	wantsRoom          bool      // Writable is owed
	dirty, waiting     bool      // it is in that list of the device
}

func (d *device) newLink(remote netip.AddrPort) *link {
	// The id is random so that a packet of an earlier link, or life, finds none.
	return &link{d: d, id: rand.Uint64(), remote: remote, device: d.cfg.Device, probingSince: mono.Now()}
}

func (l *link) Info() transport.ConnInfo {
	name := l.d.cfg.Name
	return transport.ConnInfo{Remote: l.remote, Device: l.device, Send: name, Receive: name, Bulk: name, Why: l.d.profile.why}
}

// hasRoom reports whether the link may post one more operation of a kind, of which it has so many.
func (l *link) hasRoom(posted int) bool {
	d := l.d
	if d.operations >= d.provider.sendQueue {
		return false
	}
	return posted == 0 || len(l.posted) < maxLinkOperations && l.postedBytes < maxLinkBytes &&
		d.operations < d.provider.sendQueue/2 && d.slots.used-d.abandoned < d.cfg.Budget/2
}

// slot returns the memory for such an operation, or nil and has the link retried.
func (l *link) slot(posted, size int) (s *slot, err error) {
	if l.failure == nil && l.hasRoom(posted) {
		s, err = l.d.slots.take(size)
	}
	if s == nil {
		l.wait()
	}
	return s, err
}

// start posts an operation in s, or gives s back and has the link retried.
func (l *link) start(posted *int, v verb, s *slot, n int, addr, key uint64) bool {
	d := l.d
	switch err := d.provider.post(v, s, n, l.peer.fabric, addr, key); {
	case err == 0:
		s.posted, s.link, s.peer, s.index = true, l, l.peer, len(l.posted)
		l.posted = append(l.posted, s)
		l.postedBytes += len(s.data)
		*posted++
		l.peer.posted++
		d.operations++
		l.ring()
		return true
	case err != errAgain && !s.probe:
		l.failure = l.brokenFault(err)
	}
	d.slots.give(s)
	l.ring() // the provider may need the peer's help to connect
	l.wait()
	return false
}

// completed takes a slot of this link back from the provider.
func (l *link) completed(s *slot, err error) {
	last := l.posted[len(l.posted)-1]
	l.posted[s.index], last.index = last, s.index
	l.posted = l.posted[:len(l.posted)-1]
	l.postedBytes -= len(s.data)
	l.d.operations--
	t, probe := s.transfer, s.probe
	if t == nil {
		l.packets--
	} else if l.transfers--; err == nil {
		collect(s)
	}
	l.d.slots.give(s)
	switch {
	case err != nil && !probe:
		l.fail(l.brokenFault(err))
	case t != nil:
		l.ev.Done(t)
	}
}

// wait has retry called by a later Poll.
func (l *link) wait() {
	if !l.waiting {
		l.waiting = true
		l.d.waiting = append(l.d.waiting, l)
	}
}

// retry takes up whatever could not be done before.
func (l *link) retry() {
	d := l.d
	timeout := d.cfg.PeerTimeout
	switch {
	case l.closed:
		return
	case l.failure != nil:
		l.fail(l.failure)
		return
	case l.probing && d.now.Sub(l.probingSince) > timeout*8/10: // before the dial's own limit, which would say less
		l.fail(l.unansweredFault())
		return
	case l.probing:
		l.probe()
		return
	case l.refusedAt != 0 && d.now.Sub(l.refusedAt) > timeout: // keepalives notice the same of packets
		l.fail(transport.Faultf(transport.LostSilent, "%s has taken no operation for %v in %v", d.provider.title, l.remote, timeout).
			Try("check that the peer's process runs and the fabric is up"))
		return
	}
	if l.expecting {
		l.wait() // rxm takes up a new connection only now and then, whatever its descriptor says
	}
	l.flush()
	if l.wantsRoom {
		l.wantsRoom = false
		l.ev.Writable()
	}
	if !l.wantsRoom {
		l.refusedAt = 0 // what was refused has been cancelled
	}
}

// probe asks the peer for a sign of life over the fabric. It is repeated because
// a provider may lose it with a connection that an earlier link left behind.
func (l *link) probe() {
	if l.d.now.Sub(l.probedAt) >= probeInterval && l.packets == 0 && l.sendPacket(packetProbe, nil) {
		l.probedAt = l.d.now
	}
	l.wait()
}

func (l *link) unansweredFault() error {
	fault := transport.Faultf(transport.ErrUnreachable, "%v answers over TCP, but nothing came back over %s", l.remote, l.d.provider.title)
	if l.d.profile.gni { // cookies are compared only where both sides know theirs
		return fault.Try(shareCookie)
	}
	if l.d.profile.cxi { // the VNIs are known to match
		return fault.Try("check that both hosts are on one fabric, and that its switches admit the VNI %d", l.d.profile.cookie)
	}
	return fault.Try("check that both hosts are on one fabric, and that no firewall stops the provider's own ports")
}

func (l *link) brokenFault(err error) error {
	return transport.Faultf(transport.ErrPeerLost, "%s failed an operation to %v: %v", l.d.provider.title, l.remote, err).
		Try("check that the peer's process runs and the fabric is up")
}

// lost follows the end of the bootstrap connection.
func (l *link) lost() {
	if l.probing {
		l.fail(transport.Faultf(transport.ErrRefused, "%v hung up while connecting", l.remote))
		return
	}
	l.fail(transport.Faultf(transport.LostGone, "%v has gone: its process ended, or it gave this side up", l.remote))
}

// fail is called only from inside Poll.
func (l *link) fail(why error) {
	if !l.closed {
		l.ev.Failed(why)
	}
}

func (l *link) Close() {
	d := l.d
	l.closed = true
	delete(d.links, l.id)
	l.closeConn()
	l.releaseBuffer()
	l.early, l.partial = nil, nil
	// What the provider still has no longer counts against the living.
	for _, s := range l.posted {
		s.link, s.transfer = nil, nil
	}
	d.operations -= len(l.posted)
	d.abandoned += l.postedBytes
	l.posted = nil
	if l.peer != nil {
		if d.profile.overIP && !d.layered && d.now.Sub(l.heard) > d.cfg.PeerTimeout/2 {
			// Half a packet of a silent peer keeps its receive until TCP gives up.
			_ = d.addReceive() // the others still work
		}
		l.peer.links--
		d.forget(l.peer)
	}
}
