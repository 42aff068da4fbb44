//go:build linux

package main

import "slices"

// A target is a ratio of two figures from one group, and its bound. The part of
// its name before the slash is that group: rows that run back to back in every round.
// Of targets that share a name, the report shows the worst.
type target struct {
	name, what string
	// per may be empty, and the target is then the figure itself.
	figure, per term
	bound       bound
}

var (
	rawRoundTrip  = twice(median.of("lat/raw-xdp"))
	libfabricTCP  = median.of("lat/libfabric-tcp", "lat/libfabric-tcp-rdm")
	socketFabrics = []string{"lat/ucx-tcp", "lat/libfabric-tcp", "lat/libfabric-tcp-rdm"}
)

// roundLimits holds the groups that take too long to run in every round.
var roundLimits = map[string]int{
	"stress": 1, "idle-peers": 1,
	"fan-in": 2, "beside-idle": 2, "long": 2, "rails": 2,
	"sweep": 3, "pieces": 3, "bulk-64MiB": 3, "bulk-beside-xdp-64MiB": 3, "secret-64MiB": 3, "busy-2": 3, "busy-8": 3,
	"rpc-1": 3, "rpc-64": 3, "rpc-1000": 3, "grpc": 3, "idle": 3, "shm-idle": 3, "ofi": 3, "provider-bulk": 3, "mpi": 3, "mpi-shm": 3,
}

