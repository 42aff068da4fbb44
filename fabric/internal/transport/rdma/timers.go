package rdma

import (
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
)

// A peer is lost when a keepalive has gone unanswered for PeerTimeout, and a last
// probe too. An outage that began before the keepalive, and was shorter, has ended by then.
// Other
// frames prove nothing, since they may pass in one direction only.

const (
	keepalivesPerTimeout = 16
	// firstRetransmit bounds what a link adds to twice an outage before it has recovered, as TCP does.
	firstRetransmit = time.Second
)

// timers is what a connection keeps for its sweep.
type timers struct {
	shorter  time.Duration // of both sides' timeouts
	heard    mono.Time
	ticked   mono.Time // when a keepalive or a probe was last due
	deadline mono.Time // of the opening or the close handshake, else mono.Never
	// asked is when the keepalive that awaits its answer was sent, else mono.Never.
	asked mono.Time
	// grace is the time before which nothing is overdue. See LinkEvents.Alive.
	grace mono.Time
}

func (c *conn) period() time.Duration { return max(c.shorter/keepalivesPerTimeout, time.Millisecond) }

func (c *conn) setPeerTimeout(timeout time.Duration) {
	c.shorter = min(timeout, c.e.cfg.PeerTimeout)
	c.e.nextSweep = min(c.e.nextSweep, c.e.clock().Add(c.period()))
}

func (l *linkEvents) Alive() {
	if l.asked != mono.Never {
		l.grace = l.asked.Add(2*l.e.cfg.PeerTimeout + firstRetransmit)
	}
}

// sweep runs every connection's timers.
func (e *endpoint) sweep() {
	// If this process was stopped, the silence was its own and not the peers'.
	paused := e.now.Sub(e.nextSweep)
	if paused < e.cfg.PeerTimeout/keepalivesPerTimeout {
		paused = 0
	}
	e.nextSweep = mono.Never
	for c := range e.conns {
		c.sweep(paused)
	}
}

// expired reports whether a deadline has passed, and else has a sweep run when it does.
func (c *conn) expired(deadline mono.Time) bool {
	if deadline = max(deadline, c.grace); deadline > c.e.now {
		c.e.nextSweep = min(c.e.nextSweep, deadline)
		return false
	}
	return true
}

// sweep runs the timers. The time for which this process was paused counts against nobody.
func (c *conn) sweep(paused time.Duration) {
	e, now, timeout := c.e, c.e.now, c.e.cfg.PeerTimeout
	forProbe := timeout / keepalivesPerTimeout // one falls in any such span
	postpone := func(t, latest mono.Time) mono.Time {
		if t == mono.Never {
			return t
		}
		return min(t.Add(paused), latest)
	}
	c.asked, c.deadline = postpone(c.asked, now), postpone(c.deadline, now.Add(timeout))
	unreturned := false
	for ref, by := range c.recalled {
		c.recalled[ref] = postpone(by, now.Add(timeout))
		unreturned = unreturned || c.expired(c.recalled[ref].Add(forProbe))
	}
	lost := func(format string) *transport.Fault {
		return transport.Faultf(transport.LostSilent, format, c.link.Info().Remote, timeout)
	}
	switch {
	case c.state < open:
		if c.expired(c.deadline) {
			c.cut(transport.Faultf(transport.ErrUnreachable, "%v did not answer within %v", c.link.Info().Remote, timeout).
				Try("check the address, the firewall, and that both hosts are on one %s network", e.cfg.Name))
		}
	case c.state == closing && c.expired(c.deadline.Add(forProbe)):
		(*linkEvents)(c).Failed(lost("%v did not confirm the close within %v"))
	case c.asked != mono.Never && c.expired(c.asked.Add(timeout+forProbe)):
		(*linkEvents)(c).Failed(lost("%v has been silent to a keepalive for %v").
			Try("check that its process runs and the network is up, or raise PeerTimeout"))
	case unreturned:
		c.cut(lost("%v did not give back the key of a closed region within %v"))
	case now.Sub(c.ticked) >= c.period()/2: // another connection's sweep may come just after ours
		c.tick()
	}
	e.nextSweep = min(e.nextSweep, now.Add(c.period()))
}

func (c *conn) tick() {
	c.ticked = c.e.now
	if c.asked == mono.Never {
		c.asked = c.e.now
		c.control(&frame{kind: kindKeepalive})
	} else if (c.e.now.Sub(c.asked) - c.shorter).Abs() <= c.period()*5/2 {
		c.link.Probe() // the first side to give up is about to
	}
}
