package udp

import (
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// maxReordering is how many later packets may overtake one. It keeps a replayed
// packet from finding that its offset, which has 32 bits, has come round again.
const maxReordering = 1 << 14

// ackEpochBits does the same for its acknowledgement, as few packets can acknowledge
// much: one from before the last two steps of 512 MiB is dropped.
const ackEpochBits = 29

// receive takes one packet whose header h names this session. It reports whether
// that was work, after which more is likely, and not mere upkeep.
func (s *session) receive(now mono.Time, h wire.Header, packet []byte, a *netio.Arrival) (work bool) {
	switch {
	case s.state >= ending:
	case a.XDP && (!s.path.Receives || h.Flags&wire.ToSocket != 0 || h.Type >= wire.Hello):
		s.t.drops[dropUnleased]++
	case s.state == dialing:
		s.receiveDialing(now, h, packet, a)
		return true
	case h.Type == wire.Data:
		return s.receiveData(now, h, packet, a)
	case h.Type == wire.DirectReply:
		return s.receiveReply(now, h, packet, a)
	case h.Type == wire.DirectRequest:
		return s.receiveRequest(now, h, packet, a)
	case h.Type == wire.Reset:
		s.receiveReset(h, packet)
	case h.Type == wire.Connect && s.accept != nil && s.mayRepeatAccept(packet, a):
		s.t.answer(a, h, wire.Accept, s.accept)
	default:
		s.t.drops[dropHandshake]++
	}
	return false
}

// receiveData checks a Data packet, and applies all that it says. Taking a packet
// twice does no harm.
func (s *session) receiveData(now mono.Time, h wire.Header, packet []byte, a *netio.Arrival) (work bool) {
	number := wire.Expand(h.Number, s.seen)
	body, ok := s.opener.Open(packet, number)
	switch {
	case !ok:
		s.dropUnverified()
		return false
	case len(body) < wire.FieldsSize:
		s.t.drops[dropMalformed]++
		return false
	case number+maxReordering < s.seen || number < s.oldest:
		s.t.drops[dropDuplicate]++
		return false
	}
	f, data, options := wire.ParseFields((*[wire.FieldsSize]byte)(body)), body[wire.FieldsSize:], &noOptions
	if h.Flags&wire.HasOptions != 0 {
		var err error
		options = &s.t.received
		if data, err = options.Parse(data); err != nil {
			s.t.drops[dropMalformed]++
			return false
		}
	}
	ack := wire.Expand(f.Ack, s.out.acked)
	if ack > s.out.sent {
		s.violate("it acknowledged data that was never sent")
		return false
	}

	if ack>>ackEpochBits > s.out.acked>>ackEpochBits {
		s.oldest, s.nextOldest = s.nextOldest, number
	}
	s.notePause(now)
	s.countReceived(h, a)
	if number >= s.seen {
		s.seen, s.accept = number+1, nil
		s.life.heard(now)
		s.granted = s.next + uint64(max(int16(f.Grant-uint16(s.next)), 0))
		s.noteBacklog(int(f.Backlog), len(packet))
		if a.Remote != s.remote {
			s.challenge(now, a)
		}
	}
	work = ack > s.out.acked || len(options.Ranges) > 0
	switch {
	case len(s.t.unread) == 0 && len(data) > 0 && options == &noOptions && f.Backlog == 0 && s.inExchange():
		s.t.deferred = deferredAck{s, ack, now}
	case work:
		s.acknowledged(now, ack, options.Ranges)
	}
	length := uint64(len(data))
	if options != &noOptions {
		if s.receiveSignals(now, h, options, a); options.Skip != 0 {
			length, data = options.Skip, nil
		}
	}
	if length == 0 {
		return work
	}
	start := wire.Expand(f.Offset, s.in.received.whole)
	s.takeData(now, span{start, start + length}, data, region.Verdict(options.SkipCause))
	if h.Flags&wire.AckNow != 0 {
		s.ackAt = now
	}
	return true
}

// deferredAck is the acknowledgement in a packet that a reply is likely to follow.
// It waits for the next Poll, so that the reply does not wait for it.
type deferredAck struct {
	session *session
	ack     uint64
	at      mono.Time
}

// inExchange tells whether nothing waits for an acknowledgement.
func (s *session) inExchange() bool {
	return s.window.inFlight < minWindow/2 && s.unsent() == 0 && s.state == open
}

func (t *Transport) applyDeferredAck() {
	d, s := t.deferred, t.deferred.session
	if t.deferred.session = nil; d.ack > s.out.acked && s.state < ending {
		s.acknowledged(d.at, d.ack, nil)
	}
	if s.state != ended {
		s.afterReceive(d.at)
	}
}

// noOptions is never written.
var noOptions wire.Options

// dropUnverified counts a packet whose trailer is wrong.
func (s *session) dropUnverified() {
	if s.opener == nil {
		s.t.drops[dropChecksum]++
	} else {
		s.t.drops[dropAuth]++
	}
}
