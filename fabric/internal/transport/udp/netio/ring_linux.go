package netio

import (
	"cmp"
	"fmt"

	"github.com/xfab-io/xfab/bpf"
)

// A device's ring gets the frames of every queue that the port does not hold. It starts
// small, and is traded for a larger one if it fills.

// ringGrowth is how many times larger the next ring is.
const ringGrowth = 4

// receiveRing appends the frames of d's ring to list, which has the room.
func (p *port) receiveRing(list []Arrival, d *device) []Arrival {
	ring, before := d.lease.Ring, len(list)
	n := ring.Receive(p.frames[:])
	if n == 0 {
		if d.ringMayGrow && ring.Outgrown() {
			d.ringMayGrow = false
			d.outgrown.Store(true)
			p.queues.wake()
		}
		return list
	}
	list = p.receiveFrames(list, d, p.frames[:n])
	for i := before; i < len(list); i++ {
		list[i].Ring = true
	}
	return list
}

// ringSize is what to ask the interface's agent for.
func (c *queueClient) ringSize(index int) int { return cmp.Or(c.ringSizes[index], bpf.MinRing) }

// fds are the descriptors that wake a sleeper.
func (d *device) fds() (fds []int) {
	for _, s := range d.lease.Sockets {
		fds = append(fds, s.FD())
	}
	if ring := d.lease.Ring; ring != nil {
		fds = append(fds, ring.FD())
	}
	return fds
}

// inbound says why not all of a leased flow's packets may come by AF_XDP, if so.
func (d *device) inbound() Obstacle {
	l, reason, rest := d.lease, SomeQueues, "through the kernel"
	switch {
	case l.Filtered():
		return Obstacle{Filtered, fmt.Sprintf("another tc program or filter on %q runs before xfab's, and what it accepts for good (TC_ACT_OK) skips the ring", d.iface.name)}
	case len(l.Sockets) >= l.Queues:
		return Obstacle{}
	case l.Ring != nil:
		reason, rest = ByRing, "by its ring"
	}
	why := fmt.Sprintf("this endpoint holds %d of the %d queues of %q, and packets on the others come %s", len(l.Sockets), l.Queues, d.iface.name, rest)
	if l.Shortfall != nil {
		why += ": " + l.Shortfall.Error()
	}
	return Obstacle{reason, why}
}
