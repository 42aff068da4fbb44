package session

import (
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

// Due is when Tick is next needed.
func (s *Session) Due() mono.Time {
	switch {
	case s.state == ending || s.ops.failed.Len() > 0:
		return 0
	case s.state == dialing:
		return s.dial.due()
	}
	due := min(s.life.choreAt, s.lanes[0].due(), s.lanes[1].due())
	if s.ackAt != 0 {
		due = min(due, s.ackAt)
	}
	if s.call.retryAt != 0 {
		due = min(due, s.call.retryAt)
	}
	if s.window.held {
		due = min(due, s.window.paceAt)
	}
	return due
}

// Tick runs the timers that are due, and reports whether it raised events.
func (s *Session) Tick(now mono.Time) (raised bool) {
	s.Settle()
	switch s.state {
	case dialing:
		s.tickDialing(now)
	case open, closing:
		s.notePause(now)
		for i := range s.lanes {
			l := &s.lanes[i]
			if l.lossAt != 0 && l.lossAt <= now {
				s.detectLoss(now, l)
			}
			if l.outstanding > 0 && l.probeAt <= now {
				s.probe(now, l)
			}
		}
		if s.call.retryAt != 0 && s.call.retryAt <= now {
			s.directOverdue(now)
		}
		if s.life.choreAt <= now {
			s.doChores(now)
		}
	}
	for s.ops.failed.Len() > 0 {
		raised = true
		s.Events.Completed(s.ops.failed.Pop())
	}
	if s.state == ending {
		s.finish(now)
		return true
	}
	s.Stir()
	return raised
}

// doChores gives up a lost peer, keeps a live one, and frees what lies idle.
func (s *Session) doChores(now mono.Time) {
	v := &s.life
	if s.state == closing && v.closingSince == 0 {
		v.closingSince = now
	}
	switch {
	case s.mayCarryData():
		v.offXDPSince = 0
	case s.xdpRefused():
		s.end(noXDP(s.remote, s.path), wire.AbortNoXDP)
		return
	case v.offXDPSince == 0:
		v.offXDPSince = now
	}
	if !s.hasDataUnderWay() {
		v.stalledSince = 0 // What was lost was no longer wanted.
	}
	deadline := s.deadline()
	if deadline > now {
		v.lastCallAt = 0
	} else if deadline = s.lastCall(now); deadline <= now {
		s.giveUp(now)
		return
	}

	s.call.paused = s.call.paused && now < s.call.resumeAt

	// Rounding to a grid lets one waking serve many idle sessions.
	interval := s.host.PeerTimeout / probesPerTimeout
	grid := max(mono.Time(interval/4), 1)
	pingAt := min(v.heardAt, v.sentAt).Add(interval) / grid * grid
	if pingAt <= now {
		s.small.ping = true
		pingAt = now.Add(interval) / grid * grid
	}
	v.choreAt = min(deadline, pingAt, s.keepAlive(now))
	for i := range s.lanes {
		s.lanes[i].mtu.forgive(now)
	}

	if v.worked {
		v.worked, v.workedAt = false, now
	}
	if now.Sub(v.workedAt) < trimAfter {
		v.choreAt = min(v.choreAt, v.workedAt.Add(trimAfter))
	} else if v.workedAt != 0 {
		v.workedAt = 0
		s.trim()
	}
}

// trim frees the memory that an idle session does not need.
func (s *Session) trim() {
	s.out.trim(s.host)
	s.in.trim(s.host)
	s.ops.trim()
	s.trimServed()
	s.repairs.Trim()
	s.transfers.Trim()
	for i := range s.lanes {
		s.lanes[i].sent.Trim()
	}
}
