package udp

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

const (
	// A peer has these times to belie ICMP's word that its port is closed. On another
	// host a firewall may have said it, behind which the peer lives and is soon heard.
	localRefusalGrace, minRefusalGrace = 250 * time.Millisecond, time.Second
	// portRecheck is how often this host is asked whether such a word is true.
	portRecheck = 50 * time.Millisecond
	// strictRecheck is how often a strict session looks whether AF_XDP is back.
	strictRecheck = time.Millisecond
)

// liveness is what a session knows of whether its peer is still there. A time
// in the past that is zero does not apply.
type liveness struct {
	heardAt, sentAt mono.Time
	// pause is how long this end can have said nothing before the peer may have given up.
	pause time.Duration
	// challengedAt holds the peer's data off until it answers a keepalive from then on.
	challengedAt mono.Time
	// dataAt is when data last passed, and idle whether that was long ago.
	dataAt mono.Time
	idle   bool
	// upkeepAt is when all that follows is next looked at.
	upkeepAt mono.Time

	// The latest keepalive that the kernel copied left at pingedAt, and the latest that was answered at answeredAt.
	startAt, pingedAt, answeredAt, retryAt mono.Time
	// peerInterval is how rarely the peer would like keepalives.
	peerInterval time.Duration

	// These began waits that end the session after PeerTimeout: for the answer to a
	// keepalive, for a strict session's AF_XDP, and for the end of Close.
	unansweredSince, offXDPSince, closingSince mono.Time
	// graceUntil gives the peer time to answer after this end has overslept.
	graceUntil mono.Time
	// lastCallAt dates the first keepalive past the deadline, and lastCalls counts them.
	lastCallAt mono.Time
	lastCalls  int

	// refusedAt dates the first word of the peer's own host that its port is closed.
	refusedAt, portCheckedAt mono.Time
	// icmp is the network's latest complaint since the peer was heard.
	icmp     error
	reporter netip.Addr
}

// start takes the shorter PeerTimeout of the two ends.
func (v *liveness) start(now mono.Time, timeout time.Duration) {
	*v = liveness{startAt: now, heardAt: now, sentAt: now, dataAt: now, upkeepAt: now, pause: max(timeout/2, time.Millisecond)}
}

func (v *liveness) heard(now mono.Time) {
	if v.heardAt = now; v.icmp != nil {
		v.refusedAt, v.icmp = 0, nil
	}
}

// work notes that data has passed.
func (v *liveness) work(now mono.Time) {
	if v.dataAt = now; v.idle {
		v.idle, v.upkeepAt = false, now
	}
}

// notePause finds out whether this end has been stopped for long.
func (s *session) notePause(now mono.Time) {
	if now.Sub(s.life.sentAt) > s.life.pause {
		s.wakeFromPause(now)
	}
}

// wakeFromPause challenges the peer. What it sent meanwhile may belong to
// operations that it has since given up, and its silence may be ours.
func (s *session) wakeFromPause(now mono.Time) {
	v := &s.life
	v.sentAt, v.challengedAt, v.upkeepAt, v.retryAt = now, now, now, now
	v.graceUntil = now.Add(s.t.cfg.PeerTimeout / 2)
	if v.unansweredSince == 0 {
		v.unansweredSince = now
	}
}

// checkLife ends a session whose peer is lost, or returns when to look again. A
// deadline counts from the first packet that went unanswered, since the peer was
// not asked before that.
func (s *session) checkLife(now mono.Time) mono.Time {
	v, timeout, deadline := &s.life, s.t.cfg.PeerTimeout, mono.Never
	if s.state == closing && v.closingSince == 0 {
		v.closingSince = now
	}
	if s.window.inFlight == 0 && s.flight.since != 0 && s.next >= s.granted {
		s.flight.since = now // Repairs wait for a grant, and that is no stall.
	}
	switch {
	case s.hasLink():
		v.offXDPSince = 0
	case s.xdpRefused():
		s.end(noXDP(s.remote, s.path), wire.AbortNoXDP)
		return mono.Never
	case v.offXDPSince == 0 && s.unsent() > 0:
		v.offXDPSince = now
	}
	for _, since := range [...]mono.Time{v.unansweredSince, s.flight.since, s.call.since, v.offXDPSince, v.closingSince} {
		if since != 0 {
			deadline = min(deadline, max(since.Add(timeout), v.graceUntil))
		}
	}
	if v.refusedAt != 0 {
		deadline = min(deadline, v.refusedAt.Add(s.refusalGrace()))
	}
	if deadline <= now {
		return s.lastCall(now)
	}
	if v.lastCallAt = 0; v.offXDPSince != 0 {
		return min(deadline, now.Add(max(strictRecheck, now.Sub(v.offXDPSince)/8)))
	}
	return deadline
}

func (s *session) refusalGrace() time.Duration {
	if s.path.SameHost {
		return localRefusalGrace
	}
	return max(3*s.peer.PeerTimeout/keepalivesPerTimeout, 3*s.idleInterval()/2, minRefusalGrace)
}

