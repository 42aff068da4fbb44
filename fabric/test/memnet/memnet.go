// Package memnet joins the endpoints of a test through memory. It never loses
// anything, so it has no timers, and it takes every access itself, as hardware does.
package memnet

import (
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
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
	unread atomic.Bool // whether the inbox holds anything

	inbox  []event
	taken  int    // how much of inbox has been handled
	base   uint64 // the number of inbox[0] among all events so far
	spares [][]byte
	conns  map[*conn]struct{}
}

// Open is a transport.Opener.
func (n *Network) Open(cfg transport.Config) (transport.Transport, error) {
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
	return &Device{net: n, config: cfg, addr: addr, conns: map[*conn]struct{}{}}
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
	busy = d.deliver()
	if d.net.Clock != nil {
		return busy, d.net.Clock()
	}
	return busy, mono.Now()
}

// deliver is Poll without the clock.
func (d *Device) deliver() (busy bool) {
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

func (d *Device) Flush() {}

func (d *Device) Arm() mono.Time { return d.Due() }

func (d *Device) Due() mono.Time {
	if d.unread.Load() {
		return 0
	}
	return mono.Never
}

func (d *Device) Close() error {
	d.net.mu.Lock()
	defer d.net.mu.Unlock()
	delete(d.net.devices, d.addr.Port())
	for c := range d.conns {
		c.hangUp(transport.Faultf(transport.ErrPeerLost, "the peer went away"))
	}
	return nil
}