var targets = slices.Concat([]target{
	{"send/raw", "64 B send latency ÷ raw AF_XDP's", median.of("lat/xdp"), median.of("lat/raw-xdp"), atMost(1.3)},
	{"send/p99", "its p99 ÷ its median", p99.of("lat/xdp"), median.of("lat/xdp"), atMost(2)},
	{"send/p99-raw", "the same for raw AF_XDP", p99.of("lat/raw-xdp"), median.of("lat/raw-xdp"), reported},
	{"send/unpinned", "unpinned, default GOMAXPROCS ÷ pinned", median.of("lat/xdp-unpinned"), median.of("lat/xdp"), atMost(1.25)},
	{"send/one-proc", "unpinned, GOMAXPROCS=1 ÷ pinned", median.of("lat/xdp-one-proc"), median.of("lat/xdp"), atMost(2)},
	{"send/secret", "with a Secret ÷ without", median.of("lat/xdp-secret"), median.of("lat/xdp"), atMost(1.25)},
	{"send/auto", "auto ÷ xdp", median.of("lat/auto"), median.of("lat/xdp"), reported},
	{"send/allocs", "allocations per send", allocations.worstOf("lat/xdp", "lat/auto", "lat/xdp-secret"), term{}, noAllocation},

	{"ring/xdp", "64 B send latency by a ring that XDP feeds ÷ by AF_XDP", median.of("lat/ring"), median.of("lat/xdp"), atMost(1.25)},
	{"ring/tc", "the same by a ring that tc feeds", median.of("lat/ring-tc"), median.of("lat/xdp"), atMost(1.25)},
	{"ring/udp", "that ÷ on udp", median.of("lat/ring-tc"), median.of("lat/udp"), reported},
	{"ring/allocs", "allocations per send", allocations.worstOf("lat/ring", "lat/ring-tc"), term{}, noAllocation},

	{"peers/fastest", "64 B send latency ÷ the faster of UCX and libfabric tcp", median.of("lat/xdp"), median.of(socketFabrics...), atMost(0.5)},
	{"peers/means", "the same, mean ÷ mean", mean.of("lat/xdp"), mean.of(socketFabrics...), reported},
	{"peers/go-tcp", "64 B send latency ÷ Go TCP's", median.of("lat/xdp"), median.of("lat/go-tcp"), reported},
	{"peers/udp", "64 B latency on udp ÷ libfabric tcp's", median.of("lat/udp"), libfabricTCP, atMost(1)},

	{"ofi/rxm", "64 B latency on ofi:tcp;ofi_rxm ÷ fi_pingpong's there, mean ÷ mean", mean.of("lat/ofi-rxm"), mean.of("lat/libfabric-rxm"), atMost(1.3)},

	{"provider/msg", "fi_pingpong -e msg at 64 B, on xfab ÷ on tcp", mean.of("lat/libfabric-xfab"), mean.of("lat/libfabric-tcp"), atMost(0.6)},
	{"provider/rdm", "the same with -e rdm", mean.of("lat/libfabric-xfab-rdm"), mean.of("lat/libfabric-tcp-rdm"), atMost(0.6)},
	{"provider-bulk/msg", "fi_pingpong -e msg at 1 MiB, its bandwidth on xfab ÷ on tcp", rate.of("lat/libfabric-xfab-1MiB"), rate.of("lat/libfabric-tcp-1MiB"), atLeast(0.95)},
	{"provider-bulk/rdm", "the same with -e rdm, both beside the XDP program", rate.of("lat/libfabric-xfab-rdm-1MiB"), rate.of("lat/libfabric-tcp-rdm-1MiB"), atLeast(0.95)},
	{"mpi/pingpong", "Open MPI ping-pong at 64 B, on xfab ÷ on its own TCP", mean.of("lat/mpi-xfab"), mean.of("lat/mpi-tcp"), atMost(0.7)},
	{"mpi-shm/pingpong", "the same within a host, on xfab ÷ on its own shared memory", mean.of("lat/mpi-xfab-shm"), mean.of("lat/mpi-vader"), atMost(1.5)},

	{"rma/write", "64 B write ÷ the raw round trip", median.of("write/xdp"), rawRoundTrip, atMost(1.35)},
	{"rma/read", "64 B read ÷ the raw round trip", median.of("read/xdp"), rawRoundTrip, atMost(1.35)},
	{"rma/atomic", "fetch-add ÷ the raw round trip", median.of("atomic/xdp"), rawRoundTrip, atMost(1.35)},
	{"rma/allocs", "allocations per write, read or fetch-add", allocations.worstOf("write/xdp", "read/xdp", "atomic/xdp"), term{}, noAllocation},

	{"direct/read", "64 B read of a target that never polls ÷ the raw round trip", median.of("read/xdp-asleep"), rawRoundTrip, atMost(1)},
	{"direct/atomic", "such a fetch-add ÷ the raw round trip", median.of("atomic/xdp-asleep"), rawRoundTrip, atMost(1)},
	{"direct/read-ucx", "such a read ÷ UCX tcp's", median.of("read/xdp-asleep"), median.of("read/ucx-tcp"), atMost(0.4)},
	{"direct/atomic-ucx", "such a fetch-add ÷ UCX tcp's", median.of("atomic/xdp-asleep"), median.of("atomic/ucx-tcp"), atMost(0.4)},
	{"direct/cpu", "that target's process, % of a core", serverCPU.worstOf("read/xdp-asleep", "atomic/xdp-asleep"), term{}, atMost(1)},

	{"rate/raw", "64 B messages through a Queue ÷ raw AF_XDP frames", rate.of("rate/xdp"), rate.of("rate/raw-xdp"), atLeast(6)},
	{"rate/ucx", "the same ÷ UCX tcp's messages", rate.of("rate/xdp"), rate.of("rate/ucx-tcp"), reported},
	{"rate/go-tcp", "the same ÷ batched Go TCP", rate.of("rate/xdp"), rate.of("rate/go-tcp"), reported},
	{"rate/udp", "the same on udp ÷ on xdp", rate.of("rate/udp"), rate.of("rate/xdp"), reported},
	{"rate/ring", "the same by a ring ÷ on xdp", rate.of("rate/ring"), rate.of("rate/xdp"), reported},
	{"rate/allocs", "allocations per queued message", allocations.worstOf("rate/xdp", "rate/udp"), term{}, noAllocation},

	{"parallel/one", "requests of 64 goroutines ÷ those of one", rate.of("parallel/xdp"), rate.of("lat/xdp"), atLeast(4)},
	{"parallel/go-tcp", "the same ÷ 64 Go TCP connections", rate.of("parallel/xdp"), rate.of("parallel/go-tcp"), atLeast(1)},

	{"bulk-xdp/write", "1 MiB writes on xdp ÷ raw AF_XDP", bandwidth.of("bulk/xdp-write"), bandwidth.of("bulk/raw-xdp"), atLeast(0.85)},
	{"bulk-xdp/read", "1 MiB reads on xdp ÷ raw AF_XDP", bandwidth.of("bulk/xdp-read"), bandwidth.of("bulk/raw-xdp"), atLeast(0.85)},
	{"bulk-xdp/send", "1 MiB sends on xdp ÷ raw AF_XDP", bandwidth.of("bulk/xdp-send"), bandwidth.of("bulk/raw-xdp"), atLeast(0.85)},

	{"mixed/p99", "64 B send latency beside 16 MiB writes, p99 in µs", p99.of("lat/auto-beside-bulk"), term{}, reported},
	{"mixed/overtake", "p99 of 64 B round trips beside 16 MiB writes ÷ one such write", twice(p99.of("lat/auto-beside-bulk")), median.of("bulk/auto-one-16MiB"), atMost(0.1)},
	{"mixed/unpinned", "the same, unpinned", twice(p99.of("lat/auto-beside-bulk-unpinned")), median.of("bulk/auto-one-16MiB"), atMost(0.1)},

	{"stream/echo", "64 B echo on a net.Conn, on auto ÷ on Go TCP", median.of("lat/stream"), median.of("lat/go-tcp"), atMost(0.5)},
	{"stream/writes", "64 B writes, one by one, on auto ÷ on Go TCP", rate.of("rate/stream"), rate.of("rate/go-tcp-unbatched"), reported},
	{"stream/bulk", "1 MiB writes on a stream ÷ on a net.TCPConn", bandwidth.of("bulk/stream-no-agent"), bandwidth.of("bulk/tcp-conn"), atLeast(0.9)},
	{"stream/32KiB", "32 KiB writes on a stream ÷ on a net.TCPConn", bandwidth.of("bulk/stream-32KiB"), bandwidth.of("bulk/tcp-conn-32KiB"), atLeast(0.9)},

	{"grpc/unary", "a 64 B unary gRPC call on auto ÷ on TCP", median.of("unary/grpc-stream"), median.of("unary/grpc-tcp"), reported},
	{"grpc/unpinned", "the same with both unpinned", median.of("unary/grpc-stream-unpinned"), median.of("unary/grpc-tcp-unpinned"), reported},
	{"grpc/bulk", "a gRPC stream of 1 MiB messages on auto ÷ on TCP", bandwidth.of("bulk/grpc-stream"), bandwidth.of("bulk/grpc-tcp"), reported},

	{"shm-lat/libfabric", "64 B send latency on one host ÷ libfabric shm's, mean ÷ mean", mean.of("lat/shm"), mean.of("lat/libfabric-shm"), atMost(1)},
	{"shm-lat/ucx", "the same ÷ UCX sm's, median ÷ median", median.of("lat/shm"), median.of("lat/ucx-sm"), reported},
	{"shm-lat/raw", "the same ÷ a bare ring's", median.of("lat/shm"), median.of("lat/raw-shm"), reported},
	{"shm-rate/ucx", "64 B messages through a Queue on one host ÷ UCX sm's", rate.of("rate/shm"), rate.of("rate/ucx-sm"), atLeast(1)},
	{"shm-rate/raw", "the same ÷ a bare ring's", rate.of("rate/shm"), rate.of("rate/raw-shm"), reported},
	{"shm-rate/allocs", "allocations per such message", allocations.of("rate/shm"), term{}, noAllocation},
	{"shm-bulk/send", "1 MiB sends on one host ÷ UCX sm's", bandwidth.of("bulk/shm-send"), bandwidth.of("bulk/ucx-sm"), atLeast(1)},
	{"shm-bulk/raw", "the same ÷ a bare ring's", bandwidth.of("bulk/shm-send"), bandwidth.of("bulk/raw-shm"), reported},
	{"shm-bulk/write", "1 MiB writes ÷ those sends", bandwidth.of("bulk/shm-write"), bandwidth.of("bulk/shm-send"), reported},
	{"shm-bulk/read", "1 MiB reads of memory from Alloc ÷ a plain copy", bandwidth.of("bulk/shm-read"), bandwidth.of("bulk/copy"), atLeast(0.9)},
	{"shm-idle/1000", "64 B send latency beside 1,000 idle neighbours ÷ beside none", median.of("lat/shm-beside-1000"), median.of("lat/shm-beside-none"), below(1.33)},

	{"idle/cpu", "an idle, connected endpoint, % of a core", busierCPU.of("idle/xdp"), term{}, atMost(1)},

	{"long/16KiB", "16 KiB messages ÷ 1 MiB ones, across a 40 ms round trip", bandwidth.of("long/udp-16KiB"), bandwidth.of("long/udp-1MiB"), atLeast(0.9)},
	{"long/udp", "those 1 MiB messages on udp ÷ Go TCP's", bandwidth.of("long/udp-1MiB"), bandwidth.of("long/go-tcp"), reported},
	{"long/send", "1 MiB sends ÷ Go TCP's, with 20 ms each way", bandwidth.of("long/send"), bandwidth.of("long/go-tcp"), atLeast(0.9)},
	{"long/write", "1 MiB writes ÷ the same", bandwidth.of("long/write"), bandwidth.of("long/go-tcp"), atLeast(0.9)},
}, bulkTargets(), piecesTargets(), sweepTargets(), manyPeerTargets(), busyTargets(), callTargets())

