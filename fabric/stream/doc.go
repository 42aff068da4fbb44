// Package stream gives a net.Conn and a net.Listener on any back end of package
// fabric, so that net/http, crypto/tls, gRPC and the like run on it unchanged.
//
// [Listen] and [Dial] take an open endpoint and share its port and links, but
// none of its messages. A connection is one [fabric.Peer].
//
// docs/streams.md compares a stream with a TCP connection.
//
// # Speed
//
// Write sends, and Read polls the link, on the caller's goroutine. An exchange of small requests
// and replies therefore has no hand-off and no allocation, and moving a deadline allocates
// nothing.
//
// Small writes are coalesced only in a burst: after eight writes of up to 1 KiB, each within 20
// µs of the last and with nothing received between them. Later ones are held until a goroutine
// gets to send them together, or until they fill 16 KiB. No timer is involved. At GOMAXPROCS=1
// that goroutine runs when the writer next waits, or is preempted.
//
// A library that passes each call between goroutines, as gRPC and net/http do, spends most of a
// call's time on itself and gains less. For its sake a Read that follows a short piece with no
// Write in between yields before it polls.
//
// A connection has buffers of 16 KiB for short reads and for held writes.
//
// # Format
//
// The format is kept for good, and TestFormat holds it. A connection is one peer of the
// listener's service.
//
//   - The dialer's hello and the listener's reply are both the text "xfab stream 1".
//   - Each message is a piece of at most 16 KiB. Its tag is the piece's offset in the stream,
//     and bit 63 marks the last piece, which may be empty.
//   - A piece may start before the end of the previous one, because a send that timed out in
//     doubt is repeated. The reader drops the bytes that it already has. A gap is an error.
package stream
