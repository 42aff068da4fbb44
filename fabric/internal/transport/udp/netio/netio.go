// Package netio moves UDP datagrams for one port, over AF_XDP or a ring where it can and
// over the kernel's socket always. It knows nothing of what they hold.
//
// AF_XDP is a lease from the kernel: a flow bypasses the kernel only in the way
// that the kernel has just carried its keepalive, and only if that was answered.
//
// All methods are called under the endpoint's lock, and
// none of them waits.
package netio

import (
	"log/slog"
	"net/netip"
	"time"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/fabric/internal/poller"
	"github.com/xfab-io/xfab/internal/mono"
)

const (
	// LeaseTerm is the longest that a lease outlasts the sending of its keepalive.
	LeaseTerm = time.Second
	// RenewEvery is how often keepalives hold a lease in spite of some loss.
	RenewEvery = LeaseTerm / 4
	// MaxKeepalive is the longest datagram that Route.Keepalive takes.
	MaxKeepalive = 1500
)

// Mode says when to use AF_XDP.
type Mode uint8

// The modes, named as the back ends are.
const (
	// Auto uses AF_XDP on interfaces where an agent runs, as agents come and go.
	Auto Mode = iota
	// XDP also attaches the program itself where no agent runs.
	XDP
	// UDP uses the kernel's socket alone.
	UDP
)

// Config is what a Port is opened with.
type Config struct {
	Mode Mode
	// Listen is the address to bind. An invalid IP means every address, of
	// both families, and port 0 means any port.
	Listen netip.AddrPort
	// Accepts is whether strangers will dial in, on any interface. If not,
	// only the interfaces that routes lead to are needed.
	Accepts bool
	// Device, if set, is the only interface to use.
	Device string
	// Options are the user's; an unknown one is an error.
	Options map[string]string
	Logger  *slog.Logger
	// Poller is given the descriptors, and is woken by news from the host.
	Poller *poller.Set
}

// Port is one bound UDP port with its links.
type Port interface {
	// Addr is the address for peers to dial.
	Addr() netip.AddrPort
	// Route opens a session's route to remote, and makes no system call. id is what
	// the session's incoming packets bear. from is nil for a dialer, whose source
	// address the kernel chooses, and otherwise the arrival that is being answered.
	Route(id uint64, remote netip.AddrPort, from *Arrival) (Route, error)
	// Expire ends the leases that have run out. It is cheap, and must be called
	// with each new reading of the clock, before any Route or Path is used.
	Expire(now mono.Time)
	// Reply sends one datagram at once, through the kernel, for which no Route is kept.
	Reply(remote netip.AddrPort, local netip.Addr, data []byte)
	// Unbound is whether it is certain that no UDP socket of this host has that port.
	Unbound(port uint16) bool
	// Flush sends all that was committed to routes.
	Flush()

	// Receive lends a batch of arrivals, until it is next called.
	Receive() []Arrival
	// Capacity is how many bytes can arrive unread on a link before it drops some.
	Capacity() int
	// Drops adds the links' own counts of discarded packets, by reason.
	Drops(into map[string]uint64)
	// Overflows counts the packets that were dropped for want of Capacity.
	Overflows() uint64

	// Arm prepares for a sleep on the Poller, and returns when that must end at the latest.
	Arm() mono.Time

	Close() error
}

// Sharer is a Port whose XDP programs can answer from memory that they share
// with the process. Its methods need no lock.
type Sharer interface {
	// Share returns the next chunk of that memory, zeroed and valid until Close.
	// It waits for the agents, so one goroutine at a time calls it, and not during Close.
	Share(size int) ([]byte, error)
}

// Arrival is a datagram, a GSO batch of them, or an ICMP error about one of ours.
type Arrival struct {
	// Data holds the UDP payloads, back to back. The receiver may overwrite it.
	Data []byte
	// Segment is the length of each payload but the last, which may be shorter.
	Segment int
	// Remote is the other end and Local our own address. IPv4 is never mapped into IPv6.
	Remote netip.AddrPort
	Local  netip.Addr
	// Ifindex is the interface by which it came.
	Ifindex int
	// XDP is whether it came past the kernel's stack: by AF_XDP or, with Ring, by the ring.
	// Then the receiver must drop it, unless it is data of a session whose Path has Receives.
	XDP, Ring bool
	// ICMP, if not nil, is the syscall.Errno of an ICMP error, and Reporter that
	// error's sender. Data is then as much of our own datagram to Remote as was quoted.
	ICMP     error
	Reporter netip.Addr
}

