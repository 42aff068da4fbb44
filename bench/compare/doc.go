// Command compare measures xfab against the bare link and against its peers, between
// network namespaces, and says which of its targets it meets. Run it by "make compare";
// docs/performance.md has its figures.
//
// To add an implementation, add a row in rows.go and a target that names it in
// targets.go. A row runs a worker of this program (worker.go), or another
// program (peers.go). The manual shows those that publish.go names.
//
// # Rounds
//
// A shared machine's speed drifts within seconds, by more than many of the differences measured.
// So the rows that a group of targets compares run back to back, forwards in one round and
// backwards in the next. Each ratio is taken within a round, and the tables give the median and
// the range over the rounds. "The faster of" is picked in each round. A row's own figures pool
// every group in which it ran. Targets that share a name, such as one for each size, are shown
// by the worst. Slow groups have fewer rounds, as roundLimits says. The report warns if other
// work keeps the cores busy.
//
// Below a -duration of 100ms a run only shows that the rows work, with a fiftieth of the peers
// and delays, and without the sweep and the 64 MiB rows. The files of a run with -only or -rows
// start with "partial-".
//
// # Rows
//
// For most rows, two network namespaces share one veth pair with one queue, at MTU 1500.
// Each side is a new process for every measurement, pinned to a core of its own unless the row
// says unpinned or one-proc. A pinned Go process has GOMAXPROCS=1.
//
//	implementation            what runs
//	xdp, auto                 the engine of "xfab bench", on the public API, after "xfab up" on both
//	                          ends, which picks generic mode on a veth. The row fails if AF_XDP is not
//	                          used
//	ring, ring-tc             the same on auto, as a member of --group, with the agents in generic or tc
//	                          mode. The row fails if the ring is not used
//	no-agent, secret, udp     the same on auto or udp, with no program attached
//	raw-xdp                   package xsk behind a minimal program in generic mode. Frames have the
//	                          length of a UDP packet with that payload. Nothing is checked, acknowledged
//	                          or copied, both sides poll without pause, and rates count the frames that
//	                          arrived
//	go-tcp                    the TCP baseline of "xfab bench"
//	stream, tcp-conn, go-tls, one loop of Write and Read on a net.Conn, from package stream on auto,
//	go-tcp-unbatched          net or crypto/tls
//	grpc-…                    examples/grpc on such a stream or on TCP, with gRPC's defaults and no TLS.
//	                          A call's latency is its whole round trip
//	rpc                       package rpc on auto, with one client for all callers. Latencies of calls
//	                          are whole round trips
//	tcp-loop                  a connection for each caller, which writes a request and reads the reply
//	tcp-shared                one connection for all callers, with reads and writes batched by hand
//	busy/…                    unpinned on two cores, which two or eight busy loops share with both sides
//	libfabric-…               fi_pingpong, with "-p tcp" on msg and rdm endpoints
//	libfabric-xfab…           the same fi_pingpong on the provider, after "xfab up" on both ends
//	mpi-tcp, mpi-xfab         bench/compare/mpi/pingpong.c under Open MPI: on its own TCP transport
//	                          (ob1), and on the provider
//	ucx-tcp                   ucx_perftest with UCX_TLS=tcp: tag_lat, tag_bw, ucp_get and ucp_fadd
//	iperf3                    one stream of 1 MiB writes, as the receiver counts it
//	…-beside-xdp, …-beside-tc the same after "xfab up", or "xfab up --mode tc", on both ends
//
// Every TCP connection uses cubic, since BBR is much slower on a veth. No program is attached
// while a peer runs unless its row says so, since XDP slows the kernel's own traffic. Streams
// have the same window everywhere: 256 operations, or 8 MiB if that is less, and at least two.
// Every implementation uses one buffer again and again.
//
//   - fi_pingpong reports only a mean, which stands in for its median, and has no warm-up.
//     peers/means and the sweep hold it against xfab's mean. Its bandwidth is a ping-pong's.
//   - The sweep has three rounds, and up to 1 MiB its points run for a quarter of a row's time.
//   - The pieces rows move 64 MiB in shuffled pieces of the size that they name.
//   - The rails are two veth pairs, each limited by tbf, in two rounds.
//   - write/xdp, read/xdp and atomic/xdp use registered memory, which the target's process
//     serves. The asleep rows use Alloc and a target that never polls.
//   - parallel is 64 goroutines doing blocking request and reply through one peer, or through 64
//     TCP connections.
//   - In lat/auto-beside-bulk one endpoint plays ping-pong with one peer and streams 16 MiB
//     writes to another. Both peers are connections to the same server, so they share its core
//     as well as the link. The row's Gbit/s are the writes'.
//   - Allocations are those of both whole processes, divided by the operations. The bound leaves
//     room for the few that belong to no operation.
//
// # Many peers
//
// The fan-in rows are named for peers × messages × size. Four client processes hold a quarter of
// the peers each, and send on every peer from a goroutine of its own. On xfab the server is one
// goroutine that calls Recv. On TCP a reader for each connection tells one goroutine of each
// whole message. The connections are made first, and the clock runs from the signal to send
// until that goroutine has everything. A row that has not finished after 15 s fails.
//
// A queue gives AF_XDP to one process, so each of the five processes has a namespace of its own,
// and a bridge joins them. TCP and udp run in the same layout. All five share the two cores.
//
//	rows                what they show                                                           rounds
//	fan-in/…            the time beside TCP's, and the share of arriving packets that found the  2
//	                    server's socket or ring full. The kernel counts a dropped GSO batch
//	                    once, so read the resent column too
//	fan-in/…-busy       the peers that either end lost while eight busy loops share the cores    1
//	fan-in/…-stopped    the same when the server gets SIGSTOP for 2 s, once it has half of the   1
//	                    messages
//	idle/…-20000        the CPU time of each end of 20,000 idle connections over 5 s, with       1
//	                    MaxPeers and Budget raised
//	lat/…-beside-20000  one more peer's ping-pong beside them, and in lat/…-beside-none without  2
//	                    them
//
// One lost peer in any round misses its target.
//
// # A long path
//
// The long rows cross a round trip of 40 ms, in two rounds of 1 s. Each host's interface is a
// tap, and the comparison's own process relays between the two, 20 ms late. Like a veth, the
// relay keeps a GSO batch whole. xfab's rows keep 8 MiB posted.
//
// # Another revision
//
// "make compare BASE=REVISION" builds that git revision with its own Makefile, once, in
// ~/.cache/xfab/base. Each of xfab's rows that the revision lists then runs on its binaries
// too, its agent included, directly before or after ours. A further table gives each row's
// figure divided by the base's. A range on both sides of 1 means that the run could not tell
// them apart.
package main
