package netio

import (
	"net/netip"
	"sync/atomic"

	"github.com/xfab-io/xfab/internal/host/agent"
	"github.com/xfab-io/xfab/xsk"
)

// frameBatch is the most frames that one queue yields at a time.
const frameBatch = 64

// device is the AF_XDP sockets and the ring of one interface. Frames arrive on any
// of them, and leave by the first socket if there is one.
type device struct {
	index    int
	lease    *agent.Lease
	sender   *xsk.Socket
	zeroCopy bool
	closed   chan struct{}
	// offered counts the chunks of shared memory that its program was given.
	offered int
	// outgrown is set by the port, once, if ringMayGrow.
	outgrown    atomic.Bool
	ringMayGrow bool

	// The rest is the port's.
	iface iface
	// unsent is set while the sender holds frames.
	unsent bool
	// sendErr is why the kernel refused the last flush. Routes use the socket meanwhile.
	sendErr error
}

func newDevice(i iface, lease *agent.Lease) *device {
	d := &device{index: i.index, iface: i, lease: lease, closed: make(chan struct{})}
	if len(lease.Sockets) > 0 {
		d.sender, d.zeroCopy = lease.Sockets[0], lease.Sockets[0].ZeroCopy()
	}
	return d
}

// mtu is the longest IP packet to send. A longer one might leave, but a peer on
// the same kernel would get it by the slow path.
func (d *device) mtu() int { return d.lease.MaxFrame - ethernetSize }

func (d *device) gone() bool {
	select {
	case <-d.lease.Gone():
		return true
	default:
		return d.outgrown.Load()
	}
}

// receiveFrames appends to list, which has the room, the frames that are well formed.
// The program has matched their addresses with a lease.
func (p *port) receiveFrames(list []Arrival, d *device, frames [][]byte) []Arrival {
	// Another core wrote them. Asking for their cache lines together overlaps the waits.
	for _, frame := range frames {
		if n := min(len(frame), 192); n > 0 {
			p.touched += frame[0] + frame[n/2] + frame[n-1]
		}
	}
	for _, frame := range frames {
		a := &list[:len(list)+1][len(list)]
		if reason := parseFrame(frame, p.socket.bound.Port(), a); reason != kept {
			p.drops[reason]++
			continue
		}
		a.Ifindex = d.index
		if from := a.Remote.Addr(); from.Is6() && from.IsLinkLocalUnicast() {
			a.Remote = netip.AddrPortFrom(from.WithZone(d.iface.name), a.Remote.Port())
		}
		list = list[:len(list)+1]
	}
	return list
}

// flush reports whether the kernel took all of a device's frames, or will take none.
func (p *port) flush(d *device) bool {
	err := d.sender.Flush()
	if (err == nil) != (d.sendErr == nil) {
		if err != nil {
			p.drops[dropSendFailed] += uint64(d.sender.Unsent())
		}
		d.sendErr = err
		p.updated.Store(true)
	}
	d.unsent = err == nil && d.sender.Unsent() > 0
	return !d.unsent
}

func (d *device) countDrops(into *dropCounts) {
	for _, s := range d.lease.Sockets {
		if stats, err := s.Stats(); err == nil {
			into[dropRingFull] += stats.RxDropped + stats.RxRingFull
			into[dropQueueFull] += stats.TxDropped
			into[dropSendFailed] += stats.TxInvalid
		}
	}
}

func (d *device) close() error {
	close(d.closed)
	return d.lease.Close()
}
