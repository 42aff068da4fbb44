package transport

import (
	"net/netip"
	"reflect"
	"time"
)

// Info describes an open back end.
type Info struct {
	// CoherentAtomics is whether peers' atomics are atomic with the owner's sync/atomic.
	CoherentAtomics bool
	// Encrypted is whether a Secret protects the data as well as the handshake.
	Encrypted bool
	// Buffered is the part of Config.Budget in use.
	Buffered int
	// Traffic counts over all connections, past ones too.
	Traffic
	// Drops counts discarded packets by reason, such as "bad_checksum".
	Drops map[string]uint64
}

// Traffic counts packets. Hardware back ends leave it zero.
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
	// Direct counts our operations that needed no peer's process: its XDP program
	// answered them, or they read its shared memory.
	Direct uint64
}

// Add adds the counts of other.
func (i *Info) Add(other Info) {
	i.Buffered += other.Buffered
	i.Traffic.Add(other.Traffic)
	for reason, n := range other.Drops {
		i.Drops[reason] += n
	}
}

// Add adds the counts of other.
func (t *Traffic) Add(other Traffic) {
	sums, counts := reflect.ValueOf(t).Elem(), reflect.ValueOf(other)
	for i := range sums.NumField() {
		sums.Field(i).SetUint(sums.Field(i).Uint() + counts.Field(i).Uint())
	}
}

// ConnInfo describes one connection.
type ConnInfo struct {
	Remote netip.AddrPort
	Device string
	// Send and Receive name what carries small operations in each direction,
	// and Bulk what carries long transfers out: "shm", "xdp", "udp", "verbs", "ofi:cxi".
	Send, Receive, Bulk string
	// Why says, in words, why one of them is not the fastest; or is empty.
	Why string
	// Idle is set if the faster path is only let go until the peer's next traffic.
	Idle bool
	// MTU is the largest IP packet known to get through, or zero.
	MTU int
	RTT time.Duration
	// Silence is how long ago the peer was last heard, by any path. The engine
	// takes a long one during a read for a stall.
	Silence time.Duration
	Traffic
}
