package udp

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

// Dial implements transport.Transport. The handshake starts at the next Poll.
func (t *Transport) Dial(to netip.AddrPort, ev transport.Events) (transport.Conn, error) {
	if len(t.sessions) >= t.cfg.MaxConns {
		return nil, transport.Faultf(transport.ErrLimit, "the limit of %d connections is reached", t.cfg.MaxConns).
			Try("close some peers, or raise Config.MaxPeers")
	}
	now, id, to := t.now(), wire.SessionID(t.random())&^1, netip.AddrPortFrom(to.Addr().Unmap(), to.Port())
	exchange, err := t.newExchange(id)
	if err != nil {
		return nil, err
	}
	route, err := t.openRoute(id, to, nil)
	if err != nil {
		return nil, err
	}
	s := t.newSession(id, to, route)
	s.events, s.dial = ev, &dialer{exchange: exchange, retryAt: now, deadline: now.Add(t.cfg.PeerTimeout)}
	return s, nil
}

// openRoute opens a route that this host's back end accepts.
func (t *Transport) openRoute(id wire.SessionID, remote netip.AddrPort, from *netio.Arrival) (netio.Route, error) {
	route, err := t.port.Route(uint64(id), remote, from)
	if err != nil {
		return nil, err
	}
	if p := route.Path(); t.strict && from != nil && !p.XDP && !p.Pending() && !p.SameHost {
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
func (s *session) xdpRefused() bool {
	return !s.hasLink() && s.traffic.SentXDP == 0 && !s.path.Pending() && s.path.Err == nil
}

func noXDP(remote netip.AddrPort, p *netio.Path) error {
	return transport.Faultf(transport.ErrUnsupported, "AF_XDP cannot reach %s: %s", remote, p.Why).Try("or " + tryAuto)
}

func (s *session) tickDialing(now mono.Time) {
	d, timeout := s.dial, s.t.cfg.PeerTimeout
	switch {
	case d.sentAt != 0 && s.xdpRefused(): // the first packet shows the interface
		s.end(noXDP(s.remote, s.path), 0)
	case now >= d.deadline && s.path.Err != nil:
		s.end(s.path.Err, 0)
	case now >= d.deadline:
		s.end(transport.Faultf(transport.ErrUnreachable, "no answer from %s in %v%s", s.remote, timeout, s.networkSays()).
			Try("check that the server runs there, and that firewalls pass %s port %d", s.t.protocol, s.remote.Port()), 0)
	case now >= d.retryAt:
		s.sendHandshake(now)
	}
}

func (s *session) sendHandshake(now mono.Time) {
	d := s.dial
	if d.tries++; d.tries == 1 {
		d.sentAt = now
	}
	d.retryAt = now.Add(min(max(firstRetry, now.Sub(d.sentAt)/2), s.t.cfg.PeerTimeout/25))
	b := make([]byte, 0, floorPacket)
	h := wire.Header{Type: wire.Connect, Flags: wire.ToSocket, Session: s.id.Other()}
	if d.cookie != nil {
		b = append(append(h.Append(b[:0]), d.cookie...), d.message...)
	} else {
		h.Type = wire.Hello
		b = wire.AppendHello(h.Append(b), s.t.secret != nil)
	}
	s.route.Keepalive(now, wire.AppendChecksum(b))
	s.countSent(netio.Single, 1)
	if s.path.Reason == netio.NoRoute {
		s.end(s.path.Err, 0)
	}
}

func (s *session) receiveDialing(now mono.Time, h wire.Header, packet []byte, a *netio.Arrival) {
	d := s.dial
	body, ok := wire.Checked(packet)
	switch {
	case ok && h.Type == wire.Cookie && len(body) == wire.CookieSize:
		if d.message == nil {
			var err error
			if d.message, err = d.exchange.write(s.t.params(a.Local)); err != nil {
				s.end(err, 0)
				return
			}
		}
		if string(body) != string(d.cookie) {
			d.cookie, d.tries = append(d.cookie[:0], body...), 0
			s.sendHandshake(now)
		}
	case ok && h.Type == wire.Accept && d.message != nil:
		s.accepted(now, body)
	case ok && h.Type == wire.Refuse && len(body) > 1 && wire.Refusal(body[0]) == wire.RefuseVersion:
		s.end(otherVersion(s.remote, body[1]), 0)
	case ok && h.Type == wire.Refuse && len(body) > 0:
		s.end(refusal(wire.Refusal(body[0]), s.remote), 0)
	case h.Type != wire.Data: // which may well overtake its Accept
		s.t.drops[dropHandshake]++
	}
}

func (s *session) accepted(now mono.Time, message []byte) {
	d := s.dial
	peer, err := d.exchange.read(message)
	if err != nil {
		s.t.drops[dropAuth]++
		return
	}
	if s.xdpRefused() {
		s.end(noXDP(s.remote, s.path), 0)
		return
	}
	s.dial = nil
	s.establish(now, peer, d.exchange.keys)
	s.events.Connected()
}

// dialRefused believes ICMP, since a forger on the path could as well refuse.
func (s *session) dialRefused(a *netio.Arrival) {
	if s.refusedByPeer(a) {
		s.end(refusal(0, s.remote), 0)
		return
	}
	if s.path.Err != nil {
		s.end(s.path.Err, 0)
		return
	}
	s.end(transport.Faultf(transport.ErrUnreachable, "cannot reach %s: %v reports: %v", s.remote, a.Reporter, a.ICMP).
		Try("check the address, that the host is up, and that firewalls pass %s port %d", s.t.protocol, s.remote.Port()), 0)
}

// refusal explains the listener's answer; 0 is the host's, that there is none.
func refusal(code wire.Refusal, at netip.AddrPort) error {
	const sameSecret = "give both sides the same secret (Config.Secret, or --secret-file)"
	switch code {
	case 0:
		return transport.Faultf(transport.ErrRefused, "nothing listens at %s", at).Try("start the server there, or check the port and that no firewall rejects it")
	case wire.RefuseNotListening:
		return transport.Faultf(transport.ErrRefused, "nothing listens at %s: the endpoint there only dials", at).Try("open it with Config.Listen")
	case wire.RefuseFull:
		return transport.Faultf(transport.ErrLimit, "%s has reached its limit of peers", at).Try("try later, or raise its Config.MaxPeers")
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

func otherVersion(at netip.AddrPort, theirs byte) error {
	return transport.Faultf(transport.ErrUnsupported, "%s speaks version %d of the protocol, and this side version %d", at, theirs, wire.Version).
		Try("upgrade xfab on the older side")
}
