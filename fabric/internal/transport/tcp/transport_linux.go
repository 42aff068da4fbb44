package tcp

import (
	"crypto/rand"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/internal/host/agent"
	"github.com/xfab-io/xfab/internal/mono"
)

const (
	// A look at the sockets is a system call, which small messages on other paths should not pay for.
	// So every Poll looks only within recent of the last traffic, and later ones ever more rarely.
	recent, rarestLook = 500 * time.Microsecond, time.Millisecond
	// maxTurns bounds the sockets and the timers that one Poll serves.
	maxTurns = 64
)

// Transport is an endpoint's TCP sockets. It is a transport.Bulk.
type Transport struct {
	cfg transport.Config
	options
	addr netip.AddrPort
	// namespace is where the sockets belong, or nil if that could not be held.
	namespace *agent.Namespace

	// epoll holds the sockets, or is -1 while there are none.
	epoll   int
	sockets map[int32]*socket
	serial  int32
	events  [maxTurns]unix.EpollEvent
	timers  container.Timers[*socket]
	// expecting says that traffic is about to come.
	expecting               bool
	now, activeAt, lookedAt mono.Time

	listeners []*socket
	strangers container.List[socket]

	// offers holds the sessions that subflows may join.
	offers      map[sessionID]*bulk
	subflows    container.List[subflow]
	maxSubflows int
	stagings    int
	runnable    container.List[task]
	traffic     transport.Traffic
	drops       map[string]uint64
	logged      reasonKind

	// sessions is nil until the first that goes by the tunnel.
	sessions *udp.Transport
	tunnel   tunnel
}

// Open opens the transport "tcp", or the part of "auto" that TCP plays.
func Open(cfg transport.Config) (transport.Transport, error) {
	o, err := parseOptions(&cfg)
	if err != nil {
		return nil, err
	}
	t := &Transport{
		cfg: cfg, options: o, epoll: -1, now: mono.Now(), maxSubflows: 512,
		sockets: map[int32]*socket{}, offers: map[sessionID]*bulk{}, drops: map[string]uint64{},
	}
	var files unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &files) == nil {
		t.maxSubflows = int(min(files.Cur/4, 512))
	}
	if namespace, err := agent.CurrentNamespace(); err == nil {
		t.namespace = &namespace
	}
	if err = t.start(); err != nil {
		_ = t.Close() // the first error is the one that matters
		return nil, err
	}
	return t, nil
}

func (t *Transport) start() (err error) {
	ip := t.cfg.Listen.Addr().Unmap()
	if t.cfg.Name == "tcp" && (!ip.IsValid() || ip.IsUnspecified()) {
		if ip, err = netio.Dialable(t.cfg.Device, ip.Is4()); err != nil {
			return err
		}
	}
	if t.takesSessions && t.cfg.Accept != nil {
		if err = t.listen(); err == nil {
			err = t.openSessions()
		}
	}
	t.addr = netip.AddrPortFrom(ip, t.port)
	return err
}

func (t *Transport) openSessions() (err error) {
	cfg := t.cfg
	cfg.Name, t.tunnel = "tcp", tunnel{t: t, links: map[netip.AddrPort]*link{}}
	t.sessions, err = udp.New(cfg, &t.tunnel, mono.Now, rand.Reader)
	return err
}

// Addr implements transport.Transport.
func (t *Transport) Addr() netip.AddrPort { return t.addr }

// Dial implements transport.Transport.
func (t *Transport) Dial(to netip.AddrPort, ev transport.Events) (transport.Conn, error) {
	if t.off {
		return nil, transport.Faultf(transport.ErrUnsupported, "%v", reason{kind: declined})
	}
	if t.sessions == nil {
		if err := t.openSessions(); err != nil {
			return nil, err
		}
	}
	return t.sessions.Dial(to, ev)
}

// Poll implements transport.Transport.
func (t *Transport) Poll() (busy bool, now mono.Time) {
	if len(t.sockets) > 0 {
		t.readClock()
		if t.expecting {
			t.activeAt, t.expecting = t.now, false
		}
		quiet, due := t.now.Sub(t.activeAt), t.timers.Due() <= t.now
		if quiet < recent || t.now.Sub(t.lookedAt) >= min(quiet/16, rarestLook) || due {
			busy = t.look()
		}
		for turn := 0; due && t.timers.Due() <= t.now && turn < maxTurns; turn++ {
			s := t.timers.First().Item
			t.timers.Stop(&s.timer)
			s.owner.expired()
		}
	}
	if t.sessions != nil && min(t.sessions.Due(), t.tunnel.Arm()) != mono.Never {
		found, _ := t.sessions.Poll()
		busy = busy || found
		t.readClock()
	}
	return busy, t.now
}

// readClock also finds out whether this side has been stopped for long. What
// came meanwhile may belong to operations that the peer has since given up.
func (t *Transport) readClock() {
	before := t.now
	if t.now = mono.Now(); t.now.Sub(before) > t.cfg.PeerTimeout/2 {
		for f := t.subflows.First(); f != nil; f = t.subflows.First() {
			f.retire(reason{kind: paused})
		}
	}
}

func (t *Transport) look() (busy bool) {
	n := pollEvents(t.epoll, t.events[:])
	if t.lookedAt = t.now; n > 0 {
		t.activeAt = t.now
	}
	for _, event := range t.events[:n] {
		if s := t.sockets[event.Fd]; s != nil && s.serial == event.Pad {
			s.owner.ready(event.Events)
		}
	}
	return t.runnable.Len() > 0
}

// Flush implements transport.Transport.
func (t *Transport) Flush() {
	if t.sessions != nil {
		t.sessions.Flush()
		t.tunnel.Flush()
	}
}

// Due implements transport.Transport.
func (t *Transport) Due() mono.Time {
	switch {
	case t.runnable.Len() > 0:
		return 0
	case t.sessions != nil:
		return min(t.timers.Due(), t.sessions.Due(), t.tunnel.Arm())
	}
	return t.timers.Due()
}

// Arm implements transport.Transport.
func (t *Transport) Arm() mono.Time {
	if t.lookedAt = 0; t.sessions != nil {
		return min(t.sessions.Arm(), t.Due())
	}
	return t.Due()
}

// Info implements transport.Transport.
func (t *Transport) Info() transport.Info {
	info := transport.Info{CoherentAtomics: true, Encrypted: t.cfg.Secret != nil, Drops: map[string]uint64{}}
	if t.sessions != nil {
		info = t.sessions.Info()
	}
	info.Add(transport.Info{Traffic: t.traffic, Drops: t.drops})
	return info
}

// Close implements transport.Transport.
func (t *Transport) Close() (err error) {
	for f := t.subflows.First(); f != nil; f = t.subflows.First() {
		f.bulk.Close()
	}
	if t.sessions != nil {
		err = t.sessions.Close()
	}
	for _, s := range t.sockets {
		s.close()
	}
	if t.namespace != nil {
		t.namespace.Close()
	}
	return err
}