// lastCall probes a peer whose deadline has passed, since an outage may have ended
// after the probe before, or this side may have had no room for the answers. By
// default it outlasts the second that ARP may then take to find a host again.
func (s *session) lastCall(now mono.Time) mono.Time {
	v, timeout := &s.life, s.t.cfg.PeerTimeout
	overflowing := s.t.overflowing(now)
	if v.lastCallAt == 0 {
		v.lastCallAt, v.lastCalls = now, 0
	}
	wait, gap, waited := timeout/4, timeout/64, now.Sub(v.lastCallAt)
	if v.refusedAt != 0 {
		gap = min(gap, localRefusalGrace/4)
		wait = 2 * gap
	}
	if waited >= wait && (!overflowing || waited >= timeout) {
		s.giveUp(now)
		return mono.Never
	}
	if due := int(waited/gap) + 1; due > v.lastCalls {
		g := s.signal()
		g.keepalive, g.bySocket, v.lastCalls = true, true, due
		if s.call.since != 0 {
			s.call.retryAt = now
		}
	}
	return v.lastCallAt.Add(time.Duration(v.lastCalls) * gap)
}

// overflowing tells whether the socket or a ring has been dropping packets, as far
// as calls of it have shown.
func (t *Transport) overflowing(now mono.Time) bool {
	recently := t.cfg.PeerTimeout / keepalivesPerTimeout
	if since := now.Sub(t.overflow.lookedAt); since >= recently/8 {
		count := t.port.Overflows()
		if count != t.overflow.count && since < recently {
			t.overflow.at = now
		}
		t.overflow.count, t.overflow.lookedAt = count, now
	}
	return now.Sub(t.overflow.at) < recently
}

// giveUp ends a session that has passed its deadline, and says which.
func (s *session) giveUp(now mono.Time) {
	v, timeout := &s.life, s.t.cfg.PeerTimeout
	past := func(t mono.Time) bool { return t != 0 && now.Sub(t) >= timeout }
	var why *transport.Fault
	reason := wire.AbortSilence
	switch {
	case v.refusedAt != 0 && s.path.SameHost:
		why = transport.Faultf(transport.LostGone, "nothing listens at %s any more", s.remote).
			Try("its process has ended, or closed the endpoint: see why, then connect again")
	case v.refusedAt != 0:
		why = transport.Faultf(transport.LostGone, "%s is silent, and its host says that the port is closed", s.remote).
			Try("either its process has ended, or its firewall rejects %s port %d", s.t.protocol, s.remote.Port())
	case past(v.heardAt):
		why = transport.Faultf(transport.LostSilent, "nothing was heard from %s for %v%s", s.remote, timeout, s.networkSays()).
			Try("check that its process is running and not stopped, and that the network is up")
	case v.unansweredSince == 0 && past(v.offXDPSince):
		why, reason = transport.Faultf(transport.LostLink, "AF_XDP has been unavailable for %v: %s", timeout, s.path.Why).Try(tryAuto), wire.AbortNoXDP
	case v.unansweredSince == 0 && s.t.strict && s.link.bypassFails():
		why, reason = transport.Faultf(transport.LostLink, bypassUnanswered).Try(tryAuto), wire.AbortNoXDP
	default:
		why = transport.Faultf(transport.LostSilent, "%s is heard, but has not acknowledged what was sent to it for %v%s", s.remote, timeout, s.networkSays()).
			Try("check for a firewall that drops %s towards it", s.t.protocol)
	}
	s.end(why, reason)
}

const tryAuto = `use the back end "auto" to fall back to kernel UDP`

// networkSays is the end of a sentence about silence, if more is known.
func (s *session) networkSays() string {
	switch v := &s.life; {
	case s.path.Err != nil:
		return " (" + s.path.Err.Error() + ")"
	case v.icmp != nil:
		return fmt.Sprintf(" (%v reports: %v)", v.reporter, v.icmp)
	}
	return ""
}

// receiveICMP takes the network's complaint about a packet of ours. Anyone on the
// path can forge one, so an open session takes it only as a hint.
func (s *session) receiveICMP(now mono.Time, a *netio.Arrival) {
	v := &s.life
	switch {
	case a.Remote != s.remote || s.state >= ending || errors.Is(a.ICMP, syscall.EMSGSIZE):
		return
	case s.state == dialing:
		s.dialRefused(a)
	case v.refusedAt == 0 && s.refusedByPeer(a) && s.mayBeClosed(now):
		v.refusedAt, v.upkeepAt = now, now
	}
	if v.icmp, v.reporter = a.ICMP, a.Reporter; v.refusedAt != 0 && s.state == closing && s.path.SameHost {
		s.end(nil, 0)
	}
}

// mayBeClosed is false unless a refusal from the peer's address can be taken at its word.
func (s *session) mayBeClosed(now mono.Time) bool {
	switch v := &s.life; {
	case s.peer.Addr != s.remote.Addr().WithZone(""):
		return false // The address is that of a router that translates.
	case !s.path.SameHost:
		return true
	case now.Sub(v.portCheckedAt) < portRecheck:
		return false
	}
	s.life.portCheckedAt = now
	return s.t.port.Unbound(s.peer.Port)
}

// refusedByPeer is whether ICMP says, from the peer's own address, that its port is closed.
func (s *session) refusedByPeer(a *netio.Arrival) bool {
	return errors.Is(a.ICMP, syscall.ECONNREFUSED) && (s.path.SameHost || a.Reporter == s.remote.Addr().WithZone(""))
}
