package session

import (
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

const (
	// directTries is how often a direct request is sent before the stream takes over.
	directTries = 3
	// After directStrikes such operations in a row, direct requests pause: for
	// minDirectPause, and twice as long after each further one.
	directStrikes                  = 2
	minDirectPause, maxDirectPause = 100 * time.Millisecond, time.Minute
)

// directCall is the operation that travels outside the stream, so that the
// peer's XDP program can answer it. There is one at most, and only while no other
// is under way: several are better packed together, and a cancelled one must
// take effect first.
type directCall struct {
	// request has a zero Op while there is none.
	request wire.Request
	tries   int
	// retryAt is zero if the request is to be sent at once.
	retryAt mono.Time

	strikes int
	// paused is set until resumeAt, which the chores look at.
	paused   bool
	resumeAt mono.Time
}

// callDirect takes the request of a slot just claimed, if that can go direct.
func (s *Session) callDirect(r *wire.Request) bool {
	if r.Kind == wire.Write || r.Kind == wire.LongWrite || r.Length > wire.MaxDirectRead ||
		len(s.ops.slots)-len(s.ops.free) > 1 || !s.mayGoDirect() {
		return false
	}
	d := &s.call
	d.request, d.tries, d.retryAt = *r, 0, 0
	if r.Kind != wire.Read {
		d.request.Length = region.WordSize
	}
	return true
}

func (s *Session) mayGoDirect() bool {
	fast := &s.lanes[wire.FastLane]
	return s.state == open && s.peer.Features&wire.Direct != 0 && s.host.Secret == nil &&
		s.path.XDP && fast.usable && !s.call.paused && !s.life.challenging
}

// sendDirect sends the request, unless it has found company or its way has closed.
func (s *Session) sendDirect(now mono.Time) {
	d := &s.call
	var b []byte
	if s.mayGoDirect() && (d.tries > 0 || s.out.unsent() == 0) {
		b = s.route.Buffer(netio.Frame, wire.DirectSize(d.request.Length))
	}
	if b == nil {
		s.callByStream()
		return
	}
	s.route.Commit(len(d.request.AppendDirect(b[:0], s.id.Other())))
	s.countSent(netio.Frame, 1)
	if d.tries++; d.tries > 1 {
		s.traffic.Retransmits++
		s.host.Traffic.Retransmits++
	}
	d.retryAt, s.life.worked = now.Add(s.lanes[wire.FastLane].rtt.patience()), true
}

// callByStream makes the direct operation an ordinary one.
func (s *Session) callByStream() {
	r := &s.call.request
	s.out.reserve(s.host, r.Size()+1, true)
	if s.call.tries > 0 && r.Kind != wire.Read {
		s.out.bytes = r.AppendRepeat(s.out.bytes)
	} else {
		s.out.bytes = r.Append(s.out.bytes)
	}
	s.call.end()
}

func (d *directCall) end() { d.request.Op, d.retryAt = 0, 0 }

// directOverdue acts on a request that has had no answer.
func (s *Session) directOverdue(now mono.Time) {
	d := &s.call
	if d.retryAt = 0; d.tries < directTries {
		return
	}
	s.callByStream()
	// Some devices take XDP_TX's packets and deliver none.
	if d.strikes++; d.strikes >= directStrikes {
		d.paused = true
		d.resumeAt = now.Add(min(minDirectPause<<min(d.strikes-directStrikes, 16), maxDirectPause))
	}
}

// receiveDirectReply takes an answer, which is no sign that the peer's process lives.
func (s *Session) receiveDirectReply(packet []byte, a *netio.Arrival) (work bool) {
	var answer wire.DirectAnswer
	if err := answer.Parse(packet); err != nil || s.host.Secret != nil {
		s.dropDirect(err)
		return false
	}
	s.countReceived(a)
	d := &s.call
	d.strikes, d.paused = 0, false // even a late one shows that answers get through
	if answer.Op != d.request.Op || answer.Op == 0 || d.tries == 0 {
		s.host.Drops[DropDuplicate]++
		return false
	}
	if answer.ByProgram {
		s.traffic.Direct++
		s.host.Traffic.Direct++
	}
	if s.done(&answer.Reply) != nil {
		s.violate("it sent a malformed direct reply")
	}
	return true
}

// cancelDirect precedes Cancel. A copy of the request may be on its way, so the
// stream must settle it before anything that is posted later.
func (s *Session) cancelDirect(op *transport.RMA) {
	if id := s.call.request.Op; id != 0 && id == op.Scratch {
		s.callByStream()
	}
}
