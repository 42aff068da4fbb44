package sim

import (
	"bytes"
	"net/netip"
	"syscall"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/xdprma"
	"github.com/xfab-io/xfab/internal/mono"
)

// Weather is what the network does to every packet. The floats are probabilities.
type Weather struct {
	Loss, Duplicate, Corrupt float64
	// Reorder holds a packet back by up to Jitter.
	Reorder       float64
	Delay, Jitter time.Duration
	// Echo repeats a packet up to a second later.
	Echo float64
	// Rate, in bytes a second, is that of a bottleneck before each host, where
	// up to Queue bytes wait. Zero means none.
	Rate, Queue int
	// MaxPacket is the longest packet that passes, if not zero. No ICMP says so.
	MaxPacket int
}

// Packet is a datagram on its way.
type Packet struct {
	From, To *Host
	Source   netip.AddrPort
	Data     []byte
	Via      netio.Via
}

// Host is a machine with one UDP port.
type Host struct {
	// Addr is where its packets come from and go to. Changing the port is what a NAT does.
	Addr netip.AddrPort
	// XDP is whether it has AF_XDP, and MaxPacket its interface's limit.
	XDP       bool
	MaxPacket int
	// Deaf lists the hosts whose packets do not reach it.
	Deaf map[*Host]bool
	// These drop, silently, what it sends by AF_XDP, what it sends in batches,
	// and what arrives through its kernel.
	DropFrames, DropBatches, Firewall bool
	// DropAnswers drops what its XDP program sends, and Unclaimed is the
	// probability that a packet comes by a queue on which the program does not answer.
	DropAnswers bool
	Unclaimed   float64

	world *World
	port  *Port
	// drainedAt is when its bottleneck will be empty.
	drainedAt mono.Time
}

// NewHost adds a host without AF_XDP.
func (w *World) NewHost() *Host {
	n := len(w.hosts) + 1
	addr := netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 0, byte(n >> 8), byte(n)}), 7640)
	h := &Host{Addr: addr, MaxPacket: 1472, Deaf: map[*Host]bool{}, world: w}
	w.hosts = append(w.hosts, h)
	return h
}

func (w *World) hostAt(addr netip.AddrPort) *Host {
	ip := addr.Addr().As16()
	if n := int(ip[14])<<8 | int(ip[15]); n >= 1 && n <= len(w.hosts) && w.hosts[n-1].Addr == addr {
		return w.hosts[n-1]
	}
	return nil
}

// send puts a copy of data through the weather.
func (h *Host) send(to netip.AddrPort, data []byte, via netio.Via) {
	w := h.world
	p := &Packet{From: h, To: w.hostAt(to), Source: h.Addr, Data: bytes.Clone(data), Via: via}
	weather := &w.Weather
	switch {
	case p.To == nil, w.Tap != nil && !w.Tap(p):
		return
	case via == netio.Frame && h.XDP && h.DropFrames, via == netio.Batch && h.DropBatches:
		return
	case len(data) > p.To.MaxPacket, weather.MaxPacket > 0 && len(data) > weather.MaxPacket, w.Chance(weather.Loss):
		return
	}
	delay, fits := p.To.queue(len(data))
	if !fits {
		return
	}
	delay += weather.Delay
	if w.Chance(weather.Duplicate) {
		w.Deliver(delay+w.UpTo(weather.Jitter), *p)
	}
	if w.Chance(weather.Echo) {
		w.Deliver(delay+w.UpTo(time.Second), *p)
	}
	if w.Chance(weather.Corrupt) {
		p.Data[w.IntN(len(p.Data))] ^= 1 << w.IntN(8)
	}
	if w.Chance(weather.Reorder) {
		delay += w.UpTo(weather.Jitter)
	}
	w.Deliver(delay, *p)
}

// queue returns how long a packet takes through the host's bottleneck, if it fits.
func (h *Host) queue(size int) (wait time.Duration, fits bool) {
	const headers = 14 + 20 + 8
	weather, now := &h.world.Weather, h.world.now
	if weather.Rate == 0 {
		return 0, true
	}
	passing := func(bytes int) time.Duration { return time.Duration(bytes) * time.Second / time.Duration(weather.Rate) }
	h.drainedAt = max(h.drainedAt, now)
	if h.drainedAt.Sub(now) > passing(weather.Queue) {
		return 0, false
	}
	h.drainedAt = h.drainedAt.Add(passing(size + headers))
	return h.drainedAt.Sub(now), true
}

// leased returns the route of a packet that the host's XDP program takes, or nil.
func (h *Host) leased(from netip.AddrPort, data []byte) *route {
	header, err := wire.ParseHeader(data)
	if h.port == nil || err != nil || header.Flags&wire.ToSocket != 0 || header.Type >= wire.Hello {
		return nil
	}
	if r := h.port.routes[uint64(header.Session)]; r != nil && r.remote == from && r.leased() {
		return r
	}
	return nil
}

// answer is the XDP program, which runs whether or not the process does.
func (h *Host) answer(r *route, request []byte) bool {
	if !r.serves || h.world.Chance(h.Unclaimed) {
		return false
	}
	reply := xdprma.Answer(h.port.chunks, &r.entry, request)
	if reply != nil && !h.DropAnswers {
		h.send(r.remote, reply, netio.Frame)
	}
	return reply != nil
}

// Deliver makes a copy of p arrive after delay.
func (w *World) Deliver(delay time.Duration, p Packet) {
	data, to := bytes.Clone(p.Data), p.To
	w.After(delay, func() {
		r := to.leased(p.Source, data)
		redirected := r != nil
		switch {
		case to.Deaf[p.From] || to.Firewall && !redirected:
		case redirected && to.answer(r, data):
		case to.port != nil:
			to.port.arrive(netio.Arrival{Data: data, Segment: len(data), Remote: p.Source, Local: to.Addr.Addr(), XDP: redirected})
		case p.From.port != nil && !p.From.Deaf[to]:
			p.From.port.arrive(netio.Arrival{Data: data, Remote: to.Addr, ICMP: syscall.ECONNREFUSED, Reporter: to.Addr.Addr()})
		}
	})
}
