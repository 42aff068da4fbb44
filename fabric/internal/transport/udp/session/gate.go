package session

import (
	"crypto/hmac"
	"encoding/binary"
	"errors"
	"slices"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

// A cookie's key is replaced after epochLength, or after maxSpent sessions.
const (
	epochLength = 10 * time.Second
	maxSpent    = 1 << 14
)

// Gate answers the packets that belong to no session. It keeps nothing of a
// dialer, and sends it no more than it sent, until a cookie has proved its address.
type Gate struct {
	Host *Host
	// Listening is whether dialers are let in.
	Listening bool

	// epochs holds the present and the last. Older cookies are void.
	epochs   [2]epoch
	rotateAt mono.Time
}

// epoch is a key for cookies, and the ids that have made a session under it,
// so that a repeated handshake makes no second one.
type epoch struct {
	key   []byte
	spent []wire.SessionID // sorted; a map would take four times the memory
}

// Receive takes a packet that names no session, and returns the session that it
// makes, if any. room is whether there may be one more.
func (g *Gate) Receive(now mono.Time, h wire.Header, packet []byte, a *netio.Arrival, room bool) *Session {
	host := g.Host
	if a.XDP {
		host.Drops[DropUnleased]++
		return nil
	}
	if h.Type == wire.Data {
		g.reset(h, packet, a)
		return nil
	}
	body, ok := wire.Checked(packet)
	switch {
	case h.Type == wire.DirectRequest || h.Type == wire.DirectReply:
		host.Drops[DropUnknownSession]++ // the stream's packet that follows gets the reset
	case !ok:
		host.Drops[DropChecksum]++
	case !h.Session.Listener():
		host.Drops[DropHandshake]++
	case h.Type == wire.Hello && len(packet) >= wire.HelloSize:
		g.greet(now, h, body, a)
	case h.Type == wire.Connect && len(body) > wire.CookieSize && g.Listening:
		return g.admit(now, h, body, a, room)
	default:
		host.Drops[DropHandshake]++
	}
	return nil
}

// RefuseVersion answers a Hello of a version that is not known here.
func (g *Gate) RefuseVersion(h wire.Header, packet []byte, a *netio.Arrival) {
	g.Host.Drops[DropVersion]++
	if _, ok := wire.Checked(packet); ok && !a.XDP && h.Type == wire.Hello && len(packet) >= wire.HelloSize {
		g.refuse(a, h, wire.RefuseVersion)
	}
}

// reset tells the sender of a packet that its session is unknown here.
func (g *Gate) reset(h wire.Header, packet []byte, a *netio.Arrival) {
	host := g.Host
	if _, ok := wire.Checked(packet); !ok && host.Secret == nil {
		host.Drops[DropChecksum]++
		return
	}
	host.Drops[DropUnknownSession]++
	header := wire.Header{Type: wire.Reset, Flags: h.Lane().Flag(), Session: h.Session.Other(), Number: h.Number}
	if reset := host.Secret.sealReset(header.Append(nil)); len(reset) <= len(packet) {
		host.reply(a, reset)
	}
}

func (g *Gate) greet(now mono.Time, h wire.Header, hello []byte, a *netio.Arrival) {
	theirs, ours := hello[0]&wire.HasSecret != 0, g.Host.Secret != nil
	switch {
	case !g.Listening:
		g.refuse(a, h, wire.RefuseNotListening)
	case ours && !theirs:
		g.refuse(a, h, wire.RefuseSecretNeeded)
	case theirs && !ours:
		g.refuse(a, h, wire.RefuseSecretUnwanted)
	default:
		g.rotate(now)
		g.Host.answer(a, h, wire.Cookie, g.epochs[0].cookie(h.Session, a))
	}
}

func (g *Gate) admit(now mono.Time, h wire.Header, body []byte, a *netio.Arrival, room bool) *Session {
	host := g.Host
	g.rotate(now)
	cookie, message := body[:wire.CookieSize], body[wire.CookieSize:]
	if g.epochs[0].has(h.Session) || g.epochs[1].has(h.Session) {
		host.Drops[DropHandshake]++
		return nil
	}
	if !g.epochs[0].issued(cookie, h.Session, a) && !g.epochs[1].issued(cookie, h.Session, a) {
		host.answer(a, h, wire.Cookie, g.epochs[0].cookie(h.Session, a))
		return nil
	}
	if !room {
		g.refuse(a, h, wire.RefuseFull)
		return nil
	}
	s, refusal := host.acceptDialer(now, h, message, a)
	if s == nil {
		g.refuse(a, h, refusal)
		return nil
	}
	g.epochs[0].spend(h.Session)
	host.answer(a, h, wire.Accept, s.accept)
	return s
}

// acceptDialer makes the session for a Connect's message, or says why not.
func (h *Host) acceptDialer(now mono.Time, header wire.Header, message []byte, a *netio.Arrival) (*Session, wire.Refusal) {
	var peer wire.Params
	var accept []byte
	e, err := h.newExchange(header.Session)
	if err == nil {
		peer, err = e.read(message)
	}
	if err == nil {
		accept, err = e.write(h.params())
	}
	if err != nil {
		h.Drops[DropAuth]++
		return nil, wire.RefuseSecretWrong
	}
	route, err := h.openRoute(header.Session, a.Remote, a)
	if err != nil {
		h.Logger.Warn("xfab: refused a dialer", "peer", a.Remote, "err", err)
		if errors.Is(err, transport.ErrUnsupported) {
			return nil, wire.RefuseNoXDP
		}
		return nil, wire.RefuseNoRoute
	}
	s := newSession(h, header.Session, a.Remote, route)
	s.accept = accept
	s.establish(now, peer, e.keys)
	return s, 0
}

func (g *Gate) refuse(a *netio.Arrival, h wire.Header, code wire.Refusal) {
	g.Host.answer(a, h, wire.Refuse, []byte{byte(code)})
}

// answer replies to a handshake packet, through the kernel.
func (h *Host) answer(a *netio.Arrival, to wire.Header, kind wire.Type, body []byte) {
	header := wire.Header{Type: kind, Flags: wire.OnKernelLane, Session: to.Session.Other()}
	h.reply(a, wire.AppendChecksum(append(header.Append(nil), body...)))
}

func (h *Host) reply(a *netio.Arrival, packet []byte) {
	h.Port.Reply(a.Remote, a.Local, packet)
	h.Traffic.SentKernel++
}

// rotate starts a new epoch if the present one is old or full.
func (g *Gate) rotate(now mono.Time) {
	if now < g.rotateAt && len(g.epochs[0].spent) < maxSpent {
		return
	}
	if g.epochs[1] = g.epochs[0]; now.Sub(g.rotateAt) > epochLength {
		g.epochs[1] = epoch{}
	}
	g.epochs[0] = epoch{key: make([]byte, 32)}
	_, _ = g.Host.Entropy.Read(g.epochs[0].key)
	g.rotateAt = now.Add(epochLength)
}

func (e *epoch) has(id wire.SessionID) bool {
	_, spent := slices.BinarySearch(e.spent, id)
	return spent
}

func (e *epoch) spend(id wire.SessionID) {
	at, _ := slices.BinarySearch(e.spent, id)
	e.spent = slices.Insert(e.spent, at, id)
}

func (e *epoch) cookie(id wire.SessionID, a *netio.Arrival) []byte {
	return mac(e.key, a.Remote.AppendTo(binary.LittleEndian.AppendUint64(nil, uint64(id))))
}

func (e *epoch) issued(cookie []byte, id wire.SessionID, a *netio.Arrival) bool {
	return e.key != nil && hmac.Equal(cookie, e.cookie(id, a))
}
