package udp

import (
	"net/netip"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

type state uint8

const (
	dialing state = iota
	open
	closing // delivering what was sent before Close
	ending  // over, but Ended is yet to be raised
	ended
)

// session is one end of a connection: a transport.DataConn and a transport.RMAConn.
// A time at which it has something to do is mono.Never while there is nothing.
type session struct {
	t      *Transport
	events transport.Events
	id     wire.SessionID
	state  state
	// scheduled is set while it is in line to transmit.
	scheduled bool
	// admitted is whether the peer may make direct requests.
	admitted bool
	// timer is never later than due.
	timer container.Timer[*session]

	remote         netip.AddrPort
	route          netio.Route
	path           *netio.Path
	sealer, opener *wire.Protection

	// next is the number of the next packet out, and seen follows the largest in.
	next, seen uint64
	// oldest is the first number in whose packet an acknowledgement can still be
	// told from one that has come round again, and nextOldest will be.
	oldest, nextOldest uint64
	// granted is the first number that may carry no data. asked is set while the
	// peer knows, or will, that this side has more to send.
	granted uint64
	asked   bool
	// ackAt is when an acknowledgement must leave.
	ackAt mono.Time

	out    sendStream
	in     receiveStream
	flight flight
	window congestion
	rtt    rtt
	grant  grant
	link   link
	life   liveness

	traffic transport.Traffic
	signals signals
	call    directCall
	move    migration

	peer wire.Params
	note note
	dial *dialer
	// accept is kept, to be repeated, until the dialer is heard.
	accept []byte
	// why and abort are what this end and the peer are told of the ending.
	why   error
	abort wire.AbortReason
}

func (t *Transport) newSession(id wire.SessionID, remote netip.AddrPort, route netio.Route) *session {
	s := &session{t: t, id: id, remote: remote, route: route, path: route.Path(), ackAt: mono.Never}
	s.timer.Item, s.grant.packetSize = s, unaskedSize
	s.flight.lossAt, s.flight.probeAt, s.grant.expiry, s.call.retryAt = mono.Never, mono.Never, mono.Never, mono.Never
	t.sessions[id] = s
	t.timers.Set(&s.timer, 0)
	return s
}

// establish opens the session after its handshake.
func (s *session) establish(now mono.Time, peer wire.Params, keys *keyPair) {
	s.state, s.peer = open, peer
	if keys != nil {
		s.sealer, s.opener = wire.NewProtection(keys.send), wire.NewProtection(keys.receive)
	}
	s.life.start(now, min(s.t.cfg.PeerTimeout, peer.PeerTimeout))
	s.startPath(now)
}

// schedule puts the session in line to transmit.
func (s *session) schedule() {
	if !s.scheduled {
		s.scheduled = true
		s.t.ready.Push(s)
	}
}

// due is when tick is next needed.
func (s *session) due() mono.Time {
	switch {
	case s.state == ending || s.call.failed.Len() > 0 || s.out.refusedData && s.state == open && s.wantsData():
		return 0
	case s.state == dialing:
		return min(s.dial.retryAt, s.dial.deadline)
	}
	return min(s.life.upkeepAt, s.ackAt, s.flight.probeAt, s.flight.lossAt, s.window.heldUntil, s.grant.expiry, s.call.retryAt)
}

// rearm brings the timer forward to when the session is due. One that is put off
// is left to run out, which is cheaper.
func (s *session) rearm() {
	if due := s.due(); due < s.timer.At() {
		s.t.timers.Set(&s.timer, due)
	}
}

// tick runs the timers that are due, and reports whether it raised events.
func (s *session) tick(now mono.Time) (raised bool) {
	switch s.state {
	case dialing:
		s.tickDialing(now)
	case open, closing:
		s.notePause(now)
		if s.flight.lossAt <= now {
			s.detectLoss(now, 0)
		}
		if s.flight.probeAt <= now {
			s.flight.probeAt = mono.Never
			s.doubt(now)
		}
		if s.grant.expiry <= now {
			s.withdrawGrant(now)
			s.doubt(now) // The grant may have been lost, and the answer tells the backlog again.
		}
		if s.life.upkeepAt <= now {
			s.upkeep(now)
		}
		raised = s.out.refusedData && s.raiseWritable()
	}
	for s.call.failed.Len() > 0 {
		raised = true
		s.events.Completed(s.call.failed.Pop())
	}
	if s.state == ending {
		s.dismantle(now)
		s.events.Ended(s.why)
		return true
	}
	s.schedule()
	return raised
}
