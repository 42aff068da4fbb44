package fabric

import (
	"context"

	"github.com/xfab-io/xfab/rma"
)

var errNoEngine = &OpError{Op: "open", Err: ErrUnsupported}

// Endpoint is a process's place on the fabric: a port, its peers, their
// messages, and the regions that they may reach.
type Endpoint struct{ _ int }

// Open opens an endpoint. It accepts peers and serves their RMA from now until
// Close, whether or not the program calls it again.
func Open(cfg Config) (*Endpoint, error) { return nil, errNoEngine }

// Service returns an endpoint that shares e's port, links, limits and regions,
// but has its own peers, matching and Admit. Dialers reach it at its Addr,
// "host:port/name". A name is up to 64 letters, digits, '.', '-' and '_'.
// A service with an empty name only dials, and there may be many such.
// Closing a service leaves the rest open.
func (e *Endpoint) Service(name string, admit func(*Peer) (reply []byte, err error)) (*Endpoint, error) {
	return nil, errNoEngine
}

// Addr returns the address for peers to dial: never a wildcard, and loopback
// only if that was asked for or the host has nothing else.
func (e *Endpoint) Addr() string { return "" }

// Connect makes a new connection, usable at once in both directions. The address
// is "host", "host:port", "[::1]:7640" or "::1", with "/name" appended for a
// Service. Every address of a host name is tried. The listener sees hello,
// of up to Limits.MaxHello bytes, as its Peer's Hello.
func (e *Endpoint) Connect(ctx context.Context, addr string, hello []byte) (*Peer, error) {
	return nil, errNoEngine
}

// Accept returns the next peer that has dialed in and was admitted. Calling it is
// optional: peers work without it. A peer that has ended is skipped unless it
// left messages.
func (e *Endpoint) Accept(ctx context.Context) (*Peer, error) { return nil, errNoEngine }

// Self returns the Peer that leads to this endpoint itself, through memory.
func (e *Endpoint) Self() *Peer { return nil }

// Peers returns the connected peers, oldest first, without Self.
func (e *Endpoint) Peers() []*Peer { return nil }

// Recv waits for the first message that m matches and copies it into buf.
// A longer message is still consumed: buf gets its start, and the Message, with
// the true Len, comes with ErrTruncated. A cancelled Recv loses no message.
// If m names a peer that has ended, Recv gives what it sent and then its Err.
func (e *Endpoint) Recv(ctx context.Context, m Match, buf []byte) (Message, error) {
	return Message{}, errNoEngine
}

// Claim waits for the first message that m matches and sets it aside, so that the
// caller can learn its length. Only a Recv of the Message's Match then takes it.
func (e *Endpoint) Claim(ctx context.Context, m Match) (Message, error) {
	return Message{}, errNoEngine
}

// Probe reports whether a message that m matches has arrived, and leaves it
// there. It never blocks. It fails where Recv would fail at once.
func (e *Endpoint) Probe(m Match) (msg Message, found bool, err error) {
	return Message{}, false, errNoEngine
}

// Register opens buf, which may be any Go or mapped memory, to peers who hold
// the region's key. With rma.Atomic, buf must start on an 8-byte boundary.
func (e *Endpoint) Register(buf []byte, a rma.Access) (*rma.Region, error) { return nil, errNoEngine }

// Alloc is Register for size zeroed bytes of the back end's fastest memory,
// which is freed when the region or the endpoint is closed.
func (e *Endpoint) Alloc(size int, a rma.Access) (*rma.Region, error) { return nil, errNoEngine }

// NewQueue returns an empty Queue for operations on this endpoint and its peers.
func (e *Endpoint) NewQueue() *Queue { return nil }

// Limits returns the bounds in force.
func (e *Endpoint) Limits() Limits { return Limits{} }

// Stats returns the counters.
func (e *Endpoint) Stats() Stats { return Stats{} }

// Close closes every peer, as Peer.Close does, and then the services and regions.
// Pending operations fail with ErrClosed. It returns an error if a completed send
// may not have been delivered. Closing again returns nil.
func (e *Endpoint) Close() error { return errNoEngine }

// Peer is one connection. Operations on a nil or zero Peer fail with ErrInvalid.
type Peer struct{ _ int }

