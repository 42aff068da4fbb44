package udp

import (
	"net/netip"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

// migration follows a peer whose address changes, as behind a NAT. The new
// address must echo a token first, so that nobody can aim our packets at another.
type migration struct {
	candidate netip.AddrPort
	token     uint64
	// after and pause space out challenges that come to nothing.
	after mono.Time
	pause time.Duration
}

// challenge takes note that the latest packet came from elsewhere.
func (s *session) challenge(now mono.Time, a *netio.Arrival) {
	m := &s.move
	if now < m.after || a.XDP {
		return
	}
	if now.Sub(m.after) > time.Second {
		m.pause = 0
	}
	m.pause = min(max(2*m.pause, time.Millisecond), s.t.cfg.PeerTimeout/keepalivesPerTimeout)
	m.after = now.Add(m.pause)
	if a.Remote != m.candidate {
		m.candidate, m.token = a.Remote, s.t.random()|1
	}
	var options wire.Options
	options.Pings[wire.PathChallenge] = m.token
	s.t.port.Reply(a.Remote, a.Local, s.emptyPacket(now, netio.Single, s.t.scratch[:], &options, 0))
	s.next++
	s.countSent(netio.Single, 1)
}

// challengeAnswered moves the session, if token is the echo that it waits for.
func (s *session) challengeAnswered(now mono.Time, token uint64, a *netio.Arrival) {
	if a.Remote != s.move.candidate || token != s.move.token {
		return
	}
	from := a
	if !s.id.Listener() {
		from = nil
	}
	if err := s.route.Move(a.Remote, from); err != nil {
		s.t.cfg.Logger.Warn("xfab: cannot follow a peer to its new address", "peer", s.remote, "to", a.Remote, "err", err)
		return
	}
	s.t.cfg.Logger.Info("xfab: a peer's address changed", "peer", s.remote, "to", a.Remote)
	s.remote, s.move.candidate = a.Remote, netip.AddrPort{}
	s.startPath(now)
}
