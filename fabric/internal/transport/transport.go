// Package transport is the contract between the engine and what moves its bytes.
//
// A transport gives connections, each a reliable and ordered stream of bytes in
// both directions, and it notices a lost peer. The frames in that stream, with
// admission, matching, credits and order, are the engine's. A transport may take
// remote memory accesses itself, as hardware does.
//
// Every method is called under the endpoint's lock and returns without waiting,
// unless its comment says otherwise. Events are raised only from inside Poll. An
// event may call any method of any Conn, and Register and Deregister.
package transport

import (
	"log/slog"
	"net/netip"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/poller"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

const (
	// MaxFrame is the most bytes in one Send: the longest eager message, with its header.
	MaxFrame = 16<<10 + 128
	// MaxData is the most data in one SendData.
	MaxData = 60 << 10
)

// DefaultPort is used where an address names no port.
const DefaultPort = 7640

// Config is what a transport is opened with. Defaults are already filled in.
type Config struct {
	// Name is the back end as the user named it, such as "auto" or "ofi:cxi".
	Name string
	// Listen is the address to bind. An invalid IP means every address, of
	// both families, and port 0 means any port.
	Listen      netip.AddrPort
	Device      string
	Secret      []byte
	PeerTimeout time.Duration
	// Options are the transport's own. It refuses one that it does not know.
	Options map[string]string
	Logger  *slog.Logger
	// Locality is what a Movable's handshake tells the peer.
	Locality Locality

	// Poller is what the endpoint sleeps on. A transport adds its descriptors, and
	// calls Wake when another goroutine has news for Poll.
	Poller *poller.Set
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

// Transport is one way to reach peers.
type Transport interface {
	// Addr is the address for peers to dial: never a wildcard, and loopback
	// only if that was asked for or the host has nothing else.
	Addr() netip.AddrPort
	// Info reports facts and counters.
	Info() Info

	// Dial starts a connection. Connected or Ended follows within PeerTimeout.
	Dial(to netip.AddrPort, ev Events) (Conn, error)

	// Poll takes one batch of what has arrived, runs due timers and raises events.
	// It reports whether it found work, and the time if it had to read that anyway.
	// An idle Poll is cheap.
	Poll() (busy bool, now mono.Time)
	// Flush hands the device what calls and Poll have queued, so that a batch shares
	// packets and system calls. It sends a bounded amount and leaves the rest for the
	// next round. It follows every Poll and every batch of calls.
	Flush()
	// Due is when Poll is next needed, even if nothing arrives.
	Due() mono.Time
	// Arm is Due before a sleep on Config.Poller, which any later arrival must end.
	Arm() mono.Time

	// Close frees everything and raises no event. Connections still open are
	// cut. It may block briefly, and does not need the lock.
	Close() error
}

// Registrar is a Transport that must know of regions.
type Registrar interface {
	// Register is told of a region that was just added to Config.Regions.
	Register(*region.Region) error
	// Deregister is told of a region that was just removed. If it returns true,
	// no peer touches that memory any more. Otherwise that holds only from
	// Config.Released on, which follows within PeerTimeout, or from Close on.
	Deregister(*region.Region) (released bool)
}

// Pinner is a Registrar whose slow work can be done first. Its methods need no
// lock, and do not run beside or after Close.
type Pinner interface {
	// Pin returns what goes in the Device field of the region, or else to Unpin.
	Pin(mem []byte, rights region.Access) (pinned any, err error)
	Unpin(pinned any)
}

// Allocator is a Transport that is faster with memory of its own.
type Allocator interface {
	// Alloc returns zeroed, word-aligned memory and the function that frees it, or
	// nil if any memory will do. It needs no lock, and does not run beside or after Close.
	Alloc(size int, rights region.Access) (mem []byte, free func(), err error)
}

// Conn is a connection to one peer. After Ended it is not used again.
type Conn interface {
	// Send copies head and body, 1 to MaxFrame bytes together, to the stream. If there
	// is no room it returns false, and Writable follows whatever the peer's program does.
	Send(head, body []byte) bool
	// Admit opens Config.Regions to the accesses that the transport serves itself.
	// Until then it serves none, in the process, by XDP or by hardware, but reads of a
	// Lent region. A peer that may only exchange messages is never admitted.
	Admit()
	// Close stops such accesses in both directions (on hardware, the peer's only by
	// Ended) and delivers no more bytes. Posted operations complete with ErrClosed.
	// Bytes already accepted are still delivered if the peer takes them in time.
	Close()
	// Abort is Close without the delivery: Ended follows at once.
	Abort()
	// Info reports the path and counters.
	Info() ConnInfo
}

// DataConn is a Conn that sends long data straight from the program's memory.
type DataConn interface {
	// SendData is Send, but copies only head. It reads data, of up to MaxData bytes,
	// until the peer has that or until Revoke. It refuses while much data is unsent,
	// so that later frames need not wait for long. coming is how much more will follow.
	SendData(head, data []byte, owner any, coming int) bool
	// Revoke ends all reading of owner's data. For what the peer lacks of that, and for
	// data whose memory faults, the peer gets Skipped.
	Revoke(owner any, cause region.Verdict)
}

// Scheduler is a Conn whose peer needs this side's leave to send much.
type Scheduler interface {
	// Expect says that the next frame asks for n bytes, so that the leave can go with it.
	Expect(n int)
}

// RMAConn is a Conn that carries out some accesses itself. They are not ordered with the stream.
type RMAConn interface {
	// Post reports whether it takes op, which is then the transport's until Completed.
	Post(op *RMA) (taken bool)
	// Cancel asks to end op early; Completed still follows. Nothing of op takes
	// effect after bytes that are sent, or an operation that is posted, after Completed.
	Cancel(op *RMA)
}

// Locality says where an endpoint is. Only package shm reads it.
type Locality [17]byte

// Movable is a Conn whose peer may turn out to be on this host.
type Movable interface {
	Conn
	// Locality is the peer's, once connected.
	Locality() Locality
	// Redirect gives the further events to ev.
	Redirect(ev Events)
	// Explain adds to the Why of Info: always, or only when that has another reason too.
	Explain(why string, always bool)
}

// Mover is Events whose Conn may be replaced until Connected.
type Mover interface{ Move(to Conn) }

// Events receives what happens on one Conn.
type Events interface {
	// Connected reports that a Dial has succeeded.
	Connected()
	// Received gives the next bytes of the stream, which are valid until it
	// returns. It reports how many frames they completed.
	Received(b []byte) (frames int)
	// Skipped stands for the next n bytes of the stream, which were data.
	Skipped(n int, cause region.Verdict)
	// Writable reports room after Send or SendData returned false.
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
	// Alone says that no access to this peer is under way in the stream.
	Alone bool

	// Result is what an atomic found in the word.
	Result uint64
	// Err is nil, context.Canceled after Cancel, or wraps a Kind of this package.
	// It is ErrBuffer if Buf faulted.
	Err error
	// InDoubt is set with Err if the operation may have taken effect, in
	// whole or part, there or in Buf.
	InDoubt bool

	// Owner is the poster's and Scratch the transport's, to find their own state.
	Owner   any
	Scratch uint64
}