// Send sends data as one message, and returns once data may be used again: at once
// up to Limits.MaxEager while the peer has room, otherwise when the peer has
// received it. Messages match in the order sent, each after all RMA posted to
// the peer before it has ended.
func (p *Peer) Send(ctx context.Context, tag uint64, data []byte) error { return errNoEngine }

// Write copies data to offset off of the peer's region, and returns once it is there.
func (p *Peer) Write(ctx context.Context, k rma.Key, off int64, data []byte) error {
	return errNoEngine
}

// WriteNotify is Write and then Send of msg, which is delivered only if the write
// was placed. msg is at most Limits.MaxEager bytes.
func (p *Peer) WriteNotify(ctx context.Context, k rma.Key, off int64, data []byte, tag uint64, msg []byte) error {
	return errNoEngine
}

// Read fills buf from offset off of the peer's region.
func (p *Peer) Read(ctx context.Context, k rma.Key, off int64, buf []byte) error { return errNoEngine }

// FetchAdd atomically adds delta to the word at off, and returns what it held.
func (p *Peer) FetchAdd(ctx context.Context, k rma.Key, off int64, delta uint64) (uint64, error) {
	return 0, errNoEngine
}

// CompareSwap atomically stores swap in the word at off if it holds expect, and
// returns what it held.
func (p *Peer) CompareSwap(ctx context.Context, k rma.Key, off int64, expect, swap uint64) (uint64, error) {
	return 0, errNoEngine
}

// Flush returns once all RMA posted to the peer before it has ended, and the
// peer's endpoint has every message posted before it. It does not wait for
// receives, so a long message has only been announced.
func (p *Peer) Flush(ctx context.Context) error { return errNoEngine }

// Close ends the connection, within PeerTimeout. Pending operations fail with
// ErrClosed and unreceived messages are dropped. Completed sends are delivered,
// or the error says that they may not have been; the other side receives them and
// then gets ErrPeerClosed. Closing again returns nil.
func (p *Peer) Close() error { return errNoEngine }

// Hello returns what the other side said on connecting: the dialer's hello, or
// the reply of the listener's Admit. The caller must not change it.
func (p *Peer) Hello() []byte { return nil }

// Addr returns the other side's IP address and port.
func (p *Peer) Addr() string { return "" }

// String returns Addr.
func (p *Peer) String() string { return "" }

// Path says what carries the peer's traffic.
func (p *Peer) Path() Path { return Path{} }

// Stats returns the peer's counters.
func (p *Peer) Stats() PeerStats { return PeerStats{} }

// Done returns a channel that is closed when the connection has ended. From then
// on the peer touches no memory and nothing more arrives, though messages that
// had arrived can still be received.
func (p *Peer) Done() <-chan struct{} { return nil }

// Err returns nil until Done is closed, and then why: ErrClosed, ErrPeerClosed
// or ErrPeerLost, for example.
func (p *Peer) Err() error { return nil }

// Queue runs operations without blocking and collects their completions, in the
// order in which they end. A nil or zero Queue acts as a closed one that takes nothing.
type Queue struct{ _ int }

// Post starts the operations in order, and never blocks. One batch shares packets
// and system calls. Each Op gives exactly one Completion, which holds any error.
func (q *Queue) Post(ops ...Op) {}

// Wait waits for at least one completion, fills into with as many as are ready,
// and returns their number. The end of ctx ends the wait and not the operations.
// Once the queue or its endpoint is closed and every completion has been taken,
// it returns ErrClosed.
func (q *Queue) Wait(ctx context.Context, into []Completion) (int, error) { return 0, errNoEngine }

// Poll is Wait without the waiting: it may return 0.
func (q *Queue) Poll(into []Completion) (int, error) { return 0, errNoEngine }

// Cancel asks every pending operation with this ID to end early, and reports
// whether there was one. Each still gives its Completion: with context.Canceled,
// or with its own outcome if it was too late.
func (q *Queue) Cancel(id uint64) bool { return false }

// Close cancels the pending operations and returns once they have ended, so that
// their buffers are free. Their completions can still be taken.
func (q *Queue) Close() error { return nil }
