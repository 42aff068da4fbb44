package session

import (
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

// Between a request's arrival and its answer's leaving, every instruction is
// latency, and afterwards none is. So the plain packets of an exchange take short
// cuts through receive.go and send.go, and the bookkeeping follows.

// heldAck is an acknowledgement that has arrived and has not been applied.
type heldAck struct {
	lane  *lane // nil if there is none
	at    mono.Time
	frame [wire.PlainAckSize]byte
}

// receivePlain is receiveData for a lane's next packet. It declines unless that
// comes from the usual address, with the next bytes of the stream.
func (s *Session) receivePlain(now mono.Time, h wire.Header, p wire.Plain, a *netio.Arrival) (taken bool) {
	l, in, data := &s.lanes[h.Lane()], &s.in, p.Data()
	honest := p.Received() <= s.out.sent && wire.Expand(p.Largest(), l.next) < l.next
	if !honest || p.Offset() != in.consumed || in.len() > 0 ||
		s.state != open || s.life.challenging || s.paused(now) || a.Remote != s.remote {
		return false
	}
	s.heard(now, h, a)
	s.held.lane, s.held.at, s.held.frame = l, now, p.Ack()
	if p.Received() > s.out.acked {
		s.delivered(p.Received())
	}
	s.life.worked = true
	in.got.whole += uint64(len(data))
	in.keepRest(s.host, data, s.readRecords(data))
	l.seen.add(now, l.seen.next)
	s.oweAck(now, l, h.Flags&wire.AckNow != 0)
	return true
}

// Settle does what Receive has put off. It may Stir, and precedes Due.
func (s *Session) Settle() {
	if s.held.lane != nil {
		s.applyHeld()
	}
}

func (s *Session) applyHeld() {
	l := s.held.lane
	if s.held.lane = nil; s.state >= ending {
		return
	}
	if s.acknowledged(s.held.at, l, s.held.frame[:]); s.restless(s.held.at) {
		s.Stir()
	}
}

// Hurry sends the stream and flushes the port, if that takes one plain packet on
// a path that is all but idle. Transmit must still follow.
func (s *Session) Hurry(now mono.Time) {
	l, o := s.small, &s.out
	if s.state != open || !s.mayCarryData() || s.paused(now) || s.call.request.Op != 0 {
		return
	}
	data := o.from(o.sent)
	size := wire.PlainSize + len(data) + l.sealer.Overhead()
	plain := len(data) > 0 && size <= s.packetSize(l) && l.seen.owed && l.seen.stale && !s.other(l).seen.owed
	if !plain || l.outstanding >= 2 || o.refused || !s.window.calm(charge(uint16(size))) {
		return
	}
	via := l.via()
	b := s.route.Buffer(via, size)
	if b == nil {
		return
	}
	seen := &l.seen
	run := &seen.runs[len(seen.runs)-1]
	wire.PutPlain((*[wire.PlainSize]byte)(b), s.header(l), s.in.got.whole,
		seen.next-1, min(run.end-run.start, wire.MaxRun), now.Sub(seen.largestAt), o.sent)
	s.route.Commit(l.sealer.SealWith(b[:wire.PlainSize], data, l.next))
	s.host.Port.Flush()

	s.Settle()
	s.ackAt, seen.owed, run.repeats = 0, false, max(run.repeats-1, 0)
	s.window.sent(now, charge(uint16(size)), &l.rtt)
	s.remember(now, l, uint16(size)).piece.set(&wire.Piece{Kind: wire.StreamPiece, Offset: o.sent}, len(data))
	s.noteData(now, via, 1)
	o.sent += uint64(len(data))
}
