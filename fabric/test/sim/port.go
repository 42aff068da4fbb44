package sim

import (
	"net/netip"
	"time"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/internal/mono"
)

const (
	portCapacity = 2 << 20
	portBatch    = 64
)

// Port implements netio.Port on a Host.
type Port struct {
	// OnArrival is how its owner is woken.
	OnArrival func()
	// Full is the probability that the link has no room for a packet.
	Full float64

	host      *Host
	inbox     []netio.Arrival
	unread    int
	overflows uint64
	routes    map[uint64]*route
	chunks    [][]byte
	buffer    [1 << 16]byte
}

// Open binds the host's port, in place of whatever had it.
func (h *Host) Open() *Port {
	h.port = &Port{host: h, routes: map[uint64]*route{}}
	return h.port
}

func (p *Port) arrive(a netio.Arrival) {
	if p.unread+len(a.Data) > portCapacity {
		p.overflows++
		return
	}
	p.unread += len(a.Data)
	if last := len(p.inbox) - 1; last >= 0 && joins(&p.inbox[last], &a) {
		p.inbox[last].Data = append(p.inbox[last].Data, a.Data...)
	} else {
		p.inbox = append(p.inbox, a)
	}
	p.OnArrival()
}

// joins tells whether the kernel's receive offload would add a to a batch.
func joins(batch, a *netio.Arrival) bool {
	return !batch.XDP && !a.XDP && batch.ICMP == nil && a.ICMP == nil && batch.Remote == a.Remote &&
		len(batch.Data)%batch.Segment == 0 && len(a.Data) <= batch.Segment && len(batch.Data)+len(a.Data) < 1<<16
}

func (p *Port) Receive() []netio.Arrival {
	n := min(len(p.inbox), portBatch)
	batch := p.inbox[:n]
	p.inbox = p.inbox[n:]
	for i := range batch {
		p.unread -= len(batch[i].Data)
	}
	return batch
}

func (p *Port) Route(id uint64, remote netip.AddrPort, _ *netio.Arrival) (netio.Route, error) {
	r := &route{port: p, id: id, remote: remote}
	r.resolve()
	p.routes[id] = r
	return r, nil
}

// Expire also applies what a test has changed in the Host.
func (p *Port) Expire(mono.Time) {
	for _, r := range p.routes {
		r.resolve()
	}
}

// Routes counts the routes that are open.
func (p *Port) Routes() int { return len(p.routes) }

func (p *Port) Reply(remote netip.AddrPort, _ netip.Addr, data []byte) {
	p.host.send(remote, data, netio.Single)
}

// Close is also how a process dies: its host then answers by ICMP.
func (p *Port) Close() error {
	if p.host.port == p {
		p.host.port = nil
	}
	return nil
}

// Share implements netio.Sharer.
func (p *Port) Share(size int) ([]byte, error) {
	p.chunks = append(p.chunks, make([]byte, size))
	return p.chunks[len(p.chunks)-1], nil
}

func (p *Port) Addr() netip.AddrPort    { return p.host.Addr }
func (p *Port) Capacity() int           { return portCapacity }
func (p *Port) Overflows() uint64       { return p.overflows }
func (p *Port) Unbound(uint16) bool     { return false } // no simulated peer is on the same host
func (p *Port) Flush()                  {}
func (p *Port) Drops(map[string]uint64) {}

func (p *Port) Arm() mono.Time {
	if len(p.inbox) > 0 {
		return 0
	}
	return mono.Never
}

// route is leased by any answer through the kernel: a simulated host alters no packet.
type route struct {
	port   *Port
	id     uint64
	remote netip.AddrPort
	path   netio.Path
	via    netio.Via
	until  mono.Time
	serves bool
	entry  bpf.Session
}

func (r *route) resolve() {
	h := r.port.host
	var obstacle netio.Obstacle
	if !h.XDP {
		obstacle = netio.Obstacle{Reason: netio.NoQueue, Why: "the host has no AF_XDP"}
	} else if !r.leased() {
		obstacle = netio.Obstacle{Reason: netio.NoLease, Why: "no keepalive has been answered lately"}
	}
	on := obstacle.Reason == netio.NoObstacle
	r.path = netio.Path{
		Device: "sim0", XDP: on, Obstacle: obstacle, Receives: on, Inbound: obstacle, Leasable: h.XDP,
		MaxFrame: h.MaxPacket, MaxKernel: h.MaxPacket,
	}
}

func (r *route) leased() bool { return r.port.host.XDP && r.port.host.world.now < r.until }

func (r *route) Keepalive(_ mono.Time, data []byte) { r.port.host.send(r.remote, data, netio.Single) }

func (r *route) Renew(sent mono.Time, term time.Duration, answer *netio.Arrival) {
	if !answer.XDP && answer.Remote == r.remote {
		r.until = max(r.until, sent.Add(min(term, netio.LeaseTerm)))
		r.resolve()
	}
}

func (r *route) Move(remote netip.AddrPort, _ *netio.Arrival) error {
	r.remote, r.until = remote, 0
	r.resolve()
	return nil
}

func (r *route) Serve(on bool)       { r.serves = on }
func (r *route) Entry() *bpf.Session { return &r.entry }

func (r *route) Path() *netio.Path { return &r.path }

func (r *route) Buffer(via netio.Via, size int) []byte {
	if r.port.host.world.Chance(r.port.Full) {
		return nil
	}
	r.via = via
	return r.port.buffer[:size:size]
}

func (r *route) Commit(n int) {
	if r.via == netio.Frame && !r.path.XDP {
		r.via = netio.Single
	}
	r.port.host.send(r.remote, r.port.buffer[:n], r.via)
}

func (r *route) Close() { delete(r.port.routes, r.id) }
