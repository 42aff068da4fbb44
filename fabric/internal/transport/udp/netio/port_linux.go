package netio

import (
	"errors"
	"log/slog"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/poller"
	"github.com/xfab-io/xfab/internal/host/agent"
	"github.com/xfab-io/xfab/internal/mono"
)

const (
	// A system call costs more than a look at a ring. So beside AF_XDP the socket is read this
	// often: while no frames arrive, just after sending, when no answer can come yet, and at least.
	readSocketIdle, readSocketSent, readSocketBusy = 2 * time.Microsecond, 16 * time.Microsecond, 32 * time.Microsecond
	// readsAfterDatagram is how many times in a row it is read after it had something.
	readsAfterDatagram = 64
	// retryAfter bounds a sleep while a link holds packets that it could not send.
	retryAfter = 100 * time.Microsecond
	// maxLogged bounds the fallbacks that are remembered as logged.
	maxLogged = 256
)

// port implements Port. Its fields are under the endpoint's lock, so the
// monitor and the queue client only leave news for Receive to take.
type port struct {
	// updated is set when the monitor, the queue client or a device has news.
	updated  atomic.Bool
	socket   *socket
	devices  []*device
	arrivals []Arrival
	frames   [frameBatch][]byte
	touched  byte // keeps the compiler from dropping loads
	// The socket was last read at readAt, and will be readsOwed times more without a pause.
	readAt    mono.Time
	frameAt   mono.Time // when one last arrived
	readsOwed int
	// backlog is whether the last Flush left something unsent, and armed whether a sleep may have come since Receive.
	backlog, armed bool

	// now is the time of the last Expire, and no lease ends before nextExpiry.
	now, nextExpiry mono.Time
	// awaiting holds the routes whose keepalive's copy has not come, by its last bytes.
	awaiting map[uint64]*route
	// table is nil until a device has been claimed.
	table *bpf.SessionTable

	addr netip.AddrPort
	// only is the one interface to use, or zero. Another that gets its name takes its place.
	only     int
	onlyName string
	// namespace, if not nil, is where to make the socket for that one.
	namespace *agent.Namespace
	// listensOn is only, for the queue client.
	listensOn atomic.Int64
	routes    container.List[route]
	host      *host
	claims    *claims
	monitor   *monitor
	sleeper   *poller.Set
	// queues is nil if AF_XDP is never used, for the reason in noQueues.
	queues   *queueClient
	noQueues string

	drops  dropCounts
	log    *slog.Logger
	logged map[string]bool
	closed bool
}

func (p *port) Addr() netip.AddrPort { return p.addr }

func (p *port) Reply(remote netip.AddrPort, local netip.Addr, data []byte) {
	t, err := p.targetOf(remote, local)
	if err != nil {
		p.drops[dropNoRoute]++
		return
	}
	p.socket.sendOnce(t, data)
}

func (p *port) Flush() {
	if p.closed {
		return
	}
	done := true
	for _, d := range p.devices {
		if d.unsent && !p.flush(d) {
			done = false
		}
	}
	if p.socket.out.count > 0 && !p.socket.flush() {
		done = false
	}
	if p.backlog = !done; p.now.Sub(p.readAt) >= readSocketSent {
		p.readsOwed = max(p.readsOwed, 1)
	}
}

func (p *port) Receive() []Arrival {
	if p.closed {
		return nil
	}
	woken := p.armed
	if p.armed = false; p.updated.Load() {
		p.updated.Store(false)
		p.update()
	}
	if p.backlog {
		p.Flush()
	}
	list := p.arrivals[:0]
	for _, d := range p.devices {
		for _, s := range d.lease.Sockets {
			if n := s.Receive(p.frames[:]); n > 0 {
				list = p.receiveFrames(list, d, p.frames[:n])
			}
		}
		if d.lease.Ring != nil {
			list = p.receiveRing(list, d)
		}
	}
	if woken || len(p.devices) == 0 || p.socket.errors || p.socketDue(len(list) > 0) {
		frames := len(list)
		p.readAt, p.readsOwed = p.now, max(p.readsOwed-1, 0)
		list = p.socket.receive(list, p.host)
		got := len(list) > frames
		if got {
			p.readsOwed = readsAfterDatagram
		}
		// A copy that waited for the next hop's address comes unannounced, but before its answer.
		if p.socket.errors || got && len(p.awaiting) > 0 || woken && len(list) == 0 {
			list = p.socket.receiveErrors(list, p.host, p.copied)
		}
	}
	return list
}

// socketDue is whether to spend a system call on a socket that is probably empty.
func (p *port) socketDue(framesCame bool) bool {
	since := p.now.Sub(p.readAt)
	if framesCame {
		p.frameAt = p.now
		return since >= readSocketBusy
	}
	return p.readsOwed > 0 || since >= readSocketBusy || since >= readSocketIdle && p.now.Sub(p.frameAt) >= readSocketBusy
}

// notify is how the monitor and the queue client say that they have news.
func (p *port) notify() {
	p.updated.Store(true)
	p.sleeper.Wake()
}

