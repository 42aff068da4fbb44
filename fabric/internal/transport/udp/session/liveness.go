package session

import (
	"errors"
	"syscall"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

const (
	// keepalives is how many pings a silent peer is sent in one PeerTimeout, at least.
	keepalives = 8
	// kernelRefresh keeps the kernel lane known to stateful firewalls, which
	// see nothing of the fast one.
	kernelRefresh = 10 * time.Second
	// refusalGrace is how long a peer has to belie ICMP's word that its port is closed.
	refusalGrace = 250 * time.Millisecond
	// trimAfter is how long a session keeps its buffers without data.
	trimAfter = 100 * time.Millisecond
	// strictRecheck is how often a strict session looks whether AF_XDP is back.
	strictRecheck = 500 * time.Microsecond
)

// liveness is what a session knows of whether its peer is still there. A time
// that is zero does not apply.
type liveness struct {
	heardAt, sentAt mono.Time
	// unansweredSince dates the first packet sent since the last acknowledgement,
	// stalledSince the same for data, and offXDPSince a strict session's wait.
	unansweredSince, stalledSince, offXDPSince mono.Time
	// closingSince dates Close.
	closingSince mono.Time
	// refusedAt dates ICMP's first word that the peer's port is closed.
	refusedAt mono.Time
	// bounce is the network's latest complaint since the peer was heard.
	bounce error

	// pause is how long this end can have said nothing before the peer may have given up.
	pause time.Duration
	// challenging holds the peer's data off until it acknowledges a number from challenge on.
	challenging bool
	challenge   [wire.Lanes]uint64
	// graceUntil gives the peer time to answer after this end has overslept.
	graceUntil mono.Time

	// choreAt is when the slow timers are next looked at.
	choreAt mono.Time
	// worked is whether data has passed since workedAt.
	worked   bool
	workedAt mono.Time
}

func newLiveness(now mono.Time, timeout, peerTimeout time.Duration) liveness {
	pause := max(min(timeout, peerTimeout)/2, time.Millisecond)
	return liveness{heardAt: now, sentAt: now, pause: pause, choreAt: now.Add(min(timeout/keepalives, trimAfter))}
}

func (v *liveness) heard(now mono.Time) {
	v.heardAt, v.refusedAt, v.bounce = now, 0, nil
}

// answered notes that the peer has had the packets of a lane up to top.
func (v *liveness) answered(lane wire.Lane, top uint64) {
	if top > v.challenge[lane] {
		v.unansweredSince, v.challenging = 0, false
	}
}

// notePause finds out whether this end has been stopped for long.
func (s *Session) notePause(now mono.Time) {
	if s.paused(now) {
		s.wakeFromPause(now)
	}
}

func (s *Session) paused(now mono.Time) bool { return now.Sub(s.life.sentAt) > s.life.pause }

// wakeFromPause challenges the peer. What it sent meanwhile may belong to
// operations that it has since given up, and its silence may be ours.
func (s *Session) wakeFromPause(now mono.Time) {
	v := &s.life
	v.sentAt, v.challenging, s.small.ping = now, true, true
	for i := range s.lanes {
		v.challenge[i] = s.lanes[i].next
	}
	if now.Sub(v.choreAt) > s.host.PeerTimeout/keepalives {
		v.graceUntil = now.Add(s.host.PeerTimeout / 2)
		v.choreAt = now
	}
}

// deadline is when the session ends unless the peer shows more life.
func (s *Session) deadline() mono.Time {
	v := &s.life
	since := v.heardAt
	for _, t := range [...]mono.Time{v.unansweredSince, v.stalledSince, v.offXDPSince, v.closingSince} {
		if t != 0 {
			since = min(since, t)
		}
	}
	deadline := max(since.Add(s.host.PeerTimeout), v.graceUntil)
	if v.refusedAt != 0 {
		grace := refusalGrace
		if s.id.Listener() {
			// A NAT that has forgotten the dialer refuses too, until its next keepalive.
			grace += 2 * s.peer.PeerTimeout / keepalives
		}
		return min(deadline, v.refusedAt.Add(grace))
	}
	return deadline
}

// giveUp ends a session that has passed its deadline, and says which.
func (s *Session) giveUp(now mono.Time) {
	v, timeout := &s.life, s.host.PeerTimeout
	past := func(t mono.Time) bool { return t != 0 && now.Sub(t) >= timeout }
	lost := func(format string, args ...any) *transport.Fault {
		return transport.Faultf(transport.ErrPeerLost, format, args...)
	}
	var why *transport.Fault
	reason := wire.AbortSilence
	switch {
	case v.refusedAt != 0:
		why = lost("nothing listens at %s any more", s.remote).Try("its process has ended: see why, then connect again")
	case past(v.heardAt):
		why = lost("nothing was heard from %s for %v%s", s.remote, timeout, s.networkSays(v.bounce)).
			Try("check that its process is running and not stopped, and that the network is up")
	case past(v.offXDPSince):
		why, reason = lost("AF_XDP has been unavailable for %v: %s", timeout, s.path.Why).Try(tryAuto), wire.AbortNoXDP
	case s.host.Strict && !s.small.usable:
		why, reason = lost("%s", s.laneTrouble()).Try(tryAuto), wire.AbortNoXDP
	default:
		why = lost("%s is heard, but has not acknowledged what was sent to it for %v%s", s.remote, timeout, s.networkSays(nil)).
			Try("check for a firewall that drops UDP towards it")
	}
	s.end(why, reason)
}

const tryAuto = `use the back end "auto" to fall back to kernel UDP`

// networkSays is the end of a sentence about silence, if more is known.
func (s *Session) networkSays(bounce error) string {
	switch {
	case s.path.Err != nil:
		return " (" + s.path.Err.Error() + ")"
	case bounce != nil:
		return " (the network says: " + bounce.Error() + ")"
	}
	return ""
}

// Bounced takes the network's complaint a about our packet with the header h.
// Anyone on the path can forge one, so an open session takes it only as a hint.
func (s *Session) Bounced(now mono.Time, h wire.Header, a *netio.Arrival) {
	v := &s.life
	switch {
	case a.Remote != s.remote || s.state >= ending || errors.Is(a.Bounce, syscall.EMSGSIZE):
		return
	case s.state == dialing:
		s.dialBounced(a.Bounce)
	case !errors.Is(a.Bounce, syscall.ECONNREFUSED):
		v.bounce = a.Bounce
	case h.Lane() != s.small.id:
		// A firewall may refuse the kernel lane alone.
		s.small.ping = true
	case s.state == closing:
		s.end(nil, 0)
	case v.refusedAt == 0:
		v.refusedAt = now
		v.choreAt = min(v.choreAt, s.deadline())
	}
	s.Stir()
}

// mayCarryData is false while a strict session waits for AF_XDP.
func (s *Session) mayCarryData() bool { return !s.host.Strict || s.path.XDP || s.path.SameHost }
