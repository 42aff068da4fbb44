package fabric

import (
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/transport"
)

// Stats is a snapshot of an endpoint. Activity and Peers are the endpoint's or
// service's own, with its streams and calls; the rest is shared by an endpoint and its services.
type Stats struct {
	// Backend is the back end's name, as in Config.
	Backend string
	// Peers counts the connected peers, and Regions the open regions.
	Peers, Regions int
	// Buffered is the part of Limits.Budget in use.
	Buffered int
	// Activity and Traffic count past peers too.
	Activity
	Traffic
	// Drops counts discarded packets by reason, such as "bad_checksum".
	Drops map[string]uint64
	// Lost counts the lost peers by cause: "silent", "gone" (its process ended), "cut"
	// (it gave this side up), "protocol" or "link".
	Lost map[string]uint64
}

// PeerStats is a snapshot of one peer.
type PeerStats struct {
	Activity
	Traffic
	// Credit is how many more bytes of messages the peer has room for. Each
	// message also takes a fixed overhead.
	Credit int
	// RTT is the smoothed round-trip time, or 0 if it is not measured.
	RTT time.Duration
	// Silence is how long ago the peer was last heard.
	Silence time.Duration
}

// Activity counts operations.
type Activity struct {
	// MessagesSent and MessagesReceived count messages that left and that arrived.
	MessagesSent, MessagesReceived uint64
	// Accesses counts the reads, writes and atomics started from this side.
	Accesses uint64
	// Served counts the peers' reads, writes and atomics on this side's memory, a Piece as one.
	// ServedDirect counts those of them that needed no process here, as Traffic.Direct does there.
	// The peer tells of those, and of what hardware has served, within 0.1 s.
	Served, ServedDirect uint64
	// BytesSent and BytesReceived count what messages, reads and writes moved, whichever side started them.
	BytesSent, BytesReceived uint64
	// CreditStalls counts the times that sending had to wait for a slow receiver.
	CreditStalls uint64
	// Unreceived counts the messages that have arrived and await a receive, the oldest for UnreceivedAge.
	Unreceived    int
	UnreceivedAge time.Duration
	// Pending counts the operations that have not ended. Oldest is the first of them.
	Pending int
	Oldest  PendingOp
}

// PendingOp describes an operation that has not ended. The zero value means none.
type PendingOp struct {
	Kind OpKind
	// Peer is nil for a receive from any peer.
	Peer *Peer
	Tag  uint64
	Len  int
	Age  time.Duration
	// Waiting says in words what it waits for, such as "a matching message".
	Waiting string
}

// Traffic counts packets by the link that carried them. Hardware back ends leave it zero.
type Traffic struct {
	SentXDP, SentKernel         uint64
	ReceivedXDP, ReceivedKernel uint64
	// ReceivedRing counts the packets that came by the ring, past the kernel's UDP.
	ReceivedRing uint64
	Retransmits  uint64
	// SentSHM and ReceivedSHM count the records in shared memory, which stand for packets.
	SentSHM, ReceivedSHM uint64
	// SentTCP and ReceivedTCP count the chunks of bulk that went by TCP.
	SentTCP, ReceivedTCP uint64
	// Direct counts this side's operations that needed no peer's process: its XDP
	// program answered them, or they read its shared memory.
	Direct uint64
}

// Path says what carries a peer's traffic now.
type Path struct {
	// Device is the interface or device.
	Device string
	// Send and Receive name what carries small operations in each direction, and
	// Bulk what carries long transfers out: "shm", "xdp", "udp", "tcp", "verbs", "ofi:cxi" or "self".
	// Receive may also be "ring". Bulk moves to "tcp" once the peer has had 256 KiB of long transfers.
	Send, Receive, Bulk string
	// Why says in words why one of them is not the fastest, or is empty.
	Why string
	// MTU is the largest IP packet known to get through, or 0.
	MTU int
}

// String returns one line, such as "xdp on eth0, bulk by udp".
func (p Path) String() string {
	if p.Send == "" {
		return "none"
	}
	s := p.Send
	if p.Receive != p.Send {
		s += " out, " + p.Receive + " in"
	}
	if p.Device != "" {
		s += " on " + p.Device
	}
	if p.Bulk != p.Send && p.Bulk != "" {
		s += ", bulk by " + p.Bulk
	}
	if p.Why != "" {
		s += " (" + p.Why + ")"
	}
	return s
}

