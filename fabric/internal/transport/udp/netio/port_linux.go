package netio

import (
	"errors"
	"log/slog"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/poller"
	"github.com/xfab-io/xfab/internal/mono"
)

const (
	// askEvery is how often a quiet kernel socket is asked while AF_XDP is in use.
	// Once it has had nothing for askFor, that is askRarely.
	askEvery  = 50 * time.Microsecond
	askFor    = 20 * time.Millisecond
	askRarely = 500 * time.Microsecond
	// clockEvery is how many calls of a spinning Receive share one look at the clock.
	clockEvery = 16
	// lively is how many more times the socket is asked after it had something.
	lively = 64
	// retryAfter bounds a sleep while a link holds packets that it could not send.
	retryAfter = 100 * time.Microsecond
	// maxLogged bounds the fallbacks that are remembered as logged.
	maxLogged = 256
)

// The bits of port.attention.
const (
	updated uint32 = 1 << iota // the follower or the claimer has news
	slept                      // Sleep has returned
)

// port implements Port. Its fields are under the endpoint's lock, so the
// follower and the claimer only leave news for Receive to take.
type port struct {
	attention atomic.Uint32
	socket    *socket
	devices   []*device
	arrivals  []Arrival
	frames    [frameBatch][]byte
	touched   byte // keeps the compiler from dropping loads
	// These pace the questions to the kernel's socket.
	asksOwed, untilClock int
	nextAsk, lastLively  mono.Time
	// backlog is whether the last Flush left something unsent.
	backlog atomic.Bool

	addr netip.AddrPort
	// only is the one interface to use, or zero.
	only     int
	routes   container.List[route]
	host     *host
	claims   *claims
	tables   *tables
	follower *follower
	sleeper  *poller.Set
	// claimer is nil if AF_XDP is never used, for the reason in noClaimer.
	claimer   *claimer
	noClaimer string

	drops  dropCounts
	log    *slog.Logger
	logged map[string]bool
	closed bool
}

func (p *port) Addr() netip.AddrPort { return p.addr }

func (p *port) Reply(remote netip.AddrPort, local netip.Addr, data []byte) {
	e, err := p.endsOf(remote, local)
	if err != nil {
		p.drops[dropNoRoute]++
		return
	}
	p.socket.sendOnce(p.socket.target(e.remote, e.local.Addr(), e.scope), data)
}

func (p *port) Flush() {
	if p.closed {
		return
	}
	done := true
	for _, d := range p.devices {
		if d.unsent && !d.flush() {
			done = false
		}
	}
	if p.socket.out.count > 0 && !p.socket.flush() {
		done = false
	}
	if p.backlog.Load() == done {
		p.backlog.Store(!done)
	}
}

func (p *port) Receive(expectKernel bool) []Arrival {
	if p.closed {
		return nil
	}
	if p.attention.Load() != 0 {
		bits := p.attention.Swap(0)
		if bits&updated != 0 {
			p.update()
		}
		expectKernel = expectKernel || bits&slept != 0
	}
	if p.backlog.Load() {
		p.Flush()
	}
	list := p.arrivals[:0]
	for _, d := range p.devices {
		for _, s := range d.lease.Sockets {
			if n := s.Receive(p.frames[:]); n > 0 {
				list = p.receiveFrames(list, d, p.frames[:n])
			}
		}
	}
	if expectKernel || len(p.devices) == 0 || p.socket.bounced || p.kernelDue() {
		frames := len(list)
		if list = p.socket.receive(list, p.host); len(list) > frames {
			p.asksOwed = lively
		}
	}
	return list
}

// kernelDue is whether to spend a system call on a socket that is probably empty.
func (p *port) kernelDue() bool {
	if p.asksOwed > 0 {
		if p.asksOwed--; p.asksOwed == 0 {
			p.lastLively, p.nextAsk = mono.Now(), 0
		}
		return true
	}
	if p.untilClock > 0 {
		p.untilClock--
		return false
	}
	now := mono.Now()
	if now < p.nextAsk {
		// Only a caller that comes this often skips the clock.
		p.untilClock = clockEvery
		return false
	}
	if p.nextAsk = now.Add(askEvery); now.Sub(p.lastLively) > askFor {
		p.nextAsk = now.Add(askRarely)
	}
	return true
}

// notify is how the follower and the claimer say that they have news.
func (p *port) notify() {
	p.attention.Or(updated)
	p.sleeper.Wake()
}

