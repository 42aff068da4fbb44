// Package udp is the back end that speaks xfab's own protocol. It joins
// sessions to a port: it finds the session of each packet, runs their timers,
// and lets them send in turn.
package udp

import (
	"crypto/rand"
	"io"
	"net/netip"
	"sync/atomic"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/session"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// Backend implements transport.Backend.
type Backend struct {
	host     session.Host
	gate     session.Gate
	port     netio.Port
	clock    func() mono.Time
	accept   func(transport.Conn) transport.Events
	maxConns int

	conns map[wire.SessionID]*conn
	// latest spares the map for the packets of a burst.
	latest *conn
	// unsettled is set while latest has had a packet and no remind since.
	unsettled bool
	timers    timers
	// stirred holds the sessions with something new to send, and backlogged
	// those that have had a turn and have more.
	stirred, backlogged container.Queue[*conn]
	// unread is what the last Poll left of the port's batch.
	unread []netio.Arrival
	// unshared is the last reason logged for which AllocShared had no memory.
	unshared atomic.Pointer[string]
}

// conn is a session with its place in the back end's queues.
type conn struct {
	*session.Session
	b      *Backend
	queued bool
	// due is never later than the session's Due, and index its place in timers.
	due   mono.Time
	index int
}

var modes = map[string]netio.Mode{"auto": netio.Auto, "xdp": netio.XDP, "udp": netio.UDP}

// Open opens the back end "auto", "xdp" or "udp".
func Open(cfg transport.Config) (transport.Backend, error) {
	port, err := netio.Open(netio.Config{
		Mode:    modes[cfg.Name],
		Listen:  cfg.Listen,
		Accepts: cfg.Accept != nil,
		Device:  cfg.Device,
		Options: cfg.Options,
		Logger:  cfg.Logger,
	})
	if err != nil {
		return nil, err
	}
	b, err := New(cfg, port, mono.Now, rand.Reader)
	if err != nil {
		port.Close()
		return nil, err
	}
	return b, nil
}

// New is Open with the outside world given, so that a simulator can be it.
func New(cfg transport.Config, port netio.Port, clock func() mono.Time, entropy io.Reader) (*Backend, error) {
	secret, err := session.NewSecret(cfg.Secret)
	if err != nil {
		return nil, err
	}
	b := &Backend{port: port, clock: clock, accept: cfg.Accept, maxConns: cfg.MaxConns, conns: map[wire.SessionID]*conn{}}
	b.host = session.Host{
		Port:        port,
		Regions:     cfg.Regions,
		PeerTimeout: cfg.PeerTimeout,
		Strict:      modes[cfg.Name] == netio.XDP,
		Secret:      secret,
		Entropy:     entropy,
		Logger:      cfg.Logger,
		Budget:      cfg.Budget,
		Arena:       newArena(cfg, port),
	}
	b.gate = session.Gate{Host: &b.host, Listening: cfg.Accept != nil}
	return b, nil
}

// now reads the clock, and ends the leases that have run out by it.
func (b *Backend) now() mono.Time {
	now := b.clock()
	b.port.Expire(now)
	return now
}

func (b *Backend) Addr() netip.AddrPort { return b.port.Addr() }

func (b *Backend) Info() transport.Info {
	drops := map[string]uint64{}
	b.host.Drops.AddTo(drops)
	b.port.Drops(drops)
	return transport.Info{
		CoherentAtomics: true,
		Encrypted:       b.host.Secret != nil,
		Buffered:        b.host.Buffered,
		Traffic:         b.host.Traffic,
		Drops:           drops,
	}
}

func (b *Backend) Dial(to netip.AddrPort, ev transport.Events) (transport.Conn, error) {
	if len(b.conns) >= b.maxConns {
		return nil, transport.Faultf(transport.ErrLimit, "the limit of %d connections is reached", b.maxConns).
			Try("close some peers, or raise Config.MaxPeers")
	}
	s, err := b.host.Dial(b.now(), netip.AddrPortFrom(to.Addr().Unmap(), to.Port()))
	if err != nil {
		return nil, err
	}
	s.Events = ev
	return b.adopt(s), nil
}

func (b *Backend) adopt(s *session.Session) *conn {
	c := &conn{Session: s, b: b, due: mono.Never}
	s.Stir = c.stir
	b.conns[s.ID()] = c
	b.timers.add(c)
	c.stir()
	return c
}

func (b *Backend) forget(c *conn) {
	delete(b.conns, c.ID())
	b.timers.remove(c)
	if b.latest == c {
		b.latest = nil
	}
}

func (c *conn) Info() transport.ConnInfo { return c.Describe(c.b.now()) }

// Alloc returns plain memory: the process serves any equally fast.
func (b *Backend) Alloc(size int) (mem []byte, free func(), err error) {
	// Go aligns whatever is a multiple of a word long.
	return make([]byte, (size+region.WordSize-1)&^(region.WordSize-1))[:size:size], func() {}, nil
}

func (b *Backend) Close() error {
	now := b.now()
	for _, c := range b.timers {
		c.Cut(now)
	}
	b.conns, b.timers, b.latest, b.unread = nil, nil, nil, nil
	if b.host.Arena != nil {
		b.host.Arena.Close()
	}
	return b.port.Close()
}