// update takes the news of the monitor and the queue client.
func (p *port) update() {
	if p.queues != nil && p.queues.published.Load() != p.claims {
		p.claims = p.queues.take(p.dropDevice)
		p.addDevices()
	}
	if h := p.monitor.host.Load(); h != p.host {
		p.host = h
		p.followDevice()
	}
	for _, d := range p.devices {
		d.iface = p.host.interfaces[d.index]
	}
	for r := range p.routes.All {
		r.resolve()
	}
}

// followDevice moves the socket to an interface that has taken the place of its own.
func (p *port) followDevice() {
	if p.only == 0 {
		return
	}
	if i, exists := p.host.interfaces[p.only]; exists {
		p.onlyName = i.name
		return
	}
	i, err := p.host.find(p.onlyName)
	if err == nil {
		err = p.rebind(i.index) // fails until it has the socket's address, which is a change too
	}
	if err != nil {
		if why := err.Error(); p.firstTime(why) {
			p.log.Warn("the endpoint's device is gone, and nothing reaches it until that is back", "device", p.onlyName, "why", why)
		}
		return
	}
	p.only = i.index
	p.log.Info("the endpoint's device is back", "device", i.name)
	if p.queues != nil {
		p.listensOn.Store(int64(p.only))
		p.queues.wake()
	}
}

func (p *port) rebind(index int) (err error) {
	p.sleeper.Remove(p.socket.fd)
	if p.namespace != nil {
		err = p.namespace.Do(func() error { return p.socket.rebind(index) })
	} else {
		err = p.socket.rebind(index)
	}
	return errors.Join(err, p.sleeper.Add(p.socket.fd))
}

func (p *port) addDevices() {
	room := receiveBatch + errorBatch
	for _, cl := range *p.claims {
		d := cl.device
		if d == nil {
			continue
		}
		room += frameBatch * len(d.fds())
		if slices.Contains(p.devices, d) {
			continue
		}
		p.devices, p.table = append(p.devices, d), p.queues.table.entries
		for _, fd := range d.fds() {
			if err := p.sleeper.Add(fd); err != nil {
				p.log.Error("frames will not wake this endpoint", "device", d.iface.name, "error", err)
			}
		}
		p.log.Debug("bypassing the kernel", "device", d.iface.name, "mode", d.lease.Mode, "queues", len(d.lease.Sockets), "zero_copy", d.zeroCopy, "ring", d.lease.Ring != nil)
	}
	if room > cap(p.arrivals) {
		p.arrivals = make([]Arrival, 0, room)
	}
}

func (p *port) dropDevice(d *device) {
	d.countDrops(&p.drops)
	// The next claim may forbid what this one allowed.
	for r := range p.routes.All {
		if r.entry != nil && r.ingress == d.index {
			r.entry.Revoke()
		}
	}
	for _, fd := range d.fds() {
		p.sleeper.Remove(fd)
	}
	p.devices = slices.DeleteFunc(p.devices, func(other *device) bool { return other == d })
}

// firstTime lets each cause be logged once, however many routes meet it.
func (p *port) firstTime(why string) bool {
	if p.logged[why] {
		return false
	}
	if len(p.logged) == maxLogged {
		clear(p.logged)
	}
	p.logged[why] = true
	return true
}

func (p *port) logFallback(device, why string) {
	if p.firstTime(why) {
		p.log.Info("using kernel UDP instead of AF_XDP", "device", device, "why", why)
	}
}

func (p *port) Capacity() int {
	capacity := p.socket.capacity
	for _, d := range p.devices {
		if d.sender == nil {
			continue // what a ring cannot hold goes to the socket
		}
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

func (p *port) Overflows() uint64 {
	drops := p.counts()
	return drops[dropSocketFull] + drops[dropRingFull]
}

func (p *port) Arm() mono.Time {
	if p.closed {
		return mono.Never
	}
	p.Flush()
	p.armed = true
	for _, d := range p.devices {
		for _, s := range d.lease.Sockets {
			if s.Pending() {
				return 0
			}
		}
		if ring := d.lease.Ring; ring != nil && ring.Pending() {
			return 0
		}
	}
	switch {
	case p.updated.Load() || p.socket.errors:
		return 0
	case p.backlog:
		return mono.Now().Add(retryAfter)
	}
	return mono.Never
}

func (p *port) Close() error {
	if p.closed {
		return nil
	}
	p.Flush()
	p.drops, p.closed, p.devices = p.counts(), true, nil
	for r := range p.routes.All {
		r.Close()
	}
	return p.release()
}

// release closes as much as was opened. The socket goes last, so that the port
// stays ours until its frames are no longer redirected.
func (p *port) release() (err error) {
	if p.monitor != nil {
		p.monitor.close()
	}
	if p.queues != nil {
		err = errors.Join(err, p.queues.close())
	}
	if p.namespace != nil {
		p.namespace.Close()
	}
	if p.socket != nil {
		err = errors.Join(err, p.socket.close())
	}
	return err
}
