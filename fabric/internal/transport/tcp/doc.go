// Package tcp carries bulk for every session, and whole sessions where UDP does not pass.
//
// Like the other transports it owns no goroutine. Its copies alone run without the
// endpoint's lock, on whichever goroutines the driver gives them.
//
//	bulk_linux.go       a session that has moved some long data agrees on a port and a key
//	rail_linux.go       its dialer opens subflows, one or more on each rail
//	listener_linux.go   the other side takes those that prove the key
//	send_linux.go       whichever subflow has room takes the next chunk
//	staging_linux.go    a stream of them is spliced from a ring, which is cheaper than sendmsg
//	receive_linux.go    which is read straight into its destination, and checked
//	subflow_linux.go    a subflow that fails or stalls is retired, and the engine told
//
// tunnel_linux.go carries the packets of package udp, so that a session over TCP has
// the same handshake, Secret, checksums and liveness, and outlives its connection.
//
// # Formats
//
// Numbers are little-endian. A connection starts with the dialer's hello of 36 bytes:
// "xfab", the version, the purpose (1 packets, 2 chunks), two zeros, and for chunks the
// session's 8-byte id, the subflow's 4-byte number, and a MAC of all that under the session's key.
// The answer to that is a random nonce and its MAC, 16 bytes each.
//
// A packet follows its 2-byte length and the complement of that.
//
// A chunk follows a header of 128 bytes: its 8-byte label; its offset; its length, whose top bit
// says that the data is missing; the 8-byte offset at which the repeated frames end, their count
// of bytes, and 87 bytes of room for them. Then come the data's CRC32C, the chunk's 8-byte sequence
// number, and the CRC32C of the header so far. Under a Secret the first 112 bytes are sealed
// by AES-256-GCM instead, and so is the data.
//
// The two sides' notices travel in the session's stream. Their first byte is a noticeKind.
//
// # Limits
//
//	subflows of an endpoint           512, or a quarter of "ulimit -n"    bulk stays in frames
//	subflows of a session             32, on up to 8 further rails
//	rings of 4 MiB, with a pipe       8                                   further subflows use sendmsg
//	connections that are not proved   256, for one PeerTimeout            the oldest is closed
//	an idle subflow                   30 s                                it is closed
//
// The rings, the kernel's socket buffers, and under a Secret 768 KiB for each copy under way, are outside Budget.
package tcp
