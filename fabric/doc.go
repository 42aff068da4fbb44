// Package fabric gives Go programs tagged messages and remote memory access
// (RMA), over AF_XDP, kernel UDP or RDMA hardware, through one API.
//
// [Open] makes an [Endpoint]. [Endpoint.Connect] makes a [Peer], to which one
// sends messages and whose memory one reads and writes. [Endpoint.Recv] takes
// messages from any peer, each with the Peer that takes the reply. Calls block;
// a [Queue] does the same operations in batches, without blocking.
//
// Progress is automatic, every method is safe for concurrent use, and a peer that
// is gone is given up after [Config.PeerTimeout] and some last probes. Each operation
// ends exactly once, and its buffers are never touched afterwards. One that
// failed had no effect unless its error is also [ErrInDoubt].
//
// The programming guide, docs/guide.md, has the promises in full.
package fabric