// update takes the news of the follower and the claimer.
func (p *port) update() {
	newClaims := p.claimer != nil && p.claimer.published.Load() != p.claims
	if newClaims {
		p.claims = p.claimer.take(p.dropDevice)
		p.addDevices()
	}
	p.host = p.follower.host.Load()
	for _, d := range p.devices {
		d.iface, d.local = p.host.interfaces[d.index], netip.Addr{}
	}

	var nudged map[hop]bool
	settle := func(r *route) {
		r.settle()
		// An empty datagram makes the kernel learn or check the next hop's address.
		if next := r.way.hop(r.ends); r.neglected() && !nudged[next] {
			if nudged == nil {
				nudged = map[hop]bool{}
			}
			nudged[next] = true
			p.socket.sendOnce(r.target, nil)
		}
	}
	for r, w := range p.follower.take() {
		if r.open.Linked() {
			if r.way = w; !newClaims {
				settle(r)
			}
		}
	}
	if newClaims {
		for r := range p.routes.All {
			settle(r)
		}
	}
}

func (p *port) addDevices() {
	room := receiveBatch
	for _, cl := range *p.claims {
		d := cl.device
		if d == nil {
			continue
		}
		room += frameBatch * len(d.lease.Sockets)
		if slices.Contains(p.devices, d) {
			continue
		}
		p.devices = append(p.devices, d)
		for _, s := range d.lease.Sockets {
			if err := p.sleeper.Add(s.FD()); err != nil {
				p.log.Error("frames will not wake this endpoint", "device", d.iface.name, "queue", s.Queue(), "error", err)
			}
		}
		p.log.Debug("using AF_XDP", "device", d.iface.name, "mode", d.lease.Mode, "queues", len(d.lease.Sockets), "zero_copy", d.zeroCopy)
	}
	if room > cap(p.arrivals) {
		p.arrivals = make([]Arrival, 0, room)
	}
}

func (p *port) dropDevice(d *device) {
	d.countDrops(&p.drops)
	for _, s := range d.lease.Sockets {
		p.sleeper.Remove(s.FD())
	}
	p.devices = slices.DeleteFunc(p.devices, func(other *device) bool { return other == d })
}

// logFallback logs each cause once, however many routes meet it.
func (p *port) logFallback(path *Path) {
	if p.logged[path.Why] {
		return
	}
	if len(p.logged) == maxLogged {
		clear(p.logged)
	}
	p.logged[path.Why] = true
	p.log.Info("using kernel UDP instead of AF_XDP", "device", path.Device, "why", path.Why)
}

func (p *port) Capacity() int {
	capacity := p.socket.capacity
	for _, d := range p.devices {
		// A longer frame takes several buffers, each about as full as at this MTU.
		const plainMTU = 1500
		capacity = min(capacity, d.sender.Capacity()*(min(d.iface.mtu, plainMTU)-ipv6Size-udpSize))
	}
	return capacity
}

func (p *port) Drops(into map[string]uint64) {
	drops := p.counts()
	drops.addTo(into)
}

// counts adds the kernel's counts to our own.
func (p *port) counts() dropCounts {
	drops := p.drops
	if !p.closed {
		drops[dropSocketFull] += socketDrops(p.socket.fd)
		for _, d := range p.devices {
			d.countDrops(&drops)
		}
	}
	return drops
}

func (p *port) Arm() bool {
	if p.closed {
		return true
	}
	p.Flush()
	for _, d := range p.devices {
		for _, s := range d.lease.Sockets {
			if s.Pending() {
				return false
			}
		}
	}
	return p.attention.Load()&updated == 0 && !p.socket.bounced
}

func (p *port) Sleep(until mono.Time) {
	if p.backlog.Load() {
		until = min(until, mono.Now().Add(retryAfter))
	}
	p.sleeper.Sleep(until)
	p.attention.Or(slept)
}

func (p *port) Wake() { p.sleeper.Wake() }

func (p *port) Close() error {
	if p.closed {
		return nil
	}
	p.Flush()
	p.drops, p.closed, p.devices = p.counts(), true, nil
	for r := range p.routes.All {
		r.device = nil
		r.open.Remove()
	}
	return p.release()
}

// release closes as much as was opened. The socket goes last, so that the port
// stays ours until its frames are no longer redirected.
func (p *port) release() (err error) {
	if p.sleeper != nil {
		err = p.sleeper.Close()
	}
	if p.follower != nil {
		p.follower.close()
	}
	if p.claimer != nil {
		err = errors.Join(err, p.claimer.close())
	}
	if p.tables != nil {
		p.tables.close()
	}
	if p.socket != nil {
		err = errors.Join(err, p.socket.close())
	}
	return err
}
