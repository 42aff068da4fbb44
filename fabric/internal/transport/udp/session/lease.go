package session

import (
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

// A ping on the kernel lane is a keepalive. Its answer renews the route's lease on AF_XDP.

// keepalives are the latest that have had no answer through the kernel, the newest first.
type keepalives struct {
	sent [4]struct {
		number uint64
		at     mono.Time
	}
	latest mono.Time
	// dormant is set while an idle session sends none.
	dormant bool
}

// maxIdleLeases is how many sessions an endpoint can have and still renew the leases
// of the idle ones. Beyond it they lapse, and come back a round trip after traffic.
const maxIdleLeases = 64

// keepAlive asks for a keepalive if one is due, and returns when the next is. A route
// that cannot be leased needs few: they keep Path true, and stateful firewalls open.
func (s *Session) keepAlive(now mono.Time) mono.Time {
	v := &s.life
	if s.lease.dormant = s.host.sessions > maxIdleLeases && !s.host.Strict && !v.worked && v.workedAt == 0; s.lease.dormant {
		return mono.Never
	}
	interval := 4 * netio.RenewEvery
	if s.path.Leasable {
		interval = min(netio.RenewEvery, s.host.PeerTimeout/4)
	}
	// Rounding to a grid lets one waking serve many sessions.
	grid := max(mono.Time(interval/4), 1)
	if due := s.lease.latest.Add(interval) / grid * grid; due > now {
		return due
	}
	s.lanes[wire.KernelLane].ping = true
	return now.Add(interval) / grid * grid
}

// resumeKeepalives ends the dormancy of a session that has had data.
func (s *Session) resumeKeepalives(now mono.Time) {
	if s.lease.dormant && s.life.worked {
		s.life.choreAt = min(s.life.choreAt, s.keepAlive(now))
	}
}

func (s *Session) sendKeepalive(now mono.Time, packet []byte) {
	k := &s.lease
	copy(k.sent[1:], k.sent[:])
	k.sent[0].number, k.sent[0].at, k.latest = s.lanes[wire.KernelLane].next, now, now
	s.route.Keepalive(now, packet)
	s.countSent(netio.Single, 1)
}

// renew takes an acknowledgement of the kernel lane that came on that lane. No lease
// outlasts PeerTimeout, after which the peer may have given its operations up.
func (s *Session) renew(ack wire.Ack, a *netio.Arrival) {
	k, largest := &s.lease, wire.Expand(ack.Largest(), s.lanes[wire.KernelLane].next)
	for i, sent := range k.sent {
		if sent.at != 0 && sent.number <= largest {
			s.route.Renew(sent.at, s.host.PeerTimeout, a)
			clear(k.sent[i:])
			if s.path.XDP {
				s.life.offXDPSince = 0
			}
			// Its answer shows which way the peer's packets come now.
			fast := &s.lanes[wire.FastLane]
			fast.ping = fast.ping || s.path.Receives && !s.heardByXDP
			return
		}
	}
}

// mayBypass is whether a packet with the header h may have come by AF_XDP.
func (s *Session) mayBypass(h wire.Header) bool {
	return s.path.Receives && h.Lane() == wire.FastLane && h.Type < wire.Hello
}
