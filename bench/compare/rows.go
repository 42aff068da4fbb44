//go:build linux

package main

import (
	"fmt"
	"slices"
	"time"

	"github.com/xfab-io/xfab/bench"
)

// A row is one implementation doing one kind of work.
type row struct {
	// name is "work/implementation".
	name string
	// run measures the row once.
	run func(*trial) (bench.Result, error)
	// headline is the figure that stands for the row.
	headline metric
	// needs maps each outside program that run starts to the Debian package that gives it.
	needs map[string]string
	// binary is the project's binary that run starts, and worker its worker if that is this program.
	binary, worker string
	// ours is whether the row measures xfab. hasBase is whether the base revision
	// can run it too, and base whether this is that run.
	ours, hasBase, base bool
	topology            topology
	// attach has "xfab up" run on every host. Otherwise no program is attached.
	attach bool
	// upFlags are given to it.
	upFlags string
	// unpinned lets both sides use every core.
	unpinned bool
	// duration replaces the -duration, and share, if not zero, scales it.
	duration time.Duration
	share    float64
	// notInSmoke leaves the row out of a smoke run, as it differs from another only in size.
	notInSmoke bool
}

const (
	small = 64
	large = 1 << 20
	huge  = 16 << 20
	// copySize is that of io.Copy's writes.
	copySize = 32 << 10
	// window is that of xfab bench for small operations, given to every implementation that has one.
	window = 256
)

func latency(op bench.Op, size int) bench.Spec {
	return bench.Spec{Op: op, Test: bench.Latency, Size: size}
}

func stream(op bench.Op, size int) bench.Spec {
	return bench.Spec{Op: op, Test: bench.Bandwidth, Size: size}
}

var (
	pingPong = latency(bench.Send, small)
	parallel = bench.Spec{Op: bench.Send, Test: bench.Latency, Size: small, Parallel: 64}
	idle     = bench.Spec{Op: bench.Send, Test: bench.Idle}
	messages = bench.Spec{Op: bench.Send, Test: bench.Rate, Size: small, Window: window}
)

