package session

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
	// probesPerTimeout is how many pings a silent peer is sent in one PeerTimeout, at least.
	probesPerTimeout = 16
	// A peer has these times to belie ICMP's word that its port is closed. On another
	// host a firewall may have said it, behind which the peer lives and is soon heard.
	localRefusalGrace, minRefusalGrace = 250 * time.Millisecond, time.Second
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
	// lastCallAt dates the first probe past the deadline.
	lastCallAt mono.Time
	// refusedAt dates the first word of the peer's own host that its port is closed.
	refusedAt mono.Time
	// bounce is the network's latest complaint since the peer was heard.
	bounce   error
	reporter netip.Addr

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
	return liveness{heardAt: now, sentAt: now, pause: pause, choreAt: now.Add(min(timeout/probesPerTimeout, trimAfter))}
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
	if now.Sub(v.choreAt) > s.host.PeerTimeout/8 {
		v.graceUntil = now.Add(s.host.PeerTimeout / 2)
		v.choreAt = now
	}
}

// deadline is when the session ends unless the peer shows more life. It counts from
// the first packet that went unanswered, since the peer was not asked before that.
func (s *Session) deadline() mono.Time {
	v, deadline := &s.life, mono.Never
	for _, since := range [...]mono.Time{v.unansweredSince, v.stalledSince, v.offXDPSince, v.closingSince} {
		if since != 0 {
			deadline = min(deadline, max(since.Add(s.host.PeerTimeout), v.graceUntil))
		}
	}
	if v.refusedAt != 0 {
		return min(deadline, v.refusedAt.Add(s.refusalGrace()))
	}
	return deadline
}

func (s *Session) refusalGrace() time.Duration {
	if s.path.SameHost {
		return localRefusalGrace
	}
	return max(3*s.peer.PeerTimeout/probesPerTimeout, minRefusalGrace)
}

// lastCall probes a peer whose deadline has passed, since an outage may have ended
// after the probe before. It returns when to look again, or now if the peer is lost.
func (s *Session) lastCall(now mono.Time) mono.Time {
	const probes = 4
	v := &s.life
	if v.lastCallAt == 0 {
		v.lastCallAt = now
	}
	wait := max(s.host.PeerTimeout/32, min(2*s.small.rtt.patience(), s.host.PeerTimeout/16))
	if now.Sub(v.lastCallAt) >= wait {
		return now
	}
	for i := range s.lanes {
		s.lanes[i].ping = true
	}
	return now.Add(wait/probes + 1)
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
	case v.refusedAt != 0 && s.path.SameHost:
		why = lost("nothing listens at %s any more", s.remote).Try("its process has ended: see why, then connect again")
	case v.refusedAt != 0:
		why = lost("%s is silent, and its host says that the port is closed", s.remote).
			Try("either its process has ended, or its firewall rejects UDP port %d", s.remote.Port())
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
		return fmt.Sprintf(" (%v reports: %v)", s.life.reporter, bounce)
	}
	return ""
}

// Bounced takes the network's complaint a about a packet of ours.
// Anyone on the path can forge one, so an open session takes it only as a hint.
func (s *Session) Bounced(now mono.Time, a *netio.Arrival) {
	v := &s.life
	switch {
	case a.Remote != s.remote || s.state >= ending || errors.Is(a.ICMP, syscall.EMSGSIZE):
		return
	case s.state == dialing:
		s.dialBounced(a)
	case !s.refusedByPeer(a):
		v.bounce, v.reporter = a.ICMP, a.Reporter
	case s.state == closing && s.path.SameHost:
		s.end(nil, 0)
	case v.refusedAt == 0:
		v.refusedAt = now
		v.choreAt = min(v.choreAt, s.deadline())
	}
	s.Stir()
}

// refusedByPeer is whether the peer's own host, and no router, says that its port is closed.
func (s *Session) refusedByPeer(a *netio.Arrival) bool {
	return errors.Is(a.ICMP, syscall.ECONNREFUSED) && (s.path.SameHost || a.Reporter == s.remote.Addr().WithZone(""))
}

// mayCarryData is false while a strict session waits for AF_XDP.
func (s *Session) mayCarryData() bool { return !s.host.Strict || s.path.XDP || s.path.SameHost }
