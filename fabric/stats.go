package fabric

import (
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
)

// Stats is a snapshot of an endpoint. Activity and Peers are the endpoint's or
// service's own; the rest is shared by an endpoint and its services.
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
	// CreditStalls counts the times that sending had to wait for a slow receiver.
	CreditStalls uint64
	// Unreceived counts the messages that have arrived and await a receive.
	Unreceived int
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
	info := d.lastInfo
	if !d.stopped {
		info = d.engine.Info()
	}
	return Stats{
		Backend: d.name, Peers: len(e.service.Peers()), Regions: d.engine.Regions(),
		Buffered: info.Buffered + d.engine.Buffered(),
		Activity: e.activity(e.service.Activity()), Traffic: Traffic(info.Traffic), Drops: info.Drops,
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
		Activity: p.endpoint.activity(p.inner.Activity()), Traffic: Traffic(info.Traffic),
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
	info := p.inner.Info()
	return Path{Device: info.Device, Send: info.Send, Receive: info.Receive, Bulk: info.Bulk, Why: info.Why, MTU: info.MTU}
}

func (e *Endpoint) activity(a engine.Activity) Activity {
	out := Activity{
		MessagesSent: a.Sent, MessagesReceived: a.Received, Accesses: a.Accesses, CreditStalls: a.Stalls,
		Unreceived: a.Unreceived, Pending: a.Pending,
	}
	if op := a.Oldest; op != nil {
		out.Oldest = PendingOp{
			Kind: OpKind(op.Kind), Peer: e.peer(op.Peer), Tag: op.Tag, Len: op.Len(), Age: op.Age(), Waiting: op.Waiting(),
		}
	}
	return out
}
