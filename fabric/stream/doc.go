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
// A Write of 128 KiB or more goes in long pieces, on the fabric's path for bulk. Where the reader
// takes them at once they are sent from the caller's memory. Otherwise Write copies them, and
// they wait at the writer. Close sends those that a slow reader has left as short pieces, which
// wait in the reader's endpoint.
//
// # Memory
//
// A connection has buffers of 16 KiB for short reads and for held writes. While long pieces are
// under way, each direction has up to 8 MiB more at either end. Once a process has 256 MiB of
// those, each end holds one piece at a time, and a writer that holds none sends short pieces.
//
// # Format
//
// TestFormat holds the format. A connection is one peer of the
// listener's service.
//
//   - The dialer's hello and the listener's reply are both the text "xfab stream 2".
//   - Each message is a piece of the stream. Its tag is the piece's offset in the stream,
//     and bit 63 marks the last piece, which may be empty.
//   - A piece may start before the end of the previous one, because a send that timed out in
//     doubt is repeated. The reader drops the bytes that it already has.
//   - Bit 62 marks a provisional piece, which the writer may withdraw and send again. One that
//     follows a gap is dropped. Before any other piece a gap is an error.
//   - A piece has at most 16 KiB, or 1 MiB if it follows a provisional one.
package stream
