// Package udp is the transport of the back ends auto, xdp and udp: a reliable
// stream of bytes for each peer, in UDP packets that take AF_XDP where they can.
// doc.go gives the rules, and package wire the formats.
//
// It is a state machine that owns no goroutine, socket or clock. Bytes travel so:
//
//	sendstream.go      the engine's frames join a session's stream
//	send.go            which is cut into packets, as grants.go and congestion.go allow
//	recovery.go        each is remembered until it is acknowledged or lost
//	poll.go            the peer finds the packet's session
//	receive.go         which checks it, and takes its acknowledgement and its grant
//	receivestream.go   and hands the bytes to its engine, in order
package udp

import (
	cryptorand "crypto/rand"
	"encoding/binary"
	"io"
	"math/rand/v2"
	"net/netip"
	"sync/atomic"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/xdprma"
	"github.com/xfab-io/xfab/internal/mono"
)

// Transport is the sessions of one UDP port.
type Transport struct {
	cfg   transport.Config
	port  netio.Port
	clock func() mono.Time
	// strict keeps data on AF_XDP, or ends the session with the reason.
	strict bool
	// protocol is what the port sends, for messages: "UDP", or "TCP" for a tunnel.
	protocol string

	sessions map[wire.SessionID]*session
	// latest spares the map for the packets of a burst.
	latest   *session
	deferred deferredAck
	// manyReady is whether this Flush serves enough sessions for them to share GSO batches.
	manyReady bool
	flushedAt mono.Time
	// packets counts those of the latest Poll.
	packets int
	timers  container.Timers[*session]
	// ready holds the sessions with something new to send, and busy those that
	// have had a turn and have more.
	ready, busy container.Queue[*session]
	scheduler   scheduler
	// unread is what the last Poll left of the port's batch, and frames counts those delivered.
	unread []netio.Arrival
	frames int
	// buffered is the part of the budget in use, and early the part of that beyond gaps.
	buffered, early int

	traffic transport.Traffic
	drops   dropCounts

	listener listener
	// serial is wire.Params.Serial.
	serial uint32
	// secret is nil without one.
	secret *secretKeys
	// entropy gives ids, tokens and keys, and never fails.
	entropy io.Reader
	jitter  *rand.Rand
	// lastProbe is the last time that probeTurn has handed out.
	lastProbe mono.Time
	overflow  struct {
		count        uint64
		at, lookedAt mono.Time
	}

	// heap is the memory shared with the XDP program, or nil. unshared is the last
	// reason logged for which it had none.
	heap     *xdprma.Heap
	unshared atomic.Pointer[string]

	// Room for one packet at a time.
	received, sending wire.Options
	scratch           [floorPacket]byte
}

var modes = map[string]netio.Mode{"auto": netio.Auto, "xdp": netio.XDP, "udp": netio.UDP}

// Open opens the transport "auto", "xdp" or "udp".
func Open(cfg transport.Config) (transport.Transport, error) {
	port, err := netio.Open(netio.Config{
		Mode: modes[cfg.Name], Listen: cfg.Listen, Accepts: cfg.Accept != nil, Device: cfg.Device,
		Options: cfg.Options, Logger: cfg.Logger, Poller: cfg.Poller,
	})
	if err != nil {
		return nil, err
	}
	t, err := New(cfg, port, mono.Now, cryptorand.Reader)
	if err != nil {
		port.Close()
		return nil, err
	}
	return t, nil
}

// New is Open with the outside world given, so that a simulator can be it.
func New(cfg transport.Config, port netio.Port, clock func() mono.Time, entropy io.Reader) (*Transport, error) {
	secret, err := newSecretKeys(cfg.Secret)
	if err != nil {
		return nil, err
	}
	t := &Transport{
		cfg: cfg, port: port, clock: clock, strict: modes[cfg.Name] == netio.XDP,
		sessions: map[wire.SessionID]*session{}, secret: secret, entropy: entropy,
	}
	if t.protocol = "UDP"; cfg.Name == "tcp" {
		t.protocol = "TCP"
	}
	t.jitter = rand.New(rand.NewPCG(t.random(), t.random()))
	t.serial = t.jitter.Uint32()
	t.scheduler.resize(port.Capacity())
	// Under a Secret no XDP program could answer: it has no keys.
	if sharer, ok := port.(netio.Sharer); ok && secret == nil && modes[cfg.Name] != netio.UDP {
		t.heap = xdprma.NewHeap(sharer.Share)
	}
	return t, nil
}

// now reads the clock, and ends the leases that have run out by it.
func (t *Transport) now() mono.Time {
	now := t.clock()
	t.port.Expire(now)
	return now
}

func (t *Transport) random() uint64 {
	var b [8]byte
	_, _ = t.entropy.Read(b[:])
	return binary.LittleEndian.Uint64(b[:])
}

func (t *Transport) newBuffer(size int) *container.Buffer {
	b := container.NewBuffer(size)
	t.buffered += cap(b.Bytes)
	return b
}

func (t *Transport) freeBuffer(b *container.Buffer) {
	t.buffered -= cap(b.Bytes)
	b.Free()
}

// Addr implements transport.Transport.
func (t *Transport) Addr() netip.AddrPort { return t.port.Addr() }

// Info implements transport.Transport.
func (t *Transport) Info() transport.Info {
	drops := map[string]uint64{}
	t.drops.addTo(drops)
	t.port.Drops(drops)
	return transport.Info{CoherentAtomics: true, Encrypted: t.secret != nil, Buffered: t.buffered, Traffic: t.traffic, Drops: drops}
}

// Close implements transport.Transport.
func (t *Transport) Close() error {
	for now := t.now(); t.timers.Len() > 0; {
		s := t.timers.First().Item
		s.Abort()
		s.dismantle(now)
	}
	if t.unread = nil; t.heap != nil {
		t.heap.Close()
	}
	return t.port.Close()
}
