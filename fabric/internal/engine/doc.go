package engine

// # Frames
//
// Every transport gives a peer a reliable, ordered stream of bytes, and two endpoints put frames
// in it. Their version is the transport's, and frame_test.go holds the bytes of every one. A
// frame starts with this header:
//
//	offset  size  field
//	0       1     kind; bit 7 says that a word of data follows the tag
//	1       1     how many more of the receiver's messages have arrived; in a data frame, its slot
//	2       2     the length of the rest, little-endian
//
// A tag is 8 bytes, a slot one, and a ref a region's 4-byte id and 16-byte token. Other numbers
// are unsigned LEB128, and a text is such a length and its bytes. The last field of a frame runs
// to its end. This one confirms one message, and carries tag 7 and the text !:
//
//	05  01  09 00  07 00 00 00 00 00 00 00  21
//
//	kind    name                   fields                             meaning
//	1       hello                  service text, hello                the dialer's greeting
//	2       welcome                reply                              admitted
//	3       reject                 reason, text                       0 by Admit, 1 no such service, 2 a
//	                                                                  limit
//	4       close                                                     the last frame
//	5       message                tag, bytes                         up to 16 KiB
//	6       notify                 tag, ref, offset, the write as a   a small WriteNotify
//	                               text, the message
//	7       placed                 verdict                            answers a notify
//	8       rendezvous             tag, length, bits, ref             a message for the receiver to
//	                                                                  read; bit 1 in pieces, 2 pushed
//	9       taken                  message number, outcome            0 it was read, 3 and in time for a
//	                                                                  push, 4 by a receive that was
//	                                                                  waiting, 2 its memory faulted,
//	                                                                  otherwise it could not be read
//	10      withdraw               message number                     the rendezvous is cancelled
//	11, 12  flush, flushed         number                             the answer covers every flush up
//	                                                                  to that number
//	13      credit                 bytes granted, messages arrived    both in total
//	14      starved                the credit needed                  the sender cannot go on
//	15      full                   messages unreceived, the oldest's  there is no such room
//	                               age in µs
//	16, 17  recall, release        the credit to keep; that given
//	                               back
//	18      write                  slot, length, ref, offset, up to   without the bytes, data frames
//	                               1 KiB of bytes                     follow
//	19      read                   slot, length, ref, offset
//	20      fetch-add              slot, operand, ref, offset
//	21      compare-swap           slot, new value, expected value,
//	                               ref, offset
//	22      done                   slot, value, verdict, up to 1 KiB  ends an access
//	                               of bytes read
//	23      cancel                 slot                               asks for done at once
//	24, 25  write data, read data  bytes                              up to 60 KiB of a long access
//	26      next message           bytes                              a message without a word of data,
//	                                                                  whose tag is that of the last
//	                                                                  frame of kind 5, or else 0
//	27, 28  write list, read list  slot, start, label or 0, and up    an access in pieces or in chunks,
//	                               to 60 of ref, offset, length       whose data begins at start
//	29      dropped                message number                     its push has been discarded
//	30      bulk                   a notice of package tcp            if empty, this side has no bulk
//	31      served                 accesses, the direct among them,   since the last, for the target's
//	                               bytes read, bytes written          counts of what it did not see
//
// Kinds from 64 up are skipped. Anything else that is wrong ends the connection with
// ErrPeerLost: a short frame, an unknown kind, a frame out of turn, a message beyond its credit,
// or more unread answers than credit and slots allow.
//
// # Greeting and close
//
// The dialer sends hello and waits. The listener finds the service, checks its limits, runs
// Admit, and answers with welcome or reject. Until then it serves no RMA. It gives the hello,
// and then Admit, one PeerTimeout each. When a name has several addresses they are dialled 250
// ms apart, and only the first to connect is greeted.
//
// Close sends close, and the other side answers with its own. A side counts no message after
// that, so the counts up to the peer's close say exactly which messages arrived. Close fails if
// a completed send is not among them, or is unconfirmed when no answer has come within
// PeerTimeout.
//
// # Remote memory
//
// An access other than a notify frame holds one of 256 slots until its done frame, and further
// ones wait. The verdicts are 0 done, 1 bad key, 2 denied, 3 out of range, 4 misaligned and 5
// the memory faulted. The value is what an atomic found. After a failed write, its bit 1 says
// that some bytes were placed, and bit 2 that the initiator's own memory failed. Bit 4 asks
// for the rest of a write again, and bit 8 that it come in frames. The value's higher bits then
// count the bytes that have arrived, and otherwise give the extent that failed.
//
// Long data is sent straight from the program's memory and placed as it comes. The oldest
// transfer sends every other frame, and all take turns for the rest. When an operation is
// cancelled or a region closed, the transport skips the bytes that the peer still lacks, so
// neither waits for the peer. bulk.go says how long data leaves the stream for chunks, and push.go
// how a message does so unasked.
//
// RDMA hardware, and the XDP program for some small ones, carry out accesses without these
// frames.
//
// # Long messages
//
// Message, notify and rendezvous frames are numbered from 1 in each direction. A message goes by
// rendezvous if it is over 16 KiB, if it is synchronous, or if the receiver is full. The sender
// opens its buffer as a region. The receive that matches reads it, straight into its own buffer,
// and answers taken.
//
// The receiver always reads at least one byte. So a sender that cancels knows, if nobody has
// shown the region's token and no push is under way, that the message was not received. A receive
// whose message was withdrawn goes back to waiting, and a message whose receive was cancelled
// goes back to its place.
//
// A sender that is silent for 100 ms during a read counts as stalled until it is heard again.
// Receives from any peer then pass over its long messages, and cancel such a read when another
// peer's message matches. The period doubles with each stall, so a slow transfer still ends.
// Receives and claims from any peer also pass over the long messages of a sender that has missed
// a keepalive by 100 ms. A message that was claimed before that is tied to its sender, and its
// Recv waits as a directed one does.
//
// The receive stays with a stalled sender only if it must to keep that sender's order, because a
// second receive that matches the message has taken a later one. On RDMA hardware it first waits
// for the device to let go of the buffer.
//
// # Credit
//
// A message costs 384 bytes of credit plus the message bytes in its frame. Other frames need
// none. The receiver grants that again once the message has been received: with its next message
// when an eighth of the window is due, alone when a quarter is (of a small window up to three
// quarters), and at once if its last answer was full.
//
// A sender that lacks credit sends starved, once, and gets a grant or full. After full it uses
// rendezvous, for which it always keeps the credit of eight. So a receiver that is full of other
// messages can still get the one that it waits for.
//
//	share of Budget  use
//	1/4              the transport's buffers
//	1/12             rounding of message buffers
//	1/3              a floor for each of MaxPeers, between 4 and 64 KiB; 21 KiB by default. What the
//	                 floors leave is lent too
//	1/3              lent: on connecting, up to 256 KiB for the first 16 peers and an equal share for
//	                 the others; then fourfold growth on each starved, up to 8 MiB a peer
//
// When nothing is left to lend, the receiver sends recall to those that borrowed longest ago,
// unless the starved peer has sent little and can go on without. When more than a quarter of a
// window is unreceived messages, it gives the program 1 ms, and 50 µs for each peer, to catch up
// before it answers starved.
//
// Messages from a peer that has ended can still be received, and hold their share of the budget,
// with 3 KiB for the peer, until they are or until that Peer is closed.
//
// # Order
//
// The sender keeps the order, so a transport that takes accesses need not. It holds a message or
// flush until all RMA posted before it has ended, and fenced RMA likewise. If a write fails, it
// drops the messages and fenced writes of the same queue that it holds behind it. A WriteNotify
// is a write and then a message. It goes as one notify frame if both together are at most 4 KiB
// and nothing is ahead of it.
//
// # Matching
//
// Exact tags match in constant time, however many receives or messages wait. An arriving message
// costs one look-up for each different Ignore that is posted. A receive with Ignore scans the
// unreceived messages up to its first match.
