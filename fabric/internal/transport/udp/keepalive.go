package udp

import (
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

// A keepalive and its answer pass through both kernels. The answer shows that the
// peer lives, renews the route's lease on AF_XDP, and tells what data was lost.

const (
	// keepalivesPerTimeout is how many a silent peer is sent in one PeerTimeout, at least.
	keepalivesPerTimeout = 16
	// keepaliveGap is the time that each peer adds to the interval of an idle one.
	// However many there are, they then cost the same.
	keepaliveGap = 200 * time.Microsecond
	// fewSessions is how many keep their leases while idle.
	fewSessions = 64
	// probeGap is the share of time that each probe of a silent peer takes up.
	probeGap = 250 * time.Microsecond
	// linkSilence is how long tail probes keep to the link of the data.
	linkSilence = 50 * time.Millisecond
	// idleAfter is how long without data makes a session idle.
	idleAfter = 500 * time.Millisecond
)

// upkeep gives up a lost peer, keeps a live one, and frees what lies idle.
func (s *session) upkeep(now mono.Time) {
	v := &s.life
	s.t.scheduler.resize(s.t.port.Capacity())
	if s.out.acked < s.out.end {
		v.work(now) // Data that waits for a grant or a repair may need the lease at any moment.
	} else if !v.idle && now.Sub(v.dataAt) >= idleAfter {
		v.idle = true
		s.trim()
	}
	if v.upkeepAt = s.checkLife(now); s.state >= ending {
		return
	}
	if v.upkeepAt = min(v.upkeepAt, s.probeLinks(now), s.keepAlive(now)); !v.idle {
		v.upkeepAt = min(v.upkeepAt, v.dataAt.Add(idleAfter))
	}
}

// trim frees the memory that an idle session does not need.
func (s *session) trim() {
	if s.out.acked == s.out.end {
		s.freeSendStream()
	}
	s.flight.originals.Trim()
	s.flight.repairs.Trim()
	s.flight.lost.Trim()
	s.call.failed.Trim()
}

// idleInterval is how rarely this endpoint would have its idle peers ping it.
func (t *Transport) idleInterval() time.Duration {
	return time.Duration(len(t.sessions)) * keepaliveGap
}

func (s *session) idleInterval() time.Duration {
	return min(max(s.t.idleInterval(), s.life.peerInterval), s.life.pause*4/5)
}

// amongFew tells whether both ends have so few sessions that their upkeep costs little.
func (s *session) amongFew() bool {
	return max(s.t.idleInterval(), s.life.peerInterval) <= fewSessions*keepaliveGap
}

// followsPath is false for an idle session among many, whose lease lapses.
func (s *session) followsPath() bool { return !s.life.idle || s.amongFew() }

// keepAlive sends a keepalive if one is due, and returns when the next is.
func (s *session) keepAlive(now mono.Time) mono.Time {
	v := &s.life
	if v.unansweredSince == 0 {
		if due := s.nextKeepalive(); due > now {
			return due
		}
		v.unansweredSince, v.retryAt = now, now
	}
	if v.retryAt <= now {
		s.signal().keepalive = true
		v.retryAt = s.nextRetry(now)
	}
	return v.retryAt
}

// nextKeepalive is when a peer that has answered the last one is pinged again.
func (s *session) nextKeepalive() mono.Time {
	v, timeout := &s.life, s.t.cfg.PeerTimeout
	interval := max(timeout/keepalivesPerTimeout, s.idleInterval())
	if !s.id.Listener() {
		interval -= interval / 8 // so that the dialer's keepalives serve both
	}
	due := v.heardAt.Add(interval)
	// Rounding to a grid lets one waking serve many sessions.
	step := 100 * time.Millisecond
	if s.followsPath() {
		due, step = min(due, v.pingedAt.Add(s.pathInterval())), 16*time.Millisecond
	}
	grid := mono.Time(min(interval/8, step)) + 1
	return due / grid * grid
}

// pathInterval is how often the kernel is asked to show the path: to renew a lease, or else to keep Path true.
func (s *session) pathInterval() time.Duration {
	switch few, timeout := s.amongFew(), s.t.cfg.PeerTimeout; {
	case s.path.Leasable && few:
		return min(netio.RenewEvery, timeout/4)
	case s.path.Leasable:
		return min(netio.LeaseTerm, timeout) * 2 / 3
	case few:
		return netio.LeaseTerm
	}
	return 10 * netio.LeaseTerm
}

// nextRetry doubles the wait for each keepalive that goes unanswered, with jitter.
func (s *session) nextRetry(now mono.Time) mono.Time {
	v, timeout := &s.life, s.t.cfg.PeerTimeout
	wait := max(s.probeTimeout(), now.Sub(v.unansweredSince))
	if v.idle {
		wait = max(wait, timeout/256)
	}
	wait = min(wait, timeout/keepalivesPerTimeout)
	wait -= time.Duration(s.t.jitter.Int64N(int64(wait)/4 + 1))
	if now == v.unansweredSince {
		return now.Add(wait)
	}
	return max(now.Add(wait), s.t.probeTurn(now))
}

// probeTurn returns when a session may probe. They take turns: when a peer with
// a thousand of them stalls, their probes would otherwise keep it from catching up.
func (t *Transport) probeTurn(now mono.Time) mono.Time {
	const burst = 32
	t.lastProbe = min(max(t.lastProbe, now.Add(-burst*probeGap)).Add(probeGap), now.Add(t.cfg.PeerTimeout/keepalivesPerTimeout))
	return t.lastProbe
}

// doubt has a keepalive sent soon, since the peer is late with something.
func (s *session) doubt(now mono.Time) {
	if v := &s.life; v.unansweredSince == 0 {
		v.unansweredSince, v.retryAt = now, s.t.probeTurn(now)
		v.upkeepAt = min(v.upkeepAt, v.retryAt)
	}
}

// keepaliveKind is TailProbe if the acknowledgement of some data is overdue.
func (s *session) keepaliveKind() wire.PingKind {
	if s.window.inFlight > 0 && s.flight.probeAt == mono.Never {
		return wire.TailProbe
	}
	return wire.Keepalive
}

// probesBySocket tells whether a tail probe follows a GSO batch, or others that had no answer.
func (s *session) probesBySocket(now mono.Time) bool {
	return s.link.batchEnd > s.out.acked || now.Sub(s.life.unansweredSince) >= min(linkSilence, s.t.cfg.PeerTimeout/16)
}

// pinged notes a keepalive, and returns the value that its answer will echo.
func (v *liveness) pinged(now mono.Time, copied bool) uint64 {
	if copied {
		v.pingedAt = now
	}
	if v.unansweredSince == 0 {
		v.unansweredSince = now
	}
	return uint64(now-v.startAt) + 1
}

// keepaliveAnswered takes the pong of that kind, unless its value is zero. a is
// nil unless it came through the kernel.
func (s *session) keepaliveAnswered(now mono.Time, kind wire.PingKind, value uint64, a *netio.Arrival) {
	v, f := &s.life, &s.flight
	if value == 0 || value-1 > uint64(v.sentAt-v.startAt) {
		return
	}
	sent := v.startAt + mono.Time(value-1)
	if a != nil && sent <= v.pingedAt {
		s.route.Renew(sent, s.t.cfg.PeerTimeout, a) // No lease outlasts the time for which the peer waits.
		if sent > v.answeredAt {
			s.notePath(now, a)
		}
		s.link.mtu.overtaken(now, sent)
	}
	if sent <= v.answeredAt {
		return
	}
	v.answeredAt = sent
	s.rtt.sample(now.Sub(sent), s.t.cfg.PeerTimeout)
	if sent >= v.challengedAt {
		v.unansweredSince, v.challengedAt = 0, 0
	}
	if kind == wire.TailProbe && f.since <= sent {
		if s.detectLoss(now, sent.Add(-s.rtt.least/2-f.slack)); a != nil {
			s.doubtBypass(now)
		}
	}
	if s.window.inFlight > 0 {
		f.probeAt = min(f.probeAt, now.Add(s.probeTimeout()))
	}
}
