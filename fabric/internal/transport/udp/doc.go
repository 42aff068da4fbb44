package udp

// The rules of the protocol follow. Package wire has its formats.
//
// # Grants
//
// The receiver schedules its senders, so that its socket or ring never overflows. Its budget is
// 7/8 of what the smaller of the two holds.
//
//   - A peer with a backlog waits in line. In its turn it is granted what it needs, up to an
//     equal share of the budget and at least 128 KiB.
//   - While half of the budget is spare, a peer without a backlog is granted a part of that, and
//     so need not ask. Beyond 64 sessions that is at most 8 packets, and none for a new or idle
//     peer.
//   - The request for a long read carries the grant for its answer.
//   - A peer with no grant and nothing in flight may send one packet of up to 1,472 bytes, which
//     tells its backlog. To an end with more than 256 sessions, whose ring would not hold them
//     all, that packet goes through the kernel. The back end xdp asks by a keepalive there.
//   - A grant that brings no data for 20 ms and two round trips is taken back.
//
// # Links
//
// A packet without the first flag goes by AF_XDP at each end that holds a lease, once a probe
// has shown that such packets arrive. Three or more full packets go through the kernel as a GSO
// batch, which beats AF_XDP wherever that copies. The back end xdp and zero-copy drivers send no
// batches of data. When four or more sessions send at once, their packets to one address share a
// batch, and an end with more than 64 sessions gathers its answers for up to 500 µs while
// packets keep coming. Peer.Path says which link is in use, and why.
//
// The handshake, keepalives, challenges and their answers always go through the kernel's socket.
// The answer to its own keepalive gives an end its lease, until one second after the keepalive
// was sent, or PeerTimeout after if that is less. It sends one every 250 ms for that, or every
// 667 ms if either end has more than 64 sessions. Package netio says what else a lease depends
// on. The process writes each lease into a table that it shares with the XDP program, which
// takes a packet only if its session id, addresses, ports, destination MAC and interface match
// an entry that has not expired.
//
// # Loss and congestion
//
//   - Acknowledgements ride on the next packet, or leave alone after 100 µs. They leave at once
//     after a gap or the flag, which a sender sets four times a window.
//   - Loss. A packet is lost when three later ones on its link have been acknowledged, or one
//     later one and 9/8 of a round trip has passed. A loss that proves false restores the window
//     and its threshold, and makes the sender wait longer from then on.
//   - Tail probes. When an acknowledgement is 250 µs later than the round trip allows, a probe
//     asks for it, after 50 ms through the kernel. Probes back off exponentially, with jitter,
//     and an endpoint's sessions take turns at them. They wait 25 µs longer for each session of
//     the busier end, up to 100 ms.
//   - The window starts at 48 KiB, doubles until a loss, and then grows by a packet a round
//     trip, up to 4 MiB. A loss cuts it to 0.7, or to 0.9 if the round trip shows no queue. It
//     does not react to ECN, and takes more than its share from TCP.
//   - Pacing spreads the window over half a round trip, on paths longer than 500 µs and for 100
//     ms after a loss. Until the first loss, 48 KiB may go in one burst.
//   - MTU. A path starts at 1,232 bytes of UDP payload, probes the interface's limit, and
//     bisects if that is lost three times. Four rounds of loss with nothing as large arriving
//     start it again from 1,232 or 548, and keep GSO batches away for a while. No ICMP is
//     needed.
//
// When the latest packet comes from a new address, the session moves once that address has
// answered a challenge. A new path starts with a fresh window, round-trip time and MTU.
//
// # Liveness
//
// A silent peer is sent a keepalive 16 times a PeerTimeout. The timeout counts from the first
// keepalive or data that goes unanswered, and is followed by last probes for a quarter as long,
// so a lost peer is given up within 4/3 of PeerTimeout. By default they outlast the second that
// ARP may take to find a host after an outage. A peer that waits for a grant is alive, and while
// this end's own socket overflows the last probes go on, for up to another PeerTimeout.
//
// So that idle peers cost the same however many there are, their keepalives are at least 200 µs
// apart: with 20,000 each is pinged every 2 s. The interval stops at 2/5 of PeerTimeout, and
// delays the discovery of a loss by as much. Beyond 64 sessions at either end, one that has had
// no data for half a second also lets its lease lapse, and gets it back a round trip after its
// next message.
//
// A reset ends a session at once. So does, after 250 ms of silence, ICMP's word that a port of
// this same host is closed, if sock_diag confirms it. From the peer's own address, where no NAT
// stands between, that word ends it after three keepalive intervals of silence, and at least a
// second: a peer that lives behind a rejecting firewall is still heard. Any other ICMP error
// only adds to the text of a later failure.
//
// An end that has sent nothing for half of either side's PeerTimeout was paused. It takes no
// data until the peer has answered a new keepalive, and gives it another half PeerTimeout to do
// so.
//
// # Direct requests
//
// An operation goes direct if the region's id has its top bit set, there is no Secret, it leaves
// by AF_XDP, and no other access is under way. The program answers only for an admitted peer,
// while the target's lease runs, and if the target's packets leave by the interface on which the
// request came. It leaves whatever fails its checks to the process, which also answers requests
// that miss the program.
//
//   - Once. The program and the process share the number and result of each session's latest
//     atomic. A copy of that one gets the same result, and an older one has no effect. A
//     cancelled atomic holds the stream back until it has been answered.
//   - Silence. After three tries a request is marked for the socket, and so reaches the process.
//     After two such operations in a row, direct requests pause for 100 ms, doubling up to a
//     minute.
//
// # Limits
//
//	what                             limit                             beyond it
//	unacknowledged frames            two windows and 256 KiB, or less  Send waits
//	                                 when the budget is spent; always
//	                                 one frame
//	bytes after a gap                16 MiB in 16,384 packets and      the packet is dropped (no_room)
//	                                 1,024 runs, within an eighth of   and sent again
//	                                 Budget for all peers, of which
//	                                 each takes no more than it
//	                                 leaves free
//	later packets that overtake one  16,384                            it counts as a duplicate
//	UDP payload                      16,000 bytes
//
// Stats.Drops counts what the protocol discards: not_xfab, unknown_version, bad_checksum,
// bad_tag, malformed, unknown_session, duplicate, no_room, after_pause, no_lease and
// stray_handshake.