// Stats returns the counters.
func (e *Endpoint) Stats() Stats {
	if !e.valid() {
		return Stats{}
	}
	d := e.driver
	d.enter()
	defer d.unlock()
	s, activity := d.sharedStats(), engine.Activity{Counts: e.closedChildren}
	for service := range d.engine.Services {
		if service.Owner.(*Endpoint).countsWith == e {
			s.Peers += len(service.Peers())
			activity.Add(service.Activity())
		}
	}
	activity.Add(e.service.Activity())
	s.Peers += len(e.service.Peers())
	s.Activity = publicActivity(activity)
	return s
}

// tally is how an Endpoint is counted. The driver's lock covers it.
type tally struct {
	// parent is what a service was opened from. countsWith is that too, or nil.
	parent, countsWith *Endpoint
	// closedChildren is what those that counted with this one have done, and
	// closedServices the same for all services of an endpoint from Open.
	closedChildren, closedServices engine.Counts
}

// CountWithParent makes a service count in the Stats of the endpoint that it was opened
// from. A library calls it for a service that it hides from the program, as stream and rpc do.
func (e *Endpoint) CountWithParent() {
	if e.valid() {
		e.driver.lock()
		defer e.driver.unlock()
		e.countsWith = e.parent
	}
}

// retire keeps the counts of a service that has closed.
func (e *Endpoint) retire() {
	counts := e.service.Activity().Counts
	if e.driver.engine.Root().Owner.(*Endpoint).closedServices.Add(counts); e.countsWith != nil {
		e.countsWith.closedChildren.Add(counts)
	}
}

func (d *driver) sharedStats() Stats {
	info := d.lastInfo
	if !d.stopped {
		info = d.engine.Info()
	}
	return Stats{
		Backend: d.name, Regions: d.engine.Regions(),
		Buffered: info.Buffered + d.engine.Buffered(),
		Traffic:  Traffic(info.Traffic), Drops: info.Drops, Lost: d.engine.Lost(),
	}
}

// Stats returns the peer's counters.
func (p *Peer) Stats() PeerStats {
	if !p.valid() {
		return PeerStats{}
	}
	p.driver.enter()
	defer p.driver.unlock()
	info := p.inner.Info()
	return PeerStats{
		Activity: publicActivity(p.inner.Activity()), Traffic: Traffic(info.Traffic),
		Credit: p.inner.Credit(), RTT: info.RTT, Silence: info.Silence,
	}
}

// Path says what carries the peer's traffic.
func (p *Peer) Path() Path {
	if !p.valid() {
		return Path{}
	}
	p.driver.lock()
	defer p.driver.unlock()
	return pathOf(p.inner.Info())
}

func pathOf(info transport.ConnInfo) Path {
	return Path{Device: info.Device, Send: info.Send, Receive: info.Receive, Bulk: info.Bulk, Why: info.Why, MTU: info.MTU}
}

func publicActivity(a engine.Activity) Activity {
	out := Activity{
		MessagesSent: a.Sent, MessagesReceived: a.Received, Accesses: a.Accesses, CreditStalls: a.Stalls,
		Served: a.Served, ServedDirect: a.ServedDirect, BytesSent: a.BytesSent, BytesReceived: a.BytesReceived,
		Unreceived: a.Unreceived, UnreceivedAge: a.UnreceivedAge, Pending: a.Pending,
	}
	if op := a.Oldest; op != nil {
		out.Oldest = PendingOp{
			Kind: OpKind(op.Kind), Peer: publicPeer(op.Peer), Tag: op.Tag, Len: op.Len(), Age: op.Age(), Waiting: op.Waiting(),
		}
	}
	return out
}

// publicPeer is Endpoint.peer for a peer of any service.
func publicPeer(p *engine.Peer) *Peer {
	if p == nil {
		return nil
	}
	return p.Service().Owner.(*Endpoint).peer(p)
}
