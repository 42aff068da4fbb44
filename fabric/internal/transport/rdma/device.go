// Package rdma makes a transport of an RDMA device.
//
// A device gives links that carry ordered frames, and transfers by its own
// keys. It cannot check a token, and an access that it refuses breaks the link
// or, worse, is reported as done. So it is never handed such an access:
//
//   - On first use, a peer exchanges the region's token for the device's key, the
//     length and the rights, and checks every operation against those itself.
//   - The owner records who holds a key. Deregister recalls it, and the memory
//     is released once each holder has let its transfers end and handed the key
//     back, or has been cut off for not doing so within PeerTimeout.
//
// That guards against mistakes, not against hostile peers. What a device would do
// in software, where it cannot be stopped half way, is left to the engine's frames. The
// package also proves the Secret, notices a silent peer and closes links in order.
//
// All runs under the endpoint's lock, unless its comment says otherwise.
package rdma

import (
	"net/netip"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// MaxFrame is the longest frame that a Link must carry.
const MaxFrame = transport.MaxFrame + 1

// Opener opens a device. cfg lacks the Secret and this package's option, and
// its Accept and Regions are not the device's to use.
//
// The device passes each link that a peer makes to incoming, from inside Poll
// and before its first frame. A nil result means that there is no room, and the
// device refuses the link. If incoming itself is nil, dialers get ErrRefused.
// Its slow calls go to worker, which the caller polls, and drains before Close.
type Opener func(cfg transport.Config, worker *Worker, incoming func(Link) LinkEvents) (Device, error)

// Device is one open device. Methods without a comment are those of transport.Transport.
type Device interface {
	Addr() netip.AddrPort
	Info() transport.Info
	// Limits is read once.
	Limits() Limits

	// Dial starts a link. Connected or Failed follows; the time limit is the caller's.
	Dial(to netip.AddrPort, ev LinkEvents) (Link, error)

	// Poll takes one batch of completions and raises events. An event may call
	// any method of any Link, Close included, and Attach and Detach.
	Poll(now mono.Time) (busy bool)
	Flush()
	// Arm and Due return mono.Never if the device has no work and no timer.
	Arm() mono.Time
	Due() mono.Time

	// Pin may return nil, and leave the registration to Link.Grant.
	transport.Pinner
	// Attach is told of a region whose Device field is from Pin. The device may change
	// that field, also if it was nil, until Detach leaves there what Unpin is to get.
	Attach(*region.Region)
	// Detach undoes Attach. No link has a grant of the region any more.
	Detach(*region.Region)

	// Close frees everything. Links and regions were closed before.
	Close() error
}

// Limits describes the transfers of one link. A keepalive may have to wait behind
// all that is in flight, so Window should pass in a small part of PeerTimeout.
type Limits struct {
	// MaxTransfer is the longest transfer, in bytes. Longer operations are split.
	MaxTransfer int
	// Window is the number of bytes in flight at which no more is posted.
	Window int
	// Offloaded is the rights that the device serves. The engine serves the others.
	Offloaded region.Access
}

// Link is a device's connection to one peer.
type Link interface {
	// Send queues head and body, copied, as one frame of 1 to MaxFrame bytes.
	// Frames arrive once and in order. If there is no room it returns false,
	// and Writable follows. Transfers must not take all the room for good.
	Send(head, body []byte) bool
	// Post starts t, which is the device's until Done or Close. If there is no
	// room it returns false, and Writable follows. An error, such as memory that
	// cannot be pinned, fails t alone, which had no effect.
	Post(t *Transfer) (bool, error)

	// Grant opens a region to this link's peer, for the rights that are offloaded. It calls
	// done at once or from the Worker, and then also after the link's Close.
	// A device whose Close shuts the peer out may give every link the same key.
	Grant(r *region.Region, done func(Grant, error))
	// Probe asks after a silent peer, if there is a way that does not wait behind
	// the link's own retransmissions. Alive may follow, on both sides.
	Probe()

	// Info reports Remote, Device and the names of the path, also after Close.
	Info() transport.ConnInfo
	// Close cuts the link at once, and the peer's end gets Failed. Once it has
	// returned, the device touches the Buf of no transfer and raises no event
	// for the link. Once the link's grants are revoked too, the peer touches no
	// memory. It is called exactly once, also after Failed.
	Close()
}

// LinkEvents receives what happens on one Link, from inside Device.Poll only.
type LinkEvents interface {
	// Connected reports that a Dial has succeeded.
	Connected()
	// Frame gives the next frame, which is valid until it returns.
	Frame(frame []byte)
	// Writable reports that Send or Post, having returned false, is worth trying again.
	Writable()
	// Done reports that t has taken effect at the peer, or has its Err set. Any order will do.
	Done(t *Transfer)
	// Alive reports that a Probe got through, so the link is worth waiting for.
	Alive()
	// Failed reports the end of the link: a refused Dial, a disconnection, or a
	// frame or transfer that failed. why is a *transport.Fault, of the kind
	// ErrPeerLost once connected. Close is called before Failed returns.
	Failed(why error)
}

// Grant is a region opened to one link.
type Grant struct {
	Key Key
	// Revoke undoes it, without the lock and also after the link's Close. It may be nil.
	Revoke func()
}

// Key is how a device names a peer's region.
type Key struct {
	// Base is the device's address of the region's first byte: its virtual
	// address, or 0 where the device counts offsets.
	Base uint64
	// Value is the remote key.
	Value uint64
}

// Transfer is one access by the device, already checked.
type Transfer struct {
	Verb transport.Verb
	// Addr is the Base of the region's Key plus the offset, and Key its Value.
	Addr, Key uint64
	// Buf is 1 to MaxTransfer bytes of any Go or mapped memory; nil for an atomic.
	Buf []byte
	// Operand, Expect and Result are those of transport.RMA. The device sets Result.
	Operand, Expect, Result uint64
	// Err fails this transfer alone.
	Err error

	of *access
}

// Fill copies what a read has fetched to Buf.
func (t *Transfer) Fill(data []byte) {
	if region.Copy(t.Buf, data) != region.OK {
		t.Err = transport.ErrBuffer
	}
}
