package session

import (
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

var (
	errClosed     = transport.Faultf(transport.ErrClosed, "this side closed the connection")
	errPeerClosed = transport.Faultf(transport.ErrPeerClosed, "the peer closed the connection")
)

// Close implements transport.Conn. The session ends when the peer has the whole stream.
func (s *Session) Close() {
	switch s.state {
	case dialing:
		s.end(nil, 0)
	case open:
		s.state = closing
		s.life.choreAt = min(s.life.choreAt, s.life.sentAt)
		s.failOps(errClosed)
		s.stopServing()
		s.out.reserve(s.host, wire.RecordHeader, true)
		s.out.bytes = wire.AppendRecord(s.out.bytes, wire.Finish, 0)
		s.Stir()
	}
}

// Abort implements transport.Conn.
func (s *Session) Abort() { s.end(nil, wire.AbortClosed) }

// Cut ends the session here and now, and raises no event.
func (s *Session) Cut(now mono.Time) {
	s.Abort()
	s.dismantle(now)
}

// finished takes the end of the peer's stream.
func (s *Session) finished() { s.end(errPeerClosed, 0) }

// aborted takes the peer's word that it has cut the session.
func (s *Session) aborted(reason wire.AbortReason) {
	why := transport.Faultf(transport.ErrPeerLost, "%s cut the connection", s.remote)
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
func (s *Session) receiveReset(packet []byte) {
	if !s.host.Secret.checkReset(packet) {
		s.host.Drops[DropHandshake]++
		return
	}
	s.end(transport.Faultf(transport.ErrPeerLost, "%s no longer knows this connection: it has restarted, or gave this side up", s.remote).
		Try("connect again"), 0)
}

// violate cuts off a peer that has broken the protocol.
func (s *Session) violate(what string) {
	s.host.Drops[DropMalformed]++
	s.end(transport.Faultf(transport.ErrPeerLost, "%s broke the protocol: %s", s.remote, what), wire.AbortViolation)
}

// end stops all access to memory. The next Tick tells the owner why, and the
// peer reason, if that is not zero.
func (s *Session) end(why error, reason wire.AbortReason) {
	switch s.state {
	case ending, ended:
		return
	case closing:
		why = nil
	}
	s.state, s.why, s.abort = ending, why, reason
	s.failOps(s.failure())
	s.stopServing()
	s.Stir()
}

// failure is the error of operations that can no longer be carried out.
func (s *Session) failure() error {
	if s.why == nil {
		return errClosed
	}
	return s.why
}

func (s *Session) finish(now mono.Time) {
	s.dismantle(now)
	s.Events.Ended(s.why)
}

// dismantle sends the last word, once. If that is lost the peer gets a reset.
func (s *Session) dismantle(now mono.Time) {
	if s.dial != nil {
		s.stopDialing()
	} else if s.abort != 0 || s.ackAt != 0 {
		s.small.ping = false
		s.sendSignals(now, s.small)
	}
	s.state = ended
	s.host.sessions--
	s.host.Port.Flush()
	s.route.Close()
	s.out.free(s.host)
	s.in.free(s.host)
	s.repairs, s.transfers = pieces{}, pieces{}
	for i := range s.lanes {
		s.lanes[i] = lane{id: s.lanes[i].id, usable: s.lanes[i].usable, rtt: s.lanes[i].rtt, mtu: s.lanes[i].mtu}
	}
	s.ops = initiator{}
}
