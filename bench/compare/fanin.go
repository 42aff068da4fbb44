//go:build linux

package main

// Fan-in: the peers of a few client processes all send to one receiving goroutine.
// This file runs the processes, and fanin_worker.go is what they do.

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/internal/lab"
)

const fanInClients = 4

// A fanInLoad is what each of so many peers sends, and what disturbs them.
type fanInLoad struct {
	Peers, Messages, Size int
	// BusyLoops is how many processes compete for the cores.
	BusyLoops int
	// Pause is how long the server is stopped once it has half of the messages.
	Pause time.Duration
}

// A fanInReport is one process's account of the run.
type fanInReport struct {
	// End is when the server had everything.
	End      time.Time
	Messages int64
	Lost     int
	// The packets are those that the server received, or that a client sent.
	XDP, Kernel, Dropped, Retransmits uint64
}

// fanIn makes a row for a back end, or for "tcp".
func fanIn(name, backend string, load fanInLoad) row {
	return row{
		name: name, worker: "fan-in", binary: "compare", ours: backend != "tcp", attach: backend == "xdp",
		topology: bridged, headline: seconds,
		run: func(m *trial) (bench.Result, error) { return m.runFanIn(backend, load) },
	}
}

func (m *trial) runFanIn(backend string, load fanInLoad) (bench.Result, error) {
	result := bench.Result{Op: bench.Send, Test: bench.Bandwidth, Size: load.Size, Backend: backend, Path: backend}
	load.Peers, load.Pause = scaled(m.options, load.Peers), scaled(m.options, load.Pause)
	o := task{Worker: m.row.worker, Backend: backend, FanIn: load, Server: netip.AddrPortFrom(m.server.IPv4, uint16(m.port))}
	server, _, err := m.startWorker(m.server, o)
	if err != nil {
		return result, err
	}
	var clients []*lab.Job
	for i, host := range m.network.Hosts[1:] {
		client, _, err := m.startWorker(side{Host: host, name: fmt.Sprint("client", i)}, o)
		if err != nil {
			return result, err
		}
		clients = append(clients, client)
	}
	if _, err := server.Line(m.ctx); err != nil { // it has accepted them all
		return result, fmt.Errorf("the server: %w", err)
	}
	for range load.BusyLoops {
		if _, err := m.start(m.server, nil, "sh", "-c", "while :; do :; done"); err != nil {
			return result, err
		}
	}

	start := time.Now()
	for _, client := range clients {
		if err := client.Signal(proceed); err != nil {
			return result, err
		}
	}
	if load.Pause > 0 {
		if err := resumeAfter(m.ctx, server, load.Pause); err != nil {
			return result, err
		}
	}
	received, err := readReport(m.ctx, server)
	if err != nil {
		return result, fmt.Errorf("the server: %w", err)
	}
	result.SetRate(received.Messages, received.End.Sub(start))
	result.DroppedPercent = 100 * float64(received.Dropped) / float64(max(received.XDP+received.Kernel+received.Dropped, 1))
	result.Retransmits = received.Retransmits
	for _, client := range clients {
		if err := client.Signal(proceed); err != nil {
			return result, err
		}
		sent, err := readReport(m.ctx, client)
		if err != nil {
			return result, fmt.Errorf("a client: %w", err)
		}
		result.PeersLost += sent.Lost
		result.Retransmits += sent.Retransmits
		result.PacketsXDP, result.PacketsKernel = result.PacketsXDP+sent.XDP, result.PacketsKernel+sent.Kernel
	}
	result.PeersLost = max(result.PeersLost, received.Lost) // either end may have noticed first
	m.finishProfiles()
	// A disturbed flow may rightly fall back to the kernel.
	undisturbed := load.BusyLoops == 0 && load.Pause == 0
	if least := load.Peers * max(load.Messages*load.Size/standardMTU, 1); backend == "xdp" && undisturbed && result.PacketsXDP < uint64(least) {
		return result, fmt.Errorf("%d packets went by AF_XDP, and the messages take %d", result.PacketsXDP, least)
	}
	return result, nil
}

func readReport(ctx context.Context, job *lab.Job) (r fanInReport, err error) {
	line, err := job.Line(ctx)
	if err == nil {
		err = json.Unmarshal([]byte(line), &r)
	}
	return r, err
}

// resumeAfter waits for a job to stop itself, and continues it after a pause.
func resumeAfter(ctx context.Context, job *lab.Job, pause time.Duration) error {
	err := await(ctx, "the server to have half of the messages", func() (bool, error) {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", job.Pid()))
		if err != nil {
			return false, fmt.Errorf("the server has ended: %s", job.LastError())
		}
		return strings.Contains(string(status), "\nState:\tT"), nil
	})
	if err != nil {
		return err
	}
	time.Sleep(pause)
	return job.Signal(syscall.SIGCONT)
}