func manyPeerTargets() (targets []target) {
	for _, b := range manyPeerBackends {
		var all []string
		for _, l := range fanInLoads {
			ours, name := l.rowName(b), "fan-in/"+b+"-"+l.name
			all = append(all, ours)
			targets = append(targets,
				target{name, "time to receive everything ÷ Go TCP's", seconds.of(ours), seconds.of(l.rowName("go-tcp")), atMost(1.5)},
				target{name + "-drops", "% of packets dropped at the receiver", dropped.of(ours), term{}, below(1)},
			)
		}
		idle, beside, alone := "idle/"+b+"-20000", "lat/"+b+"-beside-20000", "lat/"+b+"-beside-none"
		targets = append(targets, []target{
			{"fan-in/" + b + "-lost", "live peers lost in any of these", peersLost.worstOf(all...), term{}, never},
			{"stress/" + b + "-busy", "live peers lost beside eight busy loops", peersLost.of("fan-in/" + b + "-busy"), term{}, never},
			{"stress/" + b + "-stopped", "live peers lost when the server stops for 2 s", peersLost.of("fan-in/" + b + "-stopped"), term{}, never},
			{"idle-peers/" + b + "-server", "20,000 idle peers, % of a core at the server", serverCPU.of(idle), term{}, below(10)},
			{"idle-peers/" + b + "-client", "the same at the client", clientCPU.of(idle), term{}, below(10)},
			{"idle-peers/" + b + "-both", "the same at both together", totalCPU.of(idle), term{}, below(10)},
			{"idle-peers/" + b + "-lost", "those of them that were lost", peersLost.of(idle), term{}, never},
			{"beside-idle/" + b, "64 B send latency beside 20,000 idle peers ÷ beside none", median.of(beside), median.of(alone), below(1.2)},
			{"beside-idle/" + b + "-mean", "the same, mean ÷ mean", mean.of(beside), mean.of(alone), reported},
		}...)
	}
	return targets
}