var rows = slices.Concat([]row{
	bare("lat/raw-xdp", "raw-xdp", pingPong),
	xfab("lat/xdp", "xdp", pingPong),
	xfab("lat/auto", "auto", pingPong),
	xfab("lat/ring", "auto", pingPong, asMember),
	xfab("lat/ring-tc", "auto", pingPong, asMember, byTC),
	xfab("lat/udp", "udp", pingPong),
	xfab("lat/xdp-secret", "xdp", pingPong, withSecret),
	xfab("lat/xdp-unpinned", "xdp", pingPong, unpinned),
	xfab("lat/xdp-one-proc", "xdp", pingPong, unpinned, oneProc),
	xfab("lat/auto-beside-bulk", "auto", pingPong, besideBulk, lasting(300*time.Millisecond)),
	xfab("lat/auto-beside-bulk-unpinned", "auto", pingPong, besideBulk, unpinned, lasting(300*time.Millisecond)),
	goTCP("lat/go-tcp", pingPong),
	ucx("lat/ucx-tcp", "tag_lat", pingPong),
	fiPingpong("lat/libfabric-tcp", "tcp", "msg", small),
	fiPingpong("lat/libfabric-tcp-rdm", "tcp", "rdm", small),
	fiPingpong("lat/libfabric-rxm", "tcp;ofi_rxm", "rdm", small),
	xfabCommand("lat/ofi-rxm", "ofi:tcp;ofi_rxm", small),
	fiPingpongXfab("lat/libfabric-xfab", "msg", small),
	fiPingpongXfab("lat/libfabric-xfab-rdm", "rdm", small),
	fiPingpong("lat/libfabric-tcp-1MiB", "tcp", "msg", large),
	withoutAgent(fiPingpongXfab("lat/libfabric-xfab-1MiB", "msg", large)),
	besideXDP(fiPingpong("lat/libfabric-tcp-rdm-1MiB", "tcp", "rdm", large)),
	fiPingpongXfab("lat/libfabric-xfab-rdm-1MiB", "rdm", large),
	mpiTCP("lat/mpi-tcp"),
	mpiXfab("lat/mpi-xfab"),
	mpiSharedMemory("lat/mpi-vader"),
	sharingMemory(mpiXfab("lat/mpi-xfab-shm")),

	// The target's process answers for registered memory; the XDP program may for the rest.
	xfab("write/xdp", "xdp", latency(bench.Write, small), registered),
	xfab("read/xdp", "xdp", latency(bench.Read, small), registered),
	xfab("read/xdp-asleep", "xdp", latency(bench.Read, small), serverAsleep),
	ucx("read/ucx-tcp", "ucp_get", latency(bench.Read, small)),
	xfab("atomic/xdp", "xdp", latency(bench.Atomic, 8), registered),
	xfab("atomic/xdp-asleep", "xdp", latency(bench.Atomic, 8), serverAsleep),
	ucx("atomic/ucx-tcp", "ucp_fadd", latency(bench.Atomic, 8)),

	xfab("parallel/xdp", "xdp", parallel),
	goTCP("parallel/go-tcp", parallel),

	bare("rate/raw-xdp", "raw-xdp", messages),
	xfab("rate/xdp", "xdp", messages),
	xfab("rate/ring", "auto", messages, asMember),
	xfab("rate/udp", "udp", messages),
	goTCP("rate/go-tcp", messages),
	ucx("rate/ucx-tcp", "tag_bw", messages),

	bare("bulk/raw-xdp", "raw-xdp", stream(bench.Send, large)),
	xfab("bulk/xdp-write", "xdp", stream(bench.Write, large), registered),
	xfab("bulk/xdp-read", "xdp", stream(bench.Read, large), registered),
	xfab("bulk/xdp-send", "xdp", stream(bench.Send, large)),
	xfab("bulk/auto-one-16MiB", "auto", latency(bench.Write, huge), registered),

	onStream("lat/stream", "auto", pingPong),
	onStream("rate/stream", "auto", messages),
	onTCP("rate/go-tcp-unbatched", messages),
	onStream("bulk/stream-no-agent", "auto", stream(bench.Send, large), noAgent),
	onTCP("bulk/tcp-conn", stream(bench.Send, large)),
	onStream("bulk/stream-32KiB", "auto", stream(bench.Send, copySize), noAgent),
	onTCP("bulk/tcp-conn-32KiB", stream(bench.Send, copySize)),
	grpc("unary/grpc-stream", "auto", pingPong),
	grpc("unary/grpc-tcp", "tcp", pingPong),
	grpc("unary/grpc-stream-unpinned", "auto", pingPong, unpinned),
	grpc("unary/grpc-tcp-unpinned", "tcp", pingPong, unpinned),
	grpc("bulk/grpc-stream", "auto", stream(bench.Send, large)),
	grpc("bulk/grpc-tcp", "tcp", stream(bench.Send, large)),

	xfab("idle/xdp", "xdp", idle, lasting(time.Second)),

	xfab("long/udp-16KiB", "udp", bench.Spec{Op: bench.Send, Test: bench.Bandwidth, Size: 16 << 10, Window: 512}, longPath),
	xfab("long/udp-1MiB", "udp", stream(bench.Send, large), longPath),
	xfab("long/send", "auto", stream(bench.Send, large), noAgent, longPath),
	xfab("long/write", "auto", stream(bench.Write, large), noAgent, longPath, registered),
	goTCP("long/go-tcp", stream(bench.Send, large), longPath),

	xfab("lat/shm", "auto", pingPong, onOneHost),
	bare("lat/raw-shm", "raw-shm", pingPong, onOneHost),
	sharingMemory(ucx("lat/ucx-sm", "tag_lat", pingPong)),
	sharingMemory(fiPingpong("lat/libfabric-shm", "shm", "rdm", small)),
	xfab("rate/shm", "auto", messages, onOneHost),
	bare("rate/raw-shm", "raw-shm", messages, onOneHost),
	sharingMemory(ucx("rate/ucx-sm", "tag_bw", messages)),
	xfab("bulk/shm-send", "auto", stream(bench.Send, large), onOneHost),
	xfab("bulk/shm-write", "auto", stream(bench.Write, large), onOneHost),
	xfab("bulk/shm-read", "auto", stream(bench.Read, large), onOneHost),
	bare("bulk/raw-shm", "raw-shm", stream(bench.Send, large), onOneHost),
	bare("bulk/copy", "copy", stream(bench.Read, large), onOneHost),
	sharingMemory(ucx("bulk/ucx-sm", "tag_bw", stream(bench.Send, large))),
	besideIdle("lat/shm-beside-1000", "auto", 1000, pingPong, onOneHost),
	besideIdle("lat/shm-beside-none", "auto", 0, pingPong, onOneHost),
}, bulkRows(), piecesRows(), sweepRows(), manyPeerRows(), busyRows(), callRows())

// manyPeerBackends run each of the rows with many peers.
var manyPeerBackends = []string{"udp", "xdp"}

