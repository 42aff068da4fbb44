package udp

import (
	"errors"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

const (
	// maxTurns bounds the sessions that one Flush or one Poll's timers serve.
	maxTurns = 64
	// minSharing is the number of sessions in one Flush from which they share GSO batches.
	minSharing = 4
	// maxHold is how long an end with many sessions gathers its answers while packets keep coming.
	maxHold = 500 * time.Microsecond
	// maxFrames is how many frames end a Poll. The program can then post its next
	// receives in time, and what it has not got to stays in the link.
	maxFrames = 100
)

// Poll implements transport.Transport. It does not count keepalives as work, so
// that nobody spins because of them.
func (t *Transport) Poll() (busy bool, now mono.Time) {
	if t.deferred.session != nil {
		t.applyDeferredAck()
	}
	if len(t.unread) == 0 {
		t.unread = t.port.Receive()
	}
	// Read afterwards, the clock shows a pause during which these packets waited.
	now = t.now()
	if t.packets = 0; len(t.unread) > 0 {
		busy = t.receive(now)
	}
	for turn := 0; t.timers.Due() <= now && turn < maxTurns; turn++ {
		busy = t.tick(now, t.timers.First().Item) || busy
	}
	t.scheduler.serve(now)
	return busy || t.busy.Len() > 0, now
}

// receive hands the packets of each arrival to their sessions.
func (t *Transport) receive(now mono.Time) (work bool) {
	var s *session // of the packet before
	for t.frames = 0; len(t.unread) > 0 && t.frames < maxFrames; t.packets++ {
		a := &t.unread[0]
		packet := a.Data
		if a.ICMP == nil && 0 < a.Segment && a.Segment < len(packet) {
			packet, a.Data = packet[:a.Segment], packet[a.Segment:]
		} else {
			a.Data, t.unread = nil, t.unread[1:]
		}
		h, err := wire.ParseHeader(packet)
		if err != nil || a.ICMP != nil || !t.find(h.Session) {
			work = t.receiveOther(now, h, err, packet, a) || work
			continue
		}
		if s != t.latest && s != nil {
			s.afterReceive(now)
		}
		s = t.latest
		work = s.receive(now, h, packet, a) || work
	}
	if s != nil && (s != t.deferred.session || s.ackAt <= now) {
		s.afterReceive(now)
	}
	return work
}

// afterReceive follows a run of packets. After a lone message there is nothing to
// transmit, and the program gets that much sooner to its reply.
func (s *session) afterReceive(now mono.Time) {
	if s.state == open || s.state == closing {
		if s.reviewGrant(now); s.ackAt <= now || s.waiting() > 0 {
			s.schedule()
		}
	}
	s.rearm()
}

// find makes the session with the id the latest, if there is one.
func (t *Transport) find(id wire.SessionID) bool {
	if t.latest == nil || t.latest.id != id {
		t.latest = t.sessions[id]
	}
	return t.latest != nil
}

// receiveOther takes what is no packet of a session. h and err are ParseHeader's.
func (t *Transport) receiveOther(now mono.Time, h wire.Header, err error, packet []byte, a *netio.Arrival) (work bool) {
	switch {
	case a.ICMP != nil:
		if err == nil && t.find(h.Session.Other()) {
			t.latest.receiveICMP(now, a)
			t.latest.rearm()
		}
		return true
	case a.XDP:
		t.drops[dropUnleased]++
	case err == nil:
		return t.receiveStranger(now, h, packet, a)
	case errors.Is(err, wire.ErrVersion):
		t.receiveOtherVersion(now, h, packet, a)
	default:
		t.drops[dropForeign]++
	}
	return false
}

// tick serves the session whose timer is first, which may turn out to be early.
func (t *Transport) tick(now mono.Time, s *session) (raised bool) {
	due := s.due()
	if due <= now {
		if raised = s.tick(now); s.state == ended {
			return raised
		}
		due = mono.Never // It is scheduled, and its turn sets the timer.
	}
	t.timers.Set(&s.timer, due)
	return raised
}

// Flush implements transport.Transport. It serves the sessions with news first, and
// then one busy one, so that a small operation waits for at most one turn of
// another peer's bulk.
func (t *Transport) Flush() {
	ready, busy := t.ready.Len(), t.busy.Len()
	if ready+busy == 0 {
		return
	}
	now := t.now()
	if len(t.sessions) > fewSessions && t.packets >= minSharing && ready < maxTurns && now.Sub(t.flushedAt) < maxHold {
		return
	}
	t.manyReady, t.flushedAt = ready >= minSharing, now
	for range min(ready, maxTurns) {
		t.turn(now, t.ready.Pop())
	}
	if busy > 0 {
		t.turn(now, t.busy.Pop())
	}
	t.port.Flush()
}

func (t *Transport) turn(now mono.Time, s *session) {
	if s.state == ended {
		return
	}
	if s.scheduled = s.transmit(now); s.scheduled {
		t.busy.Push(s)
	}
	s.rearm()
}

// Due implements transport.Transport.
func (t *Transport) Due() mono.Time {
	if len(t.unread)+t.ready.Len()+t.busy.Len() > 0 || t.deferred.session != nil || t.scheduler.ready() {
		return 0
	}
	return t.timers.Due()
}

// Arm implements transport.Transport.
func (t *Transport) Arm() mono.Time {
	// A sleeper should not wake for a timer that has been put off.
	for t.timers.Len() > 0 {
		first := t.timers.First()
		if first.Item.scheduled || first.Item.due() <= first.At() {
			break
		}
		t.timers.Set(first, first.Item.due())
	}
	return min(t.Due(), t.port.Arm())
}
