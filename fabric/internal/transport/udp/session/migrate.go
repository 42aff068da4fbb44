package session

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
	// echo is the peer's token, for the next packet of the kernel lane.
	echo uint64
}

// follow takes note that the latest packet, with this response, came from elsewhere.
func (s *Session) follow(now mono.Time, a *netio.Arrival, response uint64) {
	m := &s.move
	if a.Remote == m.candidate && response == m.token {
		s.moveTo(a)
		return
	}
	if now < m.after {
		return
	}
	if now.Sub(m.after) > time.Second {
		m.pause = 0
	}
	m.pause = min(max(2*m.pause, time.Millisecond), s.host.PeerTimeout/16)
	m.after = now.Add(m.pause)
	if a.Remote != m.candidate {
		m.candidate, m.token = a.Remote, s.host.random()|1
	}

	l := &s.lanes[wire.KernelLane]
	b := wire.AppendChallenge(s.appendHeader(make([]byte, 0, 64), l), m.token)
	s.host.Port.Reply(a.Remote, a.Local, l.sealer.Seal(b, l.next))
	s.countSent(netio.Single, 1)
	s.remember(now, l, 0)
}

func (s *Session) moveTo(a *netio.Arrival) {
	from := a
	if !s.id.Listener() {
		from = nil
	}
	if err := s.route.Move(a.Remote, from); err != nil {
		s.host.Logger.Warn("xfab: cannot follow a peer to its new address", "peer", s.remote, "to", a.Remote, "err", err)
		return
	}
	s.host.Logger.Info("xfab: a peer's address changed", "peer", s.remote, "to", a.Remote)
	s.remote, s.lease = a.Remote, keepalives{}
	s.move.candidate = netip.AddrPort{}
	for i := range s.lanes {
		s.lanes[i].ping = true
	}
}
