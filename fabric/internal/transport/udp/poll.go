package udp

import (
	"errors"

	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/session"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

// maxTurns bounds the sessions that one Transmit or one Poll's timers serve.
const maxTurns = 64

// maxRecords is how many messages and operations end a Poll. Their receiver can
// then post its next receives in time, and what it has not got to stays in the link.
const maxRecords = 100

// Poll does not count keepalives as work, so that nobody spins because of them.
func (b *Backend) Poll() (busy bool, now mono.Time) {
	b.settle()
	if len(b.unread) == 0 {
		b.unread = b.port.Receive(b.host.ExpectsKernel())
	}
	// Read afterwards, the clock shows a pause during which these packets waited.
	now = b.now()
	if len(b.unread) > 0 {
		busy = b.receiveUnread(now)
	}
	for range maxTurns {
		if b.timers.due() > now {
			break
		}
		busy = b.tick(now, b.timers[0]) || busy
	}
	return busy || b.backlogged.Len() > 0, now
}

// receiveUnread hands the packets of each arrival to their sessions.
func (b *Backend) receiveUnread(now mono.Time) (work bool) {
	for limit := b.host.Records + maxRecords; len(b.unread) > 0 && b.host.Records < limit; {
		a := &b.unread[0]
		packet := a.Data
		if a.ICMP == nil && 0 < a.Segment && a.Segment < len(packet) {
			packet, a.Data = packet[:a.Segment], packet[a.Segment:]
		} else {
			a.Data, b.unread = nil, b.unread[1:]
		}
		if h, err := wire.ParseHeader(packet); err == nil && a.ICMP == nil && b.find(h.Session) {
			work = b.latest.Receive(now, h, packet, a) || work
		} else {
			work = b.receiveOther(now, h, err, packet, a) || work
		}
	}
	b.unsettled = true
	return work
}

// settle is left to the call after the one that received, so that an answer need not wait for it.
func (b *Backend) settle() {
	if b.unsettled {
		b.unsettled = false
		b.remind(b.latest)
	}
}

// receiveOther takes what is no packet of a session. h and err are ParseHeader's.
func (b *Backend) receiveOther(now mono.Time, h wire.Header, err error, packet []byte, a *netio.Arrival) (work bool) {
	switch {
	case a.ICMP != nil:
		if err == nil && b.find(h.Session.Other()) {
			b.latest.Bounced(now, a)
		}
		return true
	case err == nil:
		return b.receiveStranger(now, h, packet, a)
	case errors.Is(err, wire.ErrVersion):
		b.gate.RefuseVersion(h, packet, a)
	default:
		b.host.Drops[session.DropForeign]++
	}
	return false
}

// find makes the session with the id the latest, if there is one.
func (b *Backend) find(id wire.SessionID) bool {
	if b.latest == nil || b.latest.ID() != id {
		b.remind(b.latest)
		b.latest = b.conns[id]
	}
	return b.latest != nil
}

// remind brings the timer of c, which may be nil, forward to when it is due.
func (b *Backend) remind(c *conn) {
	if c == nil {
		return
	}
	c.Settle()
	if due := c.Due(); due < c.due {
		b.timers.move(c, due)
	}
}

func (b *Backend) receiveStranger(now mono.Time, h wire.Header, packet []byte, a *netio.Arrival) (work bool) {
	s := b.gate.Receive(now, h, packet, a, len(b.conns) < b.maxConns)
	if s != nil {
		s.Events = b.accept(b.adopt(s))
	}
	return s != nil
}

// tick serves the session whose timer is first. A timer is not moved when its
// time is put off, so it may turn out to be early.
func (b *Backend) tick(now mono.Time, c *conn) (raised bool) {
	c.Settle()
	due := c.Due()
	if due <= now {
		raised = c.Tick(now)
		if c.Ended() {
			b.forget(c)
			return raised
		}
		due = mono.Never // Tick has stirred it, and its turn sets the timer.
	}
	b.timers.move(c, due)
	return raised
}

func (c *conn) stir() {
	if !c.queued {
		c.queued = true
		c.b.stirred.Push(c)
	}
}

// Transmit serves the newly stirred first, and then one backlogged session, so
// that a small operation waits for at most one turn of another peer's bulk.
func (b *Backend) Transmit() {
	if b.stirred.Len()+b.backlogged.Len() == 0 {
		return
	}
	now, backlogged := b.now(), b.backlogged.Len()
	if b.stirred.Len() == 1 {
		(*b.stirred.At(0)).Hurry(now)
	}
	for range min(b.stirred.Len(), maxTurns) {
		b.turn(now, b.stirred.Pop())
	}
	if backlogged > 0 {
		b.turn(now, b.backlogged.Pop())
	}
	b.port.Flush()
}

func (b *Backend) turn(now mono.Time, c *conn) {
	if c.Ended() {
		return
	}
	if c.queued = c.Transmit(now); c.queued {
		b.backlogged.Push(c)
	}
	b.remind(c)
}

func (b *Backend) Due() mono.Time {
	b.settle()
	if len(b.unread)+b.stirred.Len()+b.backlogged.Len() > 0 {
		return 1
	}
	return max(b.timers.due(), 1)
}

func (b *Backend) Arm() mono.Time {
	b.settle()
	// A sleeper should not wake for a timer that has been put off.
	for len(b.timers) > 0 && !b.timers[0].queued && b.timers[0].Due() > b.timers[0].due {
		b.timers.move(b.timers[0], b.timers[0].Due())
	}
	if due := b.Due(); due == 1 || b.port.Arm() {
		return due
	}
	return 1
}

func (b *Backend) Sleep(until mono.Time) { b.port.Sleep(until) }

func (b *Backend) Wake() { b.port.Wake() }
