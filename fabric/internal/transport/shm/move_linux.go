package shm

import (
	"cmp"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// Neighbours take turns to send four steps over their network connection, before
// any frame. A step that bears a reason is the last, and both stay on the network.
//
//  1. The dialer binds a datagram socket, and sends its name and a token.
//  2. The listener has sent that socket the token, its ring and one end of a socket pair.
//  3. The dialer has mapped the ring, and sent its own through the pair.
//  4. The listener has mapped that. Both close the network connection.

// step is a reason, an errno, the sender's PeerTimeout in milliseconds, a name and a token.
type step [1 + 1 + 4 + 2*tokenSize]byte

const tokenSize = 16

func (s *step) name() []byte  { return s[6:][:tokenSize] }
func (s *step) token() []byte { return s[6+tokenSize:] }

// move takes the events of a new network connection until its path is chosen.
type move struct {
	t       *Transport
	network transport.Movable
	// dialer is nil at the listener.
	dialer transport.Events
	peer   locality
	timer  container.Timer[ticker]
	link   container.Link[move]

	// have counts the bytes of in that have come, and taken the steps that have.
	in, out     step
	have, taken int
	meeting     meeting
	conn        *conn
}

// Dial implements transport.Transport.
func (t *Transport) Dial(to netip.AddrPort, ev transport.Events) (transport.Conn, error) {
	m := &move{t: t, dialer: ev}
	conn, err := t.network.Dial(to, m)
	if err == nil {
		m.network = conn.(transport.Movable)
	}
	return conn, err
}

func (t *Transport) accept(conn transport.Conn) transport.Events {
	m := &move{t: t, network: conn.(transport.Movable)}
	return m.begin()
}

func (m *move) Connected() { m.begin() }

// begin returns who takes the network connection's events.
func (m *move) begin() transport.Events {
	t := m.t
	m.peer = decodeLocality(m.network.Locality())
	if o := t.here.obstacleTo(m.peer); o.reason != noReason {
		return m.stay(o)
	}
	m.timer.Item = m
	t.timers.Set(&m.timer, mono.Now().Add(t.cfg.PeerTimeout))
	t.moves.Push(&m.link, m)
	if m.dialer == nil {
		return m
	}
	_, _ = rand.Read(m.out[:]) // never fails
	o := m.prepare()
	if o.reason == noReason {
		o = failure(cannotBind, m.meeting.bind(m.address(&m.out)))
	}
	return m.answer(o)
}

// failure makes an obstacle of err, unless that is nil.
func failure(r reason, err error) (o obstacle) {
	switch {
	case errors.Is(err, unix.EMFILE), errors.Is(err, unix.ENFILE), errors.Is(err, unix.ETOOMANYREFS):
		o.reason = fewDescriptors
	case err != nil:
		o.reason = r
		errors.As(err, &o.errno)
	}
	return o
}

func (m *move) address(first *step) string {
	name := hex.EncodeToString(first.name())
	if m.peer.namespace == m.t.here.namespace {
		return "@xfab/shm/" + name
	}
	return m.t.directory + "/" + socketPrefix + name
}

// prepare takes a place among the neighbours.
func (m *move) prepare() obstacle {
	t := m.t
	if t.neighbours >= t.maxNeighbours {
		return obstacle{reason: tooManyNeighbours}
	}
	m.conn = t.newConn(m.network.Info().Remote)
	return failure(cannotMap, t.openEpoll())
}

// Received implements transport.Events. Only a last step has frames behind it.
func (m *move) Received(b []byte) (frames int) {
	n := copy(m.in[m.have:], b)
	if m.have += n; m.have < len(m.in) {
		return 0
	}
	m.have = 0
	m.taken++
	if ev := m.take(); n < len(b) && ev != m {
		return ev.Received(b[n:])
	} else if n < len(b) {
		m.fail(transport.Faultf(transport.ErrPeerLost, "the peer broke the protocol: it sent a step out of turn"))
	}
	return 1
}

// take acts on a step, and returns who takes the further events.
func (m *move) take() transport.Events {
	switch why := reason(m.in[0]); {
	case why != noReason:
		return m.stay(obstacle{why, true, syscall.Errno(m.in[1])})
	case m.dialer == nil && m.taken == 1:
		return m.answer(m.offer())
	case m.dialer != nil && m.taken == 1:
		return m.answer(m.takeOffer())
	case m.dialer == nil:
		if ev := m.answer(m.takeRing()); ev != m {
			return ev
		}
	}
	c := m.conn
	m.conn = nil
	m.leave()
	m.network.Close()
	c.start(time.Duration(le.Uint32(m.in[2:])) * time.Millisecond)
	if m.dialer == nil {
		c.events = m.t.cfg.Accept(c)
	} else {
		c.events = m.dialer
		m.dialer.(transport.Mover).Move(c)
		m.dialer.Connected()
	}
	return ignored{}
}

// answer sends the next step, and returns who takes the further events.
func (m *move) answer(o obstacle) transport.Events {
	m.out[0], m.out[1] = byte(o.reason), byte(o.errno)
	le.PutUint32(m.out[2:], uint32(min(m.t.cfg.PeerTimeout.Milliseconds(), 1<<31)))
	switch {
	case !m.network.Send(nil, m.out[:]):
		return m.fail(transport.Faultf(transport.ErrLimit, "there is no room to greet the peer").Try("raise Config.Budget"))
	case o.reason != noReason:
		return m.stay(o)
	}
	return m
}

// offer is step 2.
func (m *move) offer() obstacle {
	if o := m.prepare(); o.reason != noReason {
		return o
	}
	file, err := m.conn.makeRing()
	if err != nil {
		return failure(cannotMap, err)
	}
	defer closeFile(&file)
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return failure(cannotBind, err)
	}
	defer closeFile(&pair[1])
	if err := m.conn.adopt(pair[0]); err != nil {
		return failure(cannotBind, err)
	}
	return failure(cannotReach, post(m.address(&m.in), m.in.token(), file, pair[1]))
}

