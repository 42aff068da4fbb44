// Package self is a back end in memory. It carries an endpoint's traffic to
// itself, and joins endpoints in tests. It never loses anything, so it has no timers.
package self

import (
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

const (
	batch     = 256 // events in one Poll
	maxSpares = 256 // message buffers kept for reuse
)

// Network joins back ends by port number. The zero Network is ready for use.
type Network struct {
	// Clock replaces mono.Now, if set.
	Clock func() mono.Time

	mu       sync.Mutex // guards everything of the network's devices and connections
	devices  map[uint16]*Device
	lastPort uint16
}

// Device is one back end of a Network.
type Device struct {
	net    *Network
	config transport.Config
	addr   netip.AddrPort
	wake   chan struct{}
	unread atomic.Bool // whether the inbox holds anything

	inbox  []event
	taken  int    // how much of inbox has been handled
	base   uint64 // the number of inbox[0] among all events so far
	spares [][]byte
	conns  map[*conn]struct{}
}

// Open is a transport.Opener.
func (n *Network) Open(cfg transport.Config) (transport.Backend, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	port := cfg.Listen.Port()
	if n.devices[port] != nil {
		return nil, transport.Faultf(transport.ErrInvalid, "port %d is in use", port)
	}
	for port == 0 || n.devices[port] != nil {
		n.lastPort++
		port = n.lastPort
	}
	if n.devices == nil {
		n.devices = map[uint16]*Device{}
	}
	n.devices[port] = n.newDevice(cfg, netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), port))
	return n.devices[port], nil
}

func (n *Network) newDevice(cfg transport.Config, addr netip.AddrPort) *Device {
	return &Device{net: n, config: cfg, addr: addr, wake: make(chan struct{}, 1), conns: map[*conn]struct{}{}}
}

// NewMirror returns a device on a network of its own, for Reflect and Deliver.
func NewMirror(addr netip.AddrPort, regions *region.Table) *Device {
	return new(Network).newDevice(transport.Config{Name: "self", Regions: regions}, addr)
}

// Reflect returns a connection whose other end is itself.
func (d *Device) Reflect(ev transport.Events) transport.Conn {
	c := &conn{device: d, events: ev}
	c.other = c
	return c
}

func (d *Device) Addr() netip.AddrPort { return d.addr }
func (d *Device) Info() transport.Info { return transport.Info{CoherentAtomics: true} }

func (d *Device) Dial(to netip.AddrPort, ev transport.Events) (transport.Conn, error) {
	d.net.mu.Lock()
	defer d.net.mu.Unlock()
	c := &conn{device: d, events: ev}
	d.conns[c] = struct{}{}
	if target := d.net.devices[to.Port()]; target == nil || target.config.Accept == nil {
		c.other = c
		c.stop(transport.Faultf(transport.ErrRefused, "nothing listens at %v", to))
	} else {
		c.other = &conn{device: target, other: c}
		target.conns[c.other] = struct{}{}
		c.other.raise(event{kind: dialed})
	}
	return c, nil
}

func (d *Device) Poll() (busy bool, now mono.Time) {
	busy = d.Deliver()
	if d.net.Clock != nil {
		return busy, d.net.Clock()
	}
	return busy, mono.Now()
}

// Deliver is Poll without the clock.
func (d *Device) Deliver() (busy bool) {
	if !d.unread.Load() {
		return false
	}
	d.net.mu.Lock()
	defer d.net.mu.Unlock()
	for n := 0; n < batch && d.taken < len(d.inbox); n++ {
		ev := d.inbox[d.taken]
		d.taken++
		if ev.to != nil {
			ev.to.handle(&ev)
		}
	}
	if 2*d.taken >= len(d.inbox) {
		left := copy(d.inbox, d.inbox[d.taken:])
		clear(d.inbox[left:])
		d.inbox, d.base, d.taken = d.inbox[:left], d.base+uint64(d.taken), 0
	}
	d.unread.Store(len(d.inbox) > 0)
	return true
}

func (d *Device) Transmit() {}

func (d *Device) Arm() mono.Time { return d.Due() }

func (d *Device) Due() mono.Time {
	if d.unread.Load() {
		return 0
	}
	return mono.Never
}

func (d *Device) Sleep(until mono.Time) {
	if until == mono.Never {
		<-d.wake
		return
	}
	select {
	case <-d.wake:
	case <-time.After(until.Sub(mono.Now())):
	}
}

func (d *Device) Wake() {
	select {
	case d.wake <- struct{}{}:
	default:
	}
}

func (d *Device) Alloc(size int) (mem []byte, free func(), err error) {
	// The allocator aligns what is a multiple of the word size.
	return make([]byte, size, (size/region.WordSize+1)*region.WordSize), func() {}, nil
}

func (d *Device) Register(*region.Region) error  { return nil }
func (d *Device) Deregister(*region.Region) bool { return true }

func (d *Device) Close() error {
	d.net.mu.Lock()
	defer d.net.mu.Unlock()
	delete(d.net.devices, d.addr.Port())
	for c := range d.conns {
		c.hangUp(transport.Faultf(transport.ErrPeerLost, "the peer went away"))
	}
	return nil
}
