package session

import (
	"net/netip"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

const firstRetry = 10 * time.Millisecond

// dialer is the dialing end of a handshake: Hello until a Cookie comes, then
// Connect until an Accept does.
type dialer struct {
	exchange        *exchange
	cookie, message []byte
	// tries counts the packets sent since the last answer, and sentAt dates the first.
	tries                     int
	sentAt, retryAt, deadline mono.Time
}

// Dial returns a session that starts its handshake at the first Tick.
func (h *Host) Dial(now mono.Time, to netip.AddrPort) (*Session, error) {
	id := wire.SessionID(h.random()) &^ 1
	d := &dialer{retryAt: now, deadline: now.Add(h.PeerTimeout)}
	var err error
	if d.exchange, err = h.newExchange(id); err != nil {
		return nil, err
	}
	if d.message, err = d.exchange.write(h.params()); err != nil {
		return nil, err
	}
	route, err := h.openRoute(id, to, nil)
	if err != nil {
		return nil, err
	}
	s := newSession(h, id, to, route)
	s.dial = d
	h.awaited++
	return s, nil
}

// openRoute opens a route that this host's back end accepts.
func (h *Host) openRoute(id wire.SessionID, remote netip.AddrPort, from *netio.Arrival) (netio.Route, error) {
	route, err := h.Port.Route(uint64(id), remote, from)
	if err != nil {
		return nil, err
	}
	if p := route.Path(); h.Strict && from != nil && !p.XDP && !p.Pending() && !p.SameHost {
		defer route.Close()
		if p.Err != nil {
			return nil, p.Err
		}
		return nil, noXDP(remote, p)
	}
	return route, nil
}

// xdpRefused is whether a strict session will never start: the refusal came
// only after its route was opened.
func (s *Session) xdpRefused() bool {
	return !s.mayCarryData() && s.traffic.SentXDP == 0 && !s.path.Pending() && s.path.Err == nil
}

func noXDP(remote netip.AddrPort, p *netio.Path) error {
	return transport.Faultf(transport.ErrUnsupported, "AF_XDP cannot reach %s: %s", remote, p.Why).Try("or " + tryAuto)
}

func (d *dialer) due() mono.Time { return min(d.retryAt, d.deadline) }

func (s *Session) tickDialing(now mono.Time) {
	d, timeout := s.dial, s.host.PeerTimeout
	switch {
	case d.sentAt != 0 && s.xdpRefused(): // the first packet shows the interface
		s.end(noXDP(s.remote, s.path), 0)
	case now >= d.deadline:
		s.end(transport.Faultf(transport.ErrUnreachable, "no answer from %s in %v%s", s.remote, timeout, s.networkSays(nil)).
			Try("check that the server runs there, and that firewalls pass UDP port %d", s.remote.Port()), 0)
	case now >= d.retryAt:
		s.sendHandshake(now)
	}
}

func (s *Session) sendHandshake(now mono.Time) {
	d := s.dial
	if d.tries++; d.tries == 1 {
		d.sentAt = now
	}
	d.retryAt = now.Add(min(max(firstRetry, now.Sub(d.sentAt)/2), s.host.PeerTimeout/25))
	b := make([]byte, 0, floorPacket)
	h := wire.Header{Type: wire.Connect, Flags: wire.OnKernelLane, Session: s.id.Other()}
	if d.cookie != nil {
		b = append(append(h.Append(b[:0]), d.cookie...), d.message...)
	} else {
		h.Type = wire.Hello
		b = wire.AppendPadding(h.Append(b[:0]), wire.HelloSize-wire.ChecksumSize)
		if s.host.Secret != nil {
			b[wire.HeaderSize] = wire.HasSecret
		}
	}
	s.route.Keepalive(now, wire.AppendChecksum(b))
	s.countSent(netio.Single, 1)
	if s.path.Reason == netio.NoRoute {
		s.end(s.path.Err, 0)
	}
}

func (s *Session) receiveDialing(now mono.Time, h wire.Header, packet []byte) {
	d := s.dial
	body, ok := wire.Checked(packet)
	switch {
	case ok && h.Type == wire.Cookie && len(body) == wire.CookieSize:
		if string(body) != string(d.cookie) {
			d.cookie, d.tries = append(d.cookie[:0], body...), 0
			s.sendHandshake(now)
		}
	case ok && h.Type == wire.Accept:
		s.accepted(now, body)
	case ok && h.Type == wire.Refuse && len(body) > 0:
		s.end(refusal(wire.Refusal(body[0]), s.remote), 0)
	case h.Type != wire.Data: // which may well overtake its Accept
		s.host.Drops[DropHandshake]++
	}
}

func (s *Session) accepted(now mono.Time, message []byte) {
	d := s.dial
	peer, err := d.exchange.read(message)
	if err != nil {
		s.host.Drops[DropAuth]++
		return
	}
	if s.xdpRefused() {
		s.end(noXDP(s.remote, s.path), 0)
		return
	}
	s.stopDialing()
	s.establish(now, peer, d.exchange.keys)
	s.Events.Connected()
}

func (s *Session) stopDialing() {
	s.dial = nil
	s.host.awaited--
}

// dialBounced believes ICMP, since a forger on the path could as well refuse.
func (s *Session) dialBounced(a *netio.Arrival) {
	if s.refusedByPeer(a) {
		s.end(refusal(0, s.remote), 0)
		return
	}
	s.end(transport.Faultf(transport.ErrUnreachable, "cannot reach %s: %v reports: %v", s.remote, a.Reporter, a.ICMP).
		Try("check the address, that the host is up, and that firewalls pass UDP port %d", s.remote.Port()), 0)
}

// refusal explains the listener's answer; 0 is the host's, that there is none.
func refusal(code wire.Refusal, at netip.AddrPort) error {
	const sameSecret = "give both sides the same secret (Config.Secret, or --secret-file)"
	switch code {
	case 0:
		return transport.Faultf(transport.ErrRefused, "nothing listens at %s", at).Try("start the server there, or check the port")
	case wire.RefuseNotListening:
		return transport.Faultf(transport.ErrRefused, "nothing listens at %s: the endpoint there only dials", at).Try("open it with Config.Listen")
	case wire.RefuseFull:
		return transport.Faultf(transport.ErrLimit, "%s has reached its limit of peers", at).Try("try later, or raise its Config.MaxPeers")
	case wire.RefuseVersion:
		return transport.Faultf(transport.ErrUnsupported, "%s does not speak version %d of the protocol", at, wire.Version).Try("upgrade the older side")
	case wire.RefuseSecretNeeded:
		return transport.Faultf(transport.ErrAuth, "%s has a secret and this side has none", at).Try(sameSecret)
	case wire.RefuseSecretUnwanted:
		return transport.Faultf(transport.ErrAuth, "this side has a secret and %s has none", at).Try(sameSecret)
	case wire.RefuseSecretWrong:
		return transport.Faultf(transport.ErrAuth, "%s has a different secret", at).Try(sameSecret)
	case wire.RefuseNoRoute:
		return transport.Faultf(transport.ErrUnreachable, "%s has no route to this side on its device", at).Try("check its routes and its Config.Device")
	case wire.RefuseNoXDP:
		return transport.Faultf(transport.ErrUnsupported, `%s has the back end "xdp" and cannot reach this side by AF_XDP`, at).
			Try(`run "xfab doctor" there, or use "auto" there`)
	}
	return transport.Faultf(transport.ErrRefused, "%s refused for a reason newer than this version of xfab (code %d)", at, code)
}