// Via picks the link for a datagram.
type Via uint8

const (
	// Frame goes by AF_XDP if the route's Path has it, and else as Single does.
	Frame Via = iota
	// Single goes through the kernel as a datagram of its own.
	Single
	// Batch goes through the kernel, joined with its neighbours of the same
	// length into one segmentation-offload send.
	Batch
)

// Route carries one session's datagrams. They are never fragmented, and one that
// cannot be sent is counted and dropped.
type Route interface {
	// Path is the present state. The pointer stays valid, and the calls of the
	// Route and its Port update what it points to.
	Path() *Path
	// Buffer returns room for one datagram of size bytes, or nil if the link
	// is full for now. Commit must follow before any other call on the Port.
	Buffer(via Via, size int) []byte
	// Commit queues the first n bytes of the last Buffer.
	Commit(n int)

	// Keepalive sends a datagram at once through the kernel, and learns from the
	// kernel's copy of it how the flow leaves, or from its refusal why it does not.
	// A dialer sends its handshake this way. The last 8 bytes, such as a checksum,
	// must tell the datagram from other routes'.
	Keepalive(now mono.Time, data []byte)
	// Renew takes the arrival that answers the Keepalive of the time sent. Unless
	// it came by AF_XDP, it extends the lease to sent plus term, or plus LeaseTerm if that is less.
	Renew(sent mono.Time, term time.Duration, answer *Arrival)
	// Serve sets whether the XDP program may answer the session's reads and atomics
	// while the lease runs. Once it returns with false, the program answers none.
	Serve(on bool)
	// Entry is where the session's latest atomic is remembered. It is good for one use.
	Entry() *bpf.Session
	// Move is Port.Route for a peer whose address has changed. It ends the lease.
	Move(remote netip.AddrPort, from *Arrival) error
	Close()
}

// Path is what is known of a Route.
type Path struct {
	// Device is the interface by which packets leave.
	Device string
	// SameHost is whether the remote address is one of this host's.
	SameHost bool
	// XDP is whether Frame goes by AF_XDP. If not, Obstacle says why.
	XDP bool
	Obstacle
	// Receives is whether frames may come past the kernel, and RingOnly whether the
	// ring is their only way. Inbound says why none may come by AF_XDP, or only some.
	Receives, RingOnly bool
	Inbound            Obstacle
	// Leasable is whether keepalives every RenewEvery would get or keep AF_XDP in either direction.
	Leasable bool
	// ZeroCopy is whether AF_XDP sends without copying, and so beats GSO batches.
	ZeroCopy bool
	// MaxFrame is the longest UDP payload that Frame can send, and MaxKernel
	// the longest that the others can, by the interface's MTU.
	MaxFrame, MaxKernel int
	// Err is why nothing can be sent just now, or nil.
	Err error
}

// Obstacle is what keeps packets off AF_XDP.
type Obstacle struct {
	Reason Reason
	// Why gives the cause and the remedy.
	Why string
}

// Pending is whether the obstacle passes by itself, in moments, if the peer answers.
func (o Obstacle) Pending() bool { return o.Reason == NotReady || o.Reason == NoLease }

// Partial is whether packets may come through the kernel although the Path Receives.
func (o Obstacle) Partial() bool { return o.Reason == SomeQueues || o.Reason == Filtered }

// Reason is the kind of an Obstacle.
type Reason uint8

// The reasons.
const (
	NoObstacle Reason = iota
	NotReady          // the interface is not known yet, or its sockets have not come
	NoLease           // no keepalive has been answered lately
	Declined          // the endpoint does not use AF_XDP
	SameHost
	NoRoute    // with Path.Err
	NoCarrier  // with Path.Err
	Firewall   // with Path.Err: a rule of this host drops what is sent
	Unfit      // the interface is of a kind that AF_XDP cannot serve
	NoQueue    // there is no agent, or it gave no queue
	SomeQueues // packets that come on the interface's other queues take the kernel
	ByRing     // they take the ring
	Filtered   // another tc program may send packets to the kernel, past the ring
	Forbidden  // by an IPsec policy, or by traffic control
	NoCopy     // the kernel did not show how the keepalive left
	Wrapped    // it left with other headers than Ethernet, IP and UDP
	Translated
	TableFull
	SendFailed // the driver refuses what AF_XDP sends
)