// takeOffer is step 3.
func (m *move) takeOffer() obstacle {
	defer m.meeting.close()
	fds, err := m.meeting.collect(m.out.token())
	if err != nil {
		return failure(cannotReach, err)
	}
	if domain, _ := unix.GetsockoptInt(fds[1], unix.SOL_SOCKET, unix.SO_DOMAIN); domain != unix.AF_UNIX {
		discard(fds)
		return failure(cannotReach, unix.ENOTSOCK)
	}
	if err := cmp.Or(m.conn.mapPeer(fds[0]), m.conn.adopt(fds[1])); err != nil {
		return failure(cannotMap, err)
	}
	file, err := m.conn.makeRing()
	if err != nil {
		return failure(cannotMap, err)
	}
	defer closeFile(&file)
	return failure(cannotReach, send(m.conn.socket, nil, bell, file))
}

// takeRing is step 4.
func (m *move) takeRing() obstacle {
	_, fds, err := receive(m.conn.socket, m.t.message[:])
	if err != nil || len(fds) != 1 {
		discard(fds)
		return failure(cannotReach, cmp.Or[error](err, unix.EBADMSG))
	}
	return failure(cannotMap, m.conn.mapPeer(fds[0]))
}

// stay leaves the peer on the network, if both sides can bear that, and returns who takes its events.
func (m *move) stay(o obstacle) transport.Events {
	t, ev := m.t, m.dialer
	if (t.here.wishes|m.peer.wishes)&insists != 0 {
		return m.fail(transport.Faultf(transport.ErrUnsupported, `one side has the back end "shm", but %v`, o).
			Try(`use "auto" to fall back to the network`))
	}
	m.leave()
	t.explain(m.network, o)
	if ev == nil {
		ev = t.cfg.Accept(m.network)
	}
	if m.network.Redirect(ev); m.dialer != nil {
		ev.Connected()
	}
	return ev
}

// fail ends the connection, after the steps that it holds.
func (m *move) fail(why error) transport.Events {
	m.leave()
	if m.network.Close(); m.dialer != nil {
		m.dialer.Ended(why)
	}
	return ignored{}
}

// leave frees what the move holds, and takes no more events.
func (m *move) leave() {
	m.network.Redirect(ignored{})
	m.t.timers.Stop(&m.timer)
	m.link.Remove()
	if m.meeting.close(); m.conn != nil {
		m.conn.free()
		m.conn = nil
	}
}

func (m *move) tick(mono.Time) {
	m.fail(transport.Faultf(transport.ErrUnreachable, "%v fell silent while connecting", m.network.Info().Remote).
		Try("check that its process is running and not stopped"))
}

func (m *move) Ended(why error) {
	if m.leave(); m.dialer != nil {
		m.dialer.Ended(why)
	}
}

func (m *move) Skipped(int, region.Verdict) { m.network.Abort() }
func (m *move) Writable()                   {}
func (m *move) Completed(*transport.RMA)    {}

// ignored takes the events of a network connection that is no longer needed.
type ignored struct{}

func (ignored) Connected()                  {}
func (ignored) Received([]byte) int         { return 0 }
func (ignored) Skipped(int, region.Verdict) {}
func (ignored) Writable()                   {}
func (ignored) Completed(*transport.RMA)    {}
func (ignored) Ended(error)                 {}
