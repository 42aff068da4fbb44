package udp

import (
	"crypto/hmac"
	"encoding/binary"
	"errors"
	"io"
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

// listener answers the packets that belong to no session. It keeps nothing of a
// dialer, and sends it no more than it sent, until a cookie has proved its address.
type listener struct {
	// epochs holds the present and the last. Older cookies are void.
	epochs   [2]epoch
	rotateAt mono.Time
	// warnAt is when a dialer of another version is next worth a line in the log.
	warnAt mono.Time
}

// epoch is a key for cookies, and the ids that have made a session under it,
// so that a repeated handshake makes no second one.
type epoch struct {
	key   []byte
	spent []wire.SessionID // sorted; a map would take four times the memory
}

// receiveStranger takes a packet that names no session, and reports whether it made one.
func (t *Transport) receiveStranger(now mono.Time, h wire.Header, packet []byte, a *netio.Arrival) bool {
	switch body, ok := wire.Checked(packet); {
	case h.Type == wire.Data && (ok || t.secret != nil):
		t.reset(h, packet, a)
	case h.Type == wire.DirectRequest || h.Type == wire.DirectReply:
		t.drops[dropUnknownSession]++ // the keepalive that follows gets the reset
	case !ok:
		t.drops[dropChecksum]++
	case h.Session.Listener() && h.Type == wire.Hello && len(packet) >= wire.HelloSize:
		t.greet(now, h, body, a)
	case h.Session.Listener() && h.Type == wire.Connect && len(body) > wire.CookieSize && t.cfg.Accept != nil:
		return t.admit(now, h, body, a)
	default:
		t.drops[dropHandshake]++
	}
	return false
}

// receiveOtherVersion takes a packet of another version of the protocol. All have
// the same header, Hello and refusal of a version, so that each can refuse the others.
func (t *Transport) receiveOtherVersion(now mono.Time, h wire.Header, packet []byte, a *netio.Arrival) {
	t.drops[dropVersion]++
	switch _, ok := wire.Checked(packet); {
	case ok && h.Type == wire.Hello && len(packet) >= wire.HelloSize:
		t.reply(a, wire.RefuseVersionOf(packet))
		if now >= t.listener.warnAt {
			t.listener.warnAt = now.Add(epochLength)
			t.cfg.Logger.Warn("xfab: refused a dialer", "err", otherVersion(a.Remote, wire.VersionOf(packet)))
		}
	case ok && h.Type == wire.Refuse && t.find(h.Session) && t.latest.state == dialing:
		t.latest.end(otherVersion(t.latest.remote, wire.VersionOf(packet)), 0)
	}
}

// reset tells the sender of a packet that its session is unknown here.
func (t *Transport) reset(h wire.Header, packet []byte, a *netio.Arrival) {
	t.drops[dropUnknownSession]++
	header := wire.Header{Type: wire.Reset, Flags: wire.ToSocket, Session: h.Session.Other(), Number: t.serial}
	if reset := t.secret.sealReset(header.Append(nil), a.Local, t.port.Addr().Port()); len(reset) <= len(packet) {
		t.reply(a, reset)
	}
}

func (t *Transport) greet(now mono.Time, h wire.Header, hello []byte, a *netio.Arrival) {
	theirs, ours := hello[0]&wire.HasSecret != 0, t.secret != nil
	switch {
	case t.cfg.Accept == nil:
		t.refuse(a, h, wire.RefuseNotListening)
	case ours && !theirs:
		t.refuse(a, h, wire.RefuseSecretNeeded)
	case theirs && !ours:
		t.refuse(a, h, wire.RefuseSecretUnwanted)
	default:
		t.listener.rotate(now, t.entropy)
		t.answer(a, h, wire.Cookie, t.listener.epochs[0].cookie(h.Session, a))
	}
}

// admit takes a Connect, and reports whether it made a session.
func (t *Transport) admit(now mono.Time, h wire.Header, body []byte, a *netio.Arrival) bool {
	t.listener.rotate(now, t.entropy)
	present, last := &t.listener.epochs[0], &t.listener.epochs[1]
	switch cookie := body[:wire.CookieSize]; {
	case present.has(h.Session) || last.has(h.Session):
		t.drops[dropHandshake]++
	case !present.issued(cookie, h.Session, a) && !last.issued(cookie, h.Session, a):
		t.answer(a, h, wire.Cookie, present.cookie(h.Session, a))
	case len(t.sessions) >= t.cfg.MaxConns:
		t.refuse(a, h, wire.RefuseFull)
	default:
		s, refusal := t.acceptDialer(now, h.Session, body[wire.CookieSize:], a)
		if s == nil {
			t.refuse(a, h, refusal)
			return false
		}
		present.spend(h.Session)
		t.answer(a, h, wire.Accept, s.accept)
		s.events = t.cfg.Accept(s)
		return true
	}
	return false
}

// acceptDialer makes the session for a Connect's message, or says why not.
func (t *Transport) acceptDialer(now mono.Time, id wire.SessionID, message []byte, a *netio.Arrival) (*session, wire.Refusal) {
	var peer wire.Params
	var accept []byte
	e, err := t.newExchange(id)
	if err == nil {
		peer, err = e.read(message)
	}
	if err == nil {
		t.serial++
		accept, err = e.write(t.params(a.Local))
	}
	if err != nil {
		t.drops[dropAuth]++
		return nil, wire.RefuseSecretWrong
	}
	route, err := t.openRoute(id, a.Remote, a)
	if err != nil {
		t.cfg.Logger.Warn("xfab: refused a dialer", "peer", a.Remote, "err", err)
		if errors.Is(err, transport.ErrUnsupported) {
			return nil, wire.RefuseNoXDP
		}
		return nil, wire.RefuseNoRoute
	}
	s := t.newSession(id, a.Remote, route)
	s.accept = accept
	s.establish(now, peer, e.keys)
	return s, 0
}

// mayRepeatAccept allows for a NAT that has moved the dialer. An address that is
// not proven gets no more than it sent.
func (s *session) mayRepeatAccept(connect []byte, a *netio.Arrival) bool {
	return a.Remote == s.remote || len(connect) >= wire.HeaderSize+len(s.accept)+wire.ChecksumSize
}

func (t *Transport) refuse(a *netio.Arrival, h wire.Header, code wire.Refusal) {
	t.answer(a, h, wire.Refuse, []byte{byte(code)})
}

// answer replies to a handshake packet, through the kernel.
func (t *Transport) answer(a *netio.Arrival, to wire.Header, kind wire.Type, body []byte) {
	header := wire.Header{Type: kind, Flags: wire.ToSocket, Session: to.Session.Other()}
	t.reply(a, wire.AppendChecksum(append(header.Append(nil), body...)))
}

func (t *Transport) reply(a *netio.Arrival, packet []byte) {
	t.port.Reply(a.Remote, a.Local, packet)
	t.traffic.SentKernel++
}

// rotate starts a new epoch if the present one is old or full.
func (l *listener) rotate(now mono.Time, entropy io.Reader) {
	if now < l.rotateAt && len(l.epochs[0].spent) < maxSpent {
		return
	}
	if l.epochs[1] = l.epochs[0]; now.Sub(l.rotateAt) > epochLength {
		l.epochs[1] = epoch{}
	}
	l.epochs[0] = epoch{key: make([]byte, 32)}
	_, _ = entropy.Read(l.epochs[0].key)
	l.rotateAt = now.Add(epochLength)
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
