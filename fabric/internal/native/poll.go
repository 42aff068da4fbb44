package native

import (
	"errors"

	"github.com/xfab-io/xfab/fabric/internal/link"
	"github.com/xfab-io/xfab/fabric/internal/session"
	"github.com/xfab-io/xfab/fabric/internal/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

// maxTurns bounds the sessions that one Transmit or one Poll's timers serve.
const maxTurns = 64

// Poll does not count keepalives as work, so that nobody spins because of them.
func (b *Backend) Poll() (busy bool, now mono.Time) {
	arrivals := b.port.Receive(b.host.ExpectsKernel())
	// Read afterwards, the clock shows a pause during which these packets waited.
	now = b.clock()
	for i := range arrivals {
		busy = b.receive(now, &arrivals[i]) || busy
	}
	for range maxTurns {
		if b.timers.due() > now {
			break
		}
		busy = b.tick(now, b.timers[0]) || busy
	}
	return busy || b.backlogged.Len() > 0, now
}

// receive hands each packet of a to its session.
func (b *Backend) receive(now mono.Time, a *link.Arrival) (work bool) {
	if a.Bounce != nil {
		if h, err := wire.ParseHeader(a.Data); err == nil {
			if c := b.conns[h.Session.Other()]; c != nil {
				c.Bounced(now, h, a)
			}
		}
		return true
	}
	if len(a.Data) == 0 || a.Segment <= 0 {
		b.host.Drops[session.DropForeign]++
		return false
	}
	for rest := a.Data; len(rest) > 0; {
		packet := rest[:min(a.Segment, len(rest))]
		rest = rest[len(packet):]
		h, err := wire.ParseHeader(packet)
		switch {
		case err == nil && b.find(h.Session):
			work = b.latest.Receive(now, h, packet, a) || work
		case err == nil:
			work = b.receiveStranger(now, h, packet, a) || work
		case errors.Is(err, wire.ErrVersion):
			b.gate.RefuseVersion(h, packet, a)
		default:
			b.host.Drops[session.DropForeign]++
		}
	}
	return work
}

// find makes the session with the id the latest, if there is one.
func (b *Backend) find(id wire.SessionID) bool {
	if b.latest == nil || b.latest.ID() != id {
		b.latest = b.conns[id]
	}
	return b.latest != nil
}

func (b *Backend) receiveStranger(now mono.Time, h wire.Header, packet []byte, a *link.Arrival) (work bool) {
	b.unflushed = true
	s := b.gate.Receive(now, h, packet, a, len(b.conns) < b.maxConns)
	if s != nil {
		s.Events = b.accept(b.adopt(s))
	}
	return s != nil
}

// tick serves the session whose timer is first. A timer is not moved when its
// time is put off, so it may turn out to be early.
func (b *Backend) tick(now mono.Time, c *conn) (raised bool) {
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
	if b.stirred.Len()+b.backlogged.Len() == 0 && !b.unflushed {
		return
	}
	now, backlogged := b.clock(), b.backlogged.Len()
	for range min(b.stirred.Len(), maxTurns) {
		b.turn(now, b.stirred.Pop())
	}
	if backlogged > 0 {
		b.turn(now, b.backlogged.Pop())
	}
	b.unflushed = false
	b.port.Flush()
}

func (b *Backend) turn(now mono.Time, c *conn) {
	if c.Ended() {
		return
	}
	if c.queued = c.Transmit(now); c.queued {
		b.backlogged.Push(c)
	}
	if due := c.Due(); due < c.due {
		b.timers.move(c, due)
	}
}

func (b *Backend) Due() mono.Time {
	if b.stirred.Len()+b.backlogged.Len() > 0 {
		return 1
	}
	return max(b.timers.due(), 1)
}

func (b *Backend) Arm() mono.Time {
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
