package sim

import (
	"net/netip"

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

	host   *Host
	inbox  []netio.Arrival
	unread int
	routes map[*route]bool
	chunks [][]byte
	buffer [1 << 16]byte
}

// Open binds the host's port, in place of whatever had it.
func (h *Host) Open() *Port {
	h.port = &Port{host: h, routes: map[*route]bool{}}
	return h.port
}

func (p *Port) arrive(a netio.Arrival) {
	if p.unread+len(a.Data) > portCapacity {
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

// joins tells whether the kernel's receive offload would add a to a train.
func joins(train, a *netio.Arrival) bool {
	return !train.XDP && !a.XDP && train.Bounce == nil && a.Bounce == nil && train.Remote == a.Remote &&
		len(train.Data)%train.Segment == 0 && len(a.Data) <= train.Segment && len(train.Data)+len(a.Data) < 1<<16
}

func (p *Port) Receive(bool) []netio.Arrival {
	for r := range p.routes {
		r.settle()
	}
	n := min(len(p.inbox), portBatch)
	batch := p.inbox[:n]
	p.inbox = p.inbox[n:]
	for i := range batch {
		p.unread -= len(batch[i].Data)
	}
	return batch
}

func (p *Port) Route(remote netip.AddrPort, _ netip.Addr) (netio.Route, error) {
	r := &route{port: p, remote: remote}
	r.settle()
	p.routes[r] = true
	return r, nil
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

func (p *Port) Epoch() int64            { return 0 }
func (p *Port) Addr() netip.AddrPort    { return p.host.Addr }
func (p *Port) Capacity() int           { return portCapacity }
func (p *Port) Arm() bool               { return len(p.inbox) == 0 }
func (p *Port) Flush()                  {}
func (p *Port) Drops(map[string]uint64) {}
func (p *Port) Sleep(mono.Time)         {}
func (p *Port) Wake()                   {}

type route struct {
	port   *Port
	remote netip.AddrPort
	path   netio.Path
	via    netio.Via
}

func (r *route) settle() {
	h := r.port.host
	r.path = netio.Path{Device: "sim0", XDP: h.XDP, MaxFrame: h.MaxPacket, MaxKernel: h.MaxPacket}
	if !h.XDP {
		r.path.Why = "the host has no AF_XDP"
	}
}

func (r *route) Path() *netio.Path { return &r.path }

func (r *route) Buffer(via netio.Via, size int) []byte {
	if r.port.host.world.Chance(r.port.Full) {
		return nil
	}
	r.via = via
	return r.port.buffer[:size:size]
}

func (r *route) Commit(n int) { r.port.host.send(r.remote, r.port.buffer[:n], r.via) }

func (r *route) Close() { delete(r.port.routes, r) }
