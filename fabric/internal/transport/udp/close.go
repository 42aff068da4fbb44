package udp

import (
	"cmp"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

var (
	errClosed     = transport.Faultf(transport.ErrClosed, "this side closed the connection")
	errPeerClosed = transport.Faultf(transport.ErrPeerClosed, "the peer closed the connection")
)

// Close implements transport.Conn. The session ends when the peer has the whole stream.
func (s *session) Close() {
	switch s.state {
	case dialing:
		s.end(nil, 0)
	case open:
		s.state, s.life.upkeepAt = closing, 0
		s.stopAccesses(errClosed)
		s.out.finish()
		s.schedule()
	}
}

// Abort implements transport.Conn.
func (s *session) Abort() { s.end(nil, wire.AbortClosed) }

// aborted takes the peer's word that it has cut the session.
func (s *session) aborted(reason wire.AbortReason) {
	why := transport.Faultf(transport.LostCut, "%s cut the connection", s.remote)
	switch reason {
	case wire.AbortSilence:
		why.Cause += " because it heard nothing from this side"
		why.Remedy = "check whether this process was stopped, or a firewall drops its packets"
	case wire.AbortViolation:
		why.Cause += " because it could not read what this side sent"
	case wire.AbortNoXDP:
		why.Cause += ` because its back end is "xdp" and it cannot use AF_XDP`
		why.Remedy = `run "xfab doctor" there`
	}
	s.end(why, 0)
}

// receiveReset takes the word of the peer's host that it has no such session.
func (s *session) receiveReset(h wire.Header, packet []byte) {
	if !s.t.secret.checkReset(h, packet, s.peer) {
		s.t.drops[dropHandshake]++
		return
	}
	s.end(transport.Faultf(transport.LostGone, "%s no longer knows this connection: it has restarted, or gave this side up", s.remote).
		Try("connect again"), 0)
}

// violate cuts off a peer that has broken the protocol.
func (s *session) violate(what string) {
	s.t.drops[dropMalformed]++
	s.end(transport.Faultf(transport.LostProtocol, "%s broke the protocol: %s", s.remote, what), wire.AbortViolation)
}

// end stops all access to memory. The next tick tells the engine why, and the
// peer reason, if that is not zero.
func (s *session) end(why error, reason wire.AbortReason) {
	switch s.state {
	case ending, ended:
		return
	case closing:
		why = nil
	}
	s.state, s.why, s.abort = ending, why, reason
	s.stopAccesses(cmp.Or[error](why, errClosed))
	s.t.timers.Set(&s.timer, 0)
}

func (s *session) stopAccesses(why error) {
	s.failDirect(why)
	s.call.finish()
	s.route.Serve(false)
}

// dismantle sends the last word, once, and frees all. If the word is lost the peer gets a reset.
func (s *session) dismantle(now mono.Time) {
	t := s.t
	if s.dial == nil && (s.abort != 0 || s.ackAt != mono.Never) {
		s.signals, s.ackAt = signals{}, now
		s.sendSignals(now)
	}
	s.state = ended
	t.port.Flush()
	s.route.Close()
	s.withdrawGrant(now)
	s.freeSendStream()
	for len(s.in.early) > 0 {
		s.dropFirstEarly()
	}
	s.in, s.flight = receiveStream{}, flight{}
	t.timers.Stop(&s.timer)
	if delete(t.sessions, s.id); t.latest == s {
		t.latest = nil
	}
}
