// Package netio moves UDP datagrams for one port, over AF_XDP where it can and
// over the kernel's socket always. It knows nothing of what they hold.
//
// All methods but Sleep and Wake are called under the endpoint's lock, and
// none of them waits.
package netio

import (
	"log/slog"
	"net/netip"

	"github.com/xfab-io/xfab/internal/mono"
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
}

// Port is one bound UDP port with its links.
type Port interface {
	// Addr is the address for peers to dial.
	Addr() netip.AddrPort
	// Route opens the way to remote. local, if valid, is the source address
	// to use, and otherwise the kernel's tables choose.
	Route(remote netip.AddrPort, local netip.Addr) (Route, error)
	// Reply sends one datagram at once, through the kernel, for which no Route is kept.
	Reply(remote netip.AddrPort, local netip.Addr, data []byte)
	// Flush sends all that was committed to routes.
	Flush()

	// Receive lends a batch of arrivals, until it is next called. A system
	// call costs more than a look at a ring, so while AF_XDP is in use and the
	// kernel's socket has been quiet, it asks the socket only now and then,
	// unless expectKernel is set. The first call after Sleep always asks.
	Receive(expectKernel bool) []Arrival
	// Capacity is how many bytes can arrive unread on a link before it drops some.
	Capacity() int
	// Drops adds the links' own counts of discarded packets, by reason.
	Drops(into map[string]uint64)

	// Arm prepares for Sleep. It returns false if there is work to do first.
	Arm() bool
	// Sleep blocks until the time given, an arrival since Arm, or Wake.
	Sleep(until mono.Time)
	// Wake ends the current or the next Sleep.
	Wake()

	Close() error
}

// Sharer is a Port whose XDP programs can answer from memory that they share
// with the process. Its methods need no lock.
type Sharer interface {
	// Share returns the next chunk of that memory, zeroed and valid until Close.
	// It waits for the agents, so one goroutine at a time calls it, and not during Close.
	Share(size int) ([]byte, error)
	// Epoch is what the programs' clock reads at the mono.Time zero, in nanoseconds.
	Epoch() int64
}

// Arrival is a datagram, a train of them, or the network's complaint about one of ours.
type Arrival struct {
	// Data holds the UDP payloads, back to back. The receiver may overwrite it.
	Data []byte
	// Segment is the length of each payload but the last, which may be shorter.
	Segment int
	// Remote is the other end and Local our own address. IPv4 is never mapped into IPv6.
	Remote netip.AddrPort
	Local  netip.Addr
	// XDP is whether it came by AF_XDP.
	XDP bool
	// Bounce, if not nil, is the syscall.Errno of an ICMP error. Data is then
	// as much of our own datagram to Remote as was quoted.
	Bounce error
}

// Via picks the link for a datagram.
type Via uint8

const (
	// Frame goes by AF_XDP if the route's Path has it, and else as Single does.
	Frame Via = iota
	// Single goes through the kernel as a datagram of its own.
	Single
	// Train goes through the kernel, joined with its neighbours of the same
	// length into one segmentation-offload send.
	Train
)

// Route is the way to one remote address. It follows the kernel's tables.
// Datagrams are never fragmented, and one that cannot be sent is counted and dropped.
type Route interface {
	// Path is the present state. The pointer stays valid; Receive updates what it points to.
	Path() *Path
	// Buffer returns room for one datagram of size bytes, or nil if the link
	// is full for now. Commit must follow before any other call on the Port.
	Buffer(via Via, size int) []byte
	// Commit queues the first n bytes of the last Buffer.
	Commit(n int)
	Close()
}

// Path is what is known of a Route.
type Path struct {
	Device string
	// SameHost is whether the remote address is one of this host's.
	SameHost bool
	// XDP is whether Frame goes by AF_XDP. If not, Why gives the cause and the remedy.
	XDP bool
	Why string
	// Pending is set while XDP is false only until the next hop's address is
	// learnt or the sockets are ready, which takes moments.
	Pending bool
	// ZeroCopy is whether AF_XDP sends without copying, and so beats trains.
	ZeroCopy bool
	// MaxFrame is the longest UDP payload that Frame can send, and MaxKernel
	// the longest that the others can, by the interface's and route's MTU.
	MaxFrame, MaxKernel int
	// Err is why nothing can be sent just now, or nil.
	Err error
}