type namedLoad struct {
	name string
	fanInLoad
}

var (
	fanInLoads = []namedLoad{
		{"4000x4x16KiB", fanInLoad{Peers: 4000, Messages: 4, Size: 16 << 10}},
		{"1000x16x16KiB", fanInLoad{Peers: 1000, Messages: 16, Size: 16 << 10}},
		{"4000x100kB", fanInLoad{Peers: 4000, Messages: 1, Size: 100_000}},
		{"4000x4x64B", fanInLoad{Peers: 4000, Messages: 4, Size: small}},
	}
	stressLoads = []namedLoad{
		{"busy", fanInLoad{Peers: 4000, Messages: 4, Size: 16 << 10, BusyLoops: 8}},
		{"stopped", fanInLoad{Peers: 4000, Messages: 4, Size: 16 << 10, Pause: 2 * time.Second}},
	}
)

func (l namedLoad) rowName(implementation string) string {
	return "fan-in/" + implementation + "-" + l.name
}

func manyPeerRows() (rows []row) {
	for _, l := range fanInLoads {
		rows = append(rows, fanIn(l.rowName("go-tcp"), "tcp", l.fanInLoad))
		for _, backend := range manyPeerBackends {
			rows = append(rows, fanIn(l.rowName(backend), backend, l.fanInLoad))
		}
	}
	for _, backend := range manyPeerBackends {
		for _, l := range stressLoads {
			rows = append(rows, fanIn(l.rowName(backend), backend, l.fanInLoad))
		}
		rows = append(rows,
			// Within PeerTimeout every peer must have sent a keepalive.
			besideIdle("idle/"+backend+"-20000", backend, manyPeers, idle, lasting(5*time.Second)),
			besideIdle("lat/"+backend+"-beside-20000", backend, manyPeers, pingPong, lasting(time.Second)),
			besideIdle("lat/"+backend+"-beside-none", backend, 0, pingPong),
		)
	}
	return rows
}

// A variation changes a row that runs a worker.
type variation func(*row, *task)

func withSecret(_ *row, o *task)   { o.Secret = "a secret for the comparison only" }
func registered(_ *row, o *task)   { o.Spec.Register = true }
func serverAsleep(_ *row, o *task) { o.ServerSpin = -1 }
func oneProc(_ *row, o *task)      { o.Procs = 1 }
func besideBulk(_ *row, o *task)   { o.Worker = "xfab-beside-bulk" }
func unpinned(r *row, _ *task)     { r.unpinned = true }

// member is a user and group without privileges, which "xfab up --group" gives rings.
const member = 61016

func asMember(r *row, o *task) {
	r.upFlags, o.User = fmt.Sprint(r.upFlags, " --group=", member), member
}
func byTC(r *row, _ *task) { r.upFlags += " --mode=tc" }

func noAgent(r *row, o *task) { r.attach, o.NoAgent = false, true }

// besideXDP runs another program's row after "xfab up".
func besideXDP(r row) row {
	r.attach = true
	return r
}

func besideTC(r row) row {
	byTC(&r, nil)
	return besideXDP(r)
}

func longPath(r *row, _ *task) { r.topology, r.unpinned, r.duration = delayed, true, time.Second }

func onOneHost(r *row, _ *task) { r.topology, r.attach = oneHost, false }

// sharingMemory is onOneHost for a row that runs another program.
func sharingMemory(r row) row {
	onOneHost(&r, nil)
	return r
}

func lasting(d time.Duration) variation { return func(r *row, _ *task) { r.duration = d } }

// xfab runs the engine of "xfab bench".
func xfab(name, backend string, spec bench.Spec, vary ...variation) row {
	return workerRow(row{name: name, attach: backend != "udp"}, task{Worker: "xfab", Backend: backend, Spec: spec}, vary...)
}

// goTCP runs its baseline.
func goTCP(name string, spec bench.Spec, vary ...variation) row {
	spec.TCP = true
	return xfab(name, "udp", spec, vary...)
}

// bare runs a link with no protocol on it.
func bare(name, worker string, spec bench.Spec, vary ...variation) row {
	return workerRow(row{name: name}, task{Worker: worker, Spec: spec}, vary...)
}

func workerRow(r row, o task, vary ...variation) row {
	for _, v := range vary {
		v(&r, &o)
	}
	r.binary, r.worker, r.headline, r.ours = "compare", o.Worker, headlineOf(o.Spec), o.Backend != "" && !o.Spec.TCP
	r.run = func(m *trial) (bench.Result, error) { return m.runWorkers(o) }
	return r
}
