//go:build linux

package main

// The rows of calls: package rpc, and what a Go programmer would otherwise use.

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/rpc"
	"github.com/xfab-io/xfab/internal/mono"
)

var callerCounts = []int{1, 64, 1000}

func callers(n int) bench.Spec {
	return bench.Spec{Op: bench.Send, Test: bench.Latency, Size: small, Parallel: n}
}

func onRPC(name, backend string, spec bench.Spec, vary ...variation) row {
	return workerRow(row{name: name, attach: backend != "udp"}, task{Worker: "rpc", Backend: backend, Spec: spec}, vary...)
}

func callRows() (rows []row) {
	for _, n := range callerCounts {
		name, spec := func(what string) string { return fmt.Sprintf("calls/%s-%d", what, n) }, callers(n)
		rows = append(rows,
			onRPC(name("rpc"), "auto", spec),
			onRPC(name("rpc-udp"), "udp", spec),
			onRPC(name("rpc-unpinned"), "auto", spec, unpinned),
			bare(name("tcp-loop"), "tcp-loop", spec),
			bare(name("tcp-loop-unpinned"), "tcp-loop", spec, unpinned),
			bare(name("tcp-shared"), "tcp-shared", spec),
			grpc(name("grpc"), "tcp", spec),
			grpc(name("grpc-unpinned"), "tcp", spec, unpinned),
		)
	}
	return rows
}

func callTargets() (targets []target) {
	for _, n := range callerCounts {
		row := func(what string) string { return fmt.Sprintf("calls/%s-%d", what, n) }
		name, peers := fmt.Sprintf("rpc-%d/", n), []string{row("tcp-loop"), row("tcp-loop-unpinned"), row("grpc"), row("grpc-unpinned")}
		what := fmt.Sprintf("64 B calls, %d at a time, ÷ the fastest of gRPC and a TCP request loop, pinned or not", n)
		targets = append(targets, []target{
			{name + "rate", what, rate.of(row("rpc")), rate.of(peers...), atLeast(2)},
			{name + "p99", "their p99 ÷ the lowest of those", p99.of(row("rpc")), p99.of(peers...), below(1)},
			{name + "udp", "the calls on udp ÷ the fastest of those", rate.of(row("rpc-udp")), rate.of(peers...), reported},
			{name + "unpinned", "the calls unpinned ÷ the same", rate.of(row("rpc-unpinned")), rate.of(peers...), atLeast(2)},
			{name + "shared", "the calls ÷ those batched on one TCP connection", rate.of(row("rpc")), rate.of(row("tcp-shared")), reported},
		}...)
	}
	return targets
}

// A caller makes one call at a time, and returns the reply in buf.
type caller func(request, buf []byte) ([]byte, error)

// measureCalls runs the callers at once. It counts the calls that end after the warm-up and
// in time, and gives their whole round trips.
func measureCalls(o task, callers []caller) (bench.Result, error) {
	result := bench.Result{Op: bench.Send, Test: bench.Latency, Size: o.Spec.Size, Parallel: len(callers), Backend: o.Backend, Path: "tcp"}
	var mu sync.Mutex
	var failure error
	var ops int64
	var group sync.WaitGroup
	timings, start := bench.NewTimings(), mono.Now().Add(o.Spec.Duration/4)
	end := start.Add(o.Spec.Duration)
	for _, call := range callers {
		group.Go(func() {
			request, buf, times := filled(o.Spec.Size), filled(o.Spec.Size), make([]time.Duration, 0, 16)
			var err error
			for last, first := mono.Now(), true; last < end && err == nil; {
				if buf, err = call(request, buf[:0]); err == nil && string(buf) != string(request) {
					err = errors.New("the reply is not the request")
				}
				now := mono.Now()
				if now > start && (now < end || first) { // so that a starved caller shows
					times, first = append(times, now.Sub(last)), false
				}
				if last = now; len(times) == cap(times) || last >= end || err != nil {
					mu.Lock()
					for _, d := range times {
						timings.Add(d)
					}
					ops, times, failure = ops+int64(len(times)), times[:0], cmp.Or(failure, err)
					mu.Unlock()
				}
			}
		})
	}
	group.Wait()
	result.SetRate(ops, o.Spec.Duration)
	result.SetLatency(timings, 1)
	return result, failure
}

func serveRPC(ctx context.Context, o task, ready func()) error {
	ep, err := fabric.Open(o.config())
	if err != nil {
		return err
	}
	server, err := rpc.NewServer(ep, "calls")
	if err != nil {
		return err
	}
	server.Handle("echo", func(_ context.Context, _ *fabric.Peer, request, reply []byte) ([]byte, error) {
		return append(reply, request...), nil
	})
	server.Handle("path", func(_ context.Context, from *fabric.Peer, _, reply []byte) ([]byte, error) {
		return append(reply, from.Path().String()...), nil
	})
	ready()
	if err := server.Serve(ctx); ctx.Err() == nil {
		return err
	}
	return nil
}

func driveRPC(ctx context.Context, o task) (result bench.Result, err error) {
	ep, err := fabric.Open(o.config())
	if err != nil {
		return result, err
	}
	client := rpc.NewClient(ep, o.Server.String(), "calls")
	var path []byte
	findPath := func() (bool, error) {
		path, err = client.Call(ctx, "path", nil, nil)
		return o.Backend == "udp" || bytes.HasPrefix(path, []byte(o.fastPath())), err
	}
	if err := await(ctx, "the fast path", findPath); err != nil {
		return result, err
	}
	result, err = measureCalls(o, slices.Repeat([]caller{func(request, buf []byte) ([]byte, error) {
		return client.Call(ctx, "echo", request, buf)
	}}, max(o.Spec.Parallel, 1)))
	if err == nil {
		_, err = findPath()
	}
	result.PathDetail = string(path)
	result.Path, _, _ = strings.Cut(result.PathDetail, " ")
	return result, err
}
