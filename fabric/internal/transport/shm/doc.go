// Package shm carries the peers on this host through shared memory. It lies over
// the network's transport, which makes every connection and keeps the others.
//
//	locality   whether a peer is a neighbour, and the reasons when it is not
//	move       the steps from a network connection to a pair of rings
//	ring       one direction's records
//	conn       a neighbour's stream, sleep and liveness
//	regions    memory from Alloc, which the holders of its key map
//	reads      our reads of such memory
//
// A neighbour is not trusted. It maps our pages read-only, and we map its pages only
// if they cannot shrink. It may change them at any moment, so every field is loaded
// once and then checked, here and in the engine's frame parser.
package shm

// # Moving to the rings
//
// The UDP handshake tells each side the other's boot and network namespace. If they may be
// neighbours, they take turns to send four steps over that connection, and any step may instead
// say why not.
//
//  1. The dialer binds a Unix datagram socket, abstract or in the directory, and sends its name
//     and a random token.
//  2. The listener sends that socket the token, the memfd of its ring, and one end of a socket
//     pair.
//  3. The dialer maps that ring, and sends its own through the pair.
//  4. The listener maps that one. Both close the UDP session.
//
// Each side writes only its own memfd, which is sealed against resizing and against further
// writable mappings. It holds a page of control words and a ring of 256 KiB. A record starts a
// cache line with a word of its position, kind and length, which the reader polls. Records carry
// the same frames as any connection, or ask for a region's memfd by its key.
//
// A ring is polled until it has been quiet for 1 ms, or the endpoint sleeps. Its reader then
// sets a flag, and the writer wakes it through the socket pair. An endpoint that is polling
// other rings notices that within 50 µs, so idle neighbours cost it nothing. The socket's
// closing tells of a death. A control word that changes 16 times in a PeerTimeout, and at least
// once a second, shows that a process runs.
//
// The directory holds a socket only while a connection is being made. If the dialer is killed in
// that moment, the next endpoint of that user to open there removes it. Nothing else is ever put
// in a file system.
//
// # What is copied
//
//	operation                          copies                      needs the peer's process
//
//	a message, write or atomic, and a  two, by both sides at once  yes
//	read of registered memory
//
//	a read of memory from Alloc        one                         for the first read of that region
//	                                                               only
//
// Such reads count in Stats.Direct, and are served while the owner is stopped, until
// PeerTimeout. Where "xfab up" runs, Alloc first gives the XDP program's memory, which
// neighbours cannot map. The back end shm never does.
//
// # Limits
//
//	resource                              amount                                 past the limit
//
//	memory of a pair                      at most 260 KiB each way, touched as
//	                                      it is used
//
//	descriptors of a pair                 one on each side, and one more an
//	                                      endpoint
//
//	neighbours of an endpoint             one for each 256 KiB of Budget, so     the network
//	                                      1,024 by default. Their rings come on
//	                                      top of Budget
//
//	descriptors in use when a neighbour   under three quarters of "ulimit -n"    the network
//	connects
//
//	regions that neighbours can map       one descriptor each, while under a     plain memory
//	                                      quarter of "ulimit -n" is in use;
//	                                      4,096 a process, counting closed ones
//	                                      until Go collects them
//
//	neighbours' regions that an endpoint  4,096, and 4 TiB                       reads through the ring
//	maps
//
// A neighbour that dies fails its operations at once, and a Connect that is under way within two
// seconds. One that is stopped is given up after PeerTimeout, as is one that leaves behind a
// child that was forked without exec.
//
// # Trust
//
//	a neighbour can                                    it cannot
//
//	read what is sent to it, and rewrite what it has   write any of this process's memory itself: it has
//	sent until that is received                        only read-only mappings, and this process places
//	                                                   every write
//
//	map a whole region from Alloc that has the right   map or read any other memory, or see what is
//	Read, once it is admitted and has shown the key    written after Region.Close
//
//	go on watching that region until Region.Close,     shrink its pages or otherwise make this process
//	also after its connection has ended                fault
//
//	keep those pages, and the ring's, allocated after  change a field after it was checked
//	this process has let go of them
//
//	stop, die or write garbage, which ends or stalls   hold up another peer
//	its own connection
