// Package transport is the contract between an endpoint and what moves its bytes.
//
// A back end gives connections that carry reliable, ordered messages and
// unordered remote memory access, and it notices a lost peer. Admission, tag
// matching, credits, rendezvous, fences and the farewell are built on that
// once, above it.
//
// Every method is called under the endpoint's lock and returns without
// waiting for a peer, unless its comment says otherwise. Events are raised
// only from inside Poll. An event may call any method of any Conn, and
// Register and Deregister.
package transport

import (
	"log/slog"
	"net/netip"
	"time"

	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// MaxMessage is the longest message that every Conn carries: the eager limit
// plus room for the endpoint's own header.
const MaxMessage = 16<<10 + 128

// DefaultPort is used where an address names no port.
const DefaultPort = 7640

// Config is what a back end is opened with. Defaults are already filled in.
type Config struct {
	// Name is the back end as the user named it, such as "auto" or "ofi:cxi".
	Name string
	// Listen is the address to bind. An invalid IP means every address, of
	// both families, and port 0 means any port.
	Listen      netip.AddrPort
	Device      string
	Secret      []byte
	PeerTimeout time.Duration
	// Options are the back end's own. It refuses one that it does not know.
	Options map[string]string
	Logger  *slog.Logger

	// Regions is what peers may reach.
	Regions *region.Table
	// MaxConns bounds the connections, counting half-open and lingering ones.
	MaxConns int
	// Budget bounds, in bytes, the buffers of all connections together.
	Budget int
	// Accept is given each connection that a peer has made, ready for use,
	// and returns who takes its events. If nil, dialers get ErrRefused.
	Accept func(Conn) Events
	// Released is the event that follows a Deregister that returned false:
	// hardware must first take its keys back from the peers that hold them.
	Released func(*region.Region)
}

// Backend is one open device.
type Backend interface {
	// Addr is the address for peers to dial: never a wildcard, and loopback
	// only if that was asked for or the host has nothing else.
	Addr() netip.AddrPort
	// Info reports facts and counters.
	Info() Info

	// Dial starts a connection. Connected or Ended follows within PeerTimeout.
	Dial(to netip.AddrPort, ev Events) (Conn, error)

	// Poll takes one batch of what has arrived, serves peers' RMA, runs due
	// timers and raises events. It reports whether it found work, and the
	// time, which it had to read anyway. An idle Poll is cheap.
	Poll() (busy bool, now mono.Time)
	// Transmit hands the device what calls and Poll have queued, so that a
	// batch shares packets and system calls. It sends a bounded amount and
	// leaves the rest for the next round. It follows every Poll and every
	// batch of calls, and is cheap when there is nothing to do.
	Transmit()

	// Arm prepares for Sleep and returns when Poll is next due. If that is
	// not in the future, there is work and Sleep returns at once.
	Arm() mono.Time
	// Due is Arm's result alone. If a call brings it forward while a
	// goroutine sleeps, the caller must poll or call Wake.
	Due() mono.Time
	// Sleep blocks until the time given, an arrival since Arm, or Wake. One
	// goroutine at a time calls it, without the lock; others may meanwhile
	// call anything but Arm and Close. It may return early.
	Sleep(until mono.Time)
	// Wake ends the current or the next Sleep. It needs no lock.
	Wake()

	// Alloc returns the device's fastest memory, zeroed and word-aligned, and
	// the function that frees it.
	Alloc(size int) (mem []byte, free func(), err error)
	// Register is told of a region that was just added to Config.Regions.
	Register(*region.Region) error
	// Deregister is told of a region that was just removed. If it returns true,
	// no peer touches that memory any more. Otherwise that holds only from
	// Config.Released on, which follows within PeerTimeout, or from Close on.
	Deregister(*region.Region) (released bool)

	// Close frees everything and raises no event. Connections still open are
	// cut. It may block briefly, and does not need the lock.
	Close() error
}

// Sharer is a Backend with memory that peers can read, and apply atomics to,
// without the owner's process.
type Sharer interface {
	// AllocShared is Alloc for such memory, and returns nil if there is none to be
	// had. It may block, and is called without the lock, even during Close.
	AllocShared(size int) (mem []byte, free func())
}

// Conn is a connection to one peer. After Ended it is not used again.
type Conn interface {
	// Admit opens Config.Regions to the peer. Until then its accesses fail as
	// with a bad key: none is served, in the process, by XDP or by hardware.
	Admit()
	// Send queues head and body, copied, as one message of 1 to MaxMessage
	// bytes. If there is no room it returns false, and Writable follows
	// whatever the peer's application does.
	Send(head, body []byte) bool
	// Post starts op, which belongs to the back end until Completed. It never
	// refuses: what the device cannot take yet waits its turn.
	Post(op *RMA)
	// Cancel asks to end op early; Completed still follows. Nothing of op
	// takes effect after a message or operation posted after Completed.
	Cancel(op *RMA)
	// Close stops RMA in both directions (on hardware, the peer's only by
	// Ended) and raises no more Message.
	// Posted operations complete with ErrClosed. Messages already accepted by
	// Send are still delivered if the peer takes them in time; then comes Ended.
	Close()
	// Abort is Close without the delivery: Ended follows at once.
	Abort()
	// Info reports the path and counters.
	Info() ConnInfo
}

// Events receives what happens on one Conn.
type Events interface {
	// Connected reports that a Dial has succeeded.
	Connected()
	// Message lends the next message, until it returns.
	Message(msg []byte)
	// Writable reports room after Send returned false.
	Writable()
	// Completed gives op back, with its outcome.
	Completed(op *RMA)
	// Ended is the last event, after every operation has completed. From
	// here on the peer touches no memory. why is nil only after Close or Abort.
	Ended(why error)
}

// Verb is a kind of remote memory access.
type Verb uint8

// The verbs.
const (
	Write Verb = iota + 1
	Read
	FetchAdd
	CompareSwap
)

// Needs is the right that the verb requires of a region.
func (v Verb) Needs() region.Access {
	switch v {
	case Write:
		return region.Write
	case Read:
		return region.Read
	}
	return region.Atomic
}

// RMA is one access to a peer's memory. It completes when it has taken effect there.
type RMA struct {
	Verb   Verb
	Ref    region.Ref
	Offset uint64
	// Buf is a write's source or a read's destination: any Go or mapped memory.
	Buf []byte
	// Operand is FetchAdd's delta, or the value that CompareSwap stores.
	Operand uint64
	// Expect is the value that CompareSwap looks for.
	Expect uint64
	// Once says that Ref will not be used again, as after a rendezvous.
	// Hardware then hands its key back unasked, which spares the owner a wait.
	Once bool

	// Result is what an atomic found in the word.
	Result uint64
	// Err is nil, context.Canceled after Cancel, or wraps a Kind of this package.
	// It is ErrBuffer if Buf faulted.
	Err error
	// InDoubt is set with Err if the operation may have taken effect, in
	// whole or part, there or in Buf.
	InDoubt bool

	// Owner is the poster's and Scratch the back end's, to find their own state.
	Owner   any
	Scratch uint64
}
