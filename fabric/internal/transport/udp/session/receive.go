package session

import (
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

// Receive takes one packet of a, whose header h names this session, and perhaps
// some of those that are left in a.Data. It reports whether that was work, after
// which more is likely, and not mere upkeep. Due may have come forward afterwards.
func (s *Session) Receive(now mono.Time, h wire.Header, packet []byte, a *netio.Arrival) (work bool) {
	s.Settle()
	switch {
	case s.state >= ending:
		return false
	case a.XDP && !s.mayBypass(h):
		s.host.Drops[DropUnleased]++
		return false
	case s.state == dialing:
		s.receiveDialing(now, h, packet)
		work = true
	case h.Type == wire.Data:
		l := &s.lanes[h.Lane()]
		number := wire.Expand(h.Number, l.seen.next)
		opened, _ := l.opener.Open(packet, number)
		if work = number == l.seen.next && wire.IsPlain(opened, l.id) && s.receivePlain(now, h, opened, a); !work {
			work = s.receiveData(now, h, number, opened, a)
		}
	case h.Type == wire.DirectReply:
		work = s.receiveDirectReply(packet, a)
	case h.Type == wire.DirectRequest:
		work = s.receiveDirectRequest(now, packet, a)
	case h.Type == wire.Reset:
		s.receiveReset(packet)
	case h.Type == wire.Connect && s.accept != nil && s.mayRepeatAccept(packet, a):
		s.host.answer(a, h, wire.Accept, s.accept)
	default:
		s.host.Drops[DropHandshake]++
	}
	if s.restless(now) {
		s.Stir()
	}
	return work
}

// mayRepeatAccept allows for a NAT that has moved the dialer. An address that is
// not proven gets no more than it sent.
func (s *Session) mayRepeatAccept(connect []byte, a *netio.Arrival) bool {
	return a.Remote == s.remote || len(connect) >= wire.HeaderSize+len(s.accept)+wire.ChecksumSize
}

// restless tells whether Transmit has anything to do. After a lone message it has
// not, and the receiver gets that much sooner to its reply.
func (s *Session) restless(now mono.Time) bool {
	return s.out.unsent()+s.repairs.Len()+s.transfers.Len() > 0 || s.ackDue(now) ||
		s.lanes[0].restless() || s.lanes[1].restless()
}

func (s *Session) ackDue(now mono.Time) bool { return s.ackAt != 0 && s.ackAt <= now }

// receiveData takes a Data packet, whose opened body is nil if its trailer was wrong.
func (s *Session) receiveData(now mono.Time, h wire.Header, number uint64, opened []byte, a *netio.Arrival) (work bool) {
	l := &s.lanes[h.Lane()]
	var body wire.Body
	if why, ok := l.check(opened, number, &body); !ok {
		s.host.Drops[why]++
		return false
	}
	s.notePause(now)
	s.heard(now, h, a)
	if a.Remote != s.remote && number >= l.seen.next {
		s.follow(now, a, body.Response)
	}

	inFlight := s.window.inFlight
	for i, ack := range body.Acks {
		if ack != nil {
			s.acknowledged(now, &s.lanes[i], ack)
		}
	}
	if ack := body.Acks[wire.KernelLane]; ack != nil && l.id == wire.KernelLane && s.state < ending {
		s.renew(ack, a)
	}
	if body.Received > s.out.acked {
		s.delivered(body.Received)
	}
	// Data that cannot be taken is not acknowledged, and so comes again.
	if body.Data != nil && !s.take(&body.Piece, body.Data) {
		return true
	}
	inOrder := l.seen.add(now, number)
	if body.Data != nil {
		s.oweAck(now, l, !inOrder || h.Flags&wire.AckNow != 0)
	}
	if body.Ping || body.Challenge != 0 || body.Abort != 0 {
		s.signalled(now, l, &body)
	}
	if len(a.Data) > a.Segment && inOrder && l.opener == nil {
		s.followTrain(l, h, &body, a)
	}
	return body.Data != nil || s.window.inFlight != inFlight
}

// check tells whether a packet is whole, new and well formed, and parses it into body.
func (l *lane) check(opened []byte, number uint64, body *wire.Body) (Drop, bool) {
	switch {
	case opened == nil && l.opener == nil:
		return DropChecksum, false
	case opened == nil:
		return DropAuth, false
	case l.seen.has(number):
		return DropDuplicate, false
	}
	return DropMalformed, body.Parse(opened) == nil
}

func (s *Session) heard(now mono.Time, h wire.Header, a *netio.Arrival) {
	s.life.heard(now)
	s.accept, s.peerFlags = nil, h.Flags
	if h.Lane() == wire.FastLane {
		s.heardByXDP = a.XDP
	}
	s.countReceived(a)
}

func (s *Session) countReceived(a *netio.Arrival) {
	if a.XDP {
		s.traffic.ReceivedXDP++
		s.host.Traffic.ReceivedXDP++
	} else {
		s.traffic.ReceivedKernel++
		s.host.Traffic.ReceivedKernel++
	}
}

// take applies a piece, or reports that it cannot.
func (s *Session) take(p *wire.Piece, data []byte) (taken bool) {
	if s.life.challenging || s.state >= ending {
		s.host.Drops[DropPaused]++
		return false
	}
	s.life.worked = true
	switch p.Kind {
	case wire.StreamPiece:
		taken = s.takeStream(p.Offset, data)
	case wire.WritePiece:
		taken = s.takeWrite(p, data)
	case wire.ReadPiece:
		taken = s.takeRead(p, data)
	}
	if !taken {
		s.host.Drops[DropNoRoom]++
	}
	return taken
}

// oweAck holds an acknowledgement for the next packet out. On a link that
// copies, one of its own would cost as much as the reply.
func (s *Session) oweAck(now mono.Time, l *lane, urgent bool) {
	l.seen.owed = true
	if urgent {
		s.ackAt = now
	} else if s.ackAt == 0 {
		s.ackAt = now.Add(ackDelay)
	}
}

func (s *Session) signalled(now mono.Time, l *lane, body *wire.Body) {
	if body.Abort != 0 {
		s.aborted(body.Abort)
	}
	if body.Challenge != 0 {
		s.move.echo, s.lanes[wire.KernelLane].answer = body.Challenge, true
	}
	if !body.Ping {
		return
	}
	// The peer may be pinging l because it hears nothing on our usual lane.
	// So both get an answer, and ours is put to the test.
	l.answer, s.small.answer = true, true
	if l != s.small && s.small.outstanding == 0 && now.Sub(s.small.waitingSince) > laneSilence {
		s.small.ping = true
	}
}
