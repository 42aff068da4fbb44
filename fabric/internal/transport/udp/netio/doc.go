package netio

// # Leases
//
// AF_XDP skips the kernel's stack, so xfab uses it only to repeat what the kernel has just done
// for the same flow. Each end of a session sends a keepalive through its socket four times a
// second, and asks the kernel for a copy of the frame as it left. That frame gives AF_XDP its
// interface, MACs, addresses, traffic class and hop limit. An answer that comes back through the
// socket grants a lease, which ends one second after the keepalive was sent. Without a lease
// nothing of the session is sent, accepted or answered past the kernel, by AF_XDP or by a ring.
//
// A new session gets its lease one round trip after the handshake, once the endpoint has its
// AF_XDP sockets or its ring. The session table holds 16,384 leases, in buckets of 32, and a
// session that finds no room receives through the kernel. Changes of routes, rules and
// neighbours take hold with the next keepalive, and changes of addresses, carrier and MTU at
// once.
//
// IPv4 frames from AF_XDP have no UDP checksum, and IPv6 frames a real one. Every packet carries
// its own CRC32C or authentication tag.
//
// # Queues
//
// A listener on every address takes queues on each interface that has an agent, and a dialer
// only where its packets leave or arrive. About a second after an endpoint has closed, or when
// queues are added, one that wanted more takes them. The back end xdp also attaches the program
// itself, on the interface that Listen or Device names or by which a peer's packets leave or
// arrive, until an agent takes over.
//
// # The ring
//
// An endpoint that holds every queue has no ring. Any other has one for each interface, of 256
// KiB at first. If that gets more than half full, the endpoint trades it for one four times as
// large, up to 4 MiB and as far as the user's quota allows. A packet that finds the ring full
// goes on to the endpoint's socket, and "xfab status" counts it. So do frames over 9,206 bytes,
// and in tc mode packets that the kernel has joined (GRO).
//
// The program answers no reads or atomics for a ring's owner, so its process serves them. Long
// transfers take the kernel's socket.
//
// # Drops
//
//	counter                 the packet
//	socket_full, ring_full  found the kernel's socket, or an AF_XDP socket, full
//	frame_malformed         had a bad IP or UDP header, or an impossible source
//	frame_not_ours          was addressed to another port
//	no_lease                was still in an AF_XDP socket or a ring when its session's lease ended
//	send_too_long           was longer than the MTU, which had just shrunk
//	send_queue_full         found the device's queue full
//	send_no_route           had no route, or its interface was down
//	send_firewall           was dropped on the way out by this host's firewall, or by an IPsec policy
//	send_failed             was refused by the kernel or the driver for another reason
