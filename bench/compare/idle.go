//go:build linux

package main

// The rows with thousands of idle peers: what they cost, and how they slow an active one.

import (
	"context"
	"encoding/binary"
	"errors"
	"time"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/mono"
)

const manyPeers = 20_000

// A message is echoed, and with cpuTag the echo starts with the server's CPU time.
const cpuTag = 1

func besideIdle(name, backend string, idlePeers int, spec bench.Spec, vary ...variation) row {
	return workerRow(row{name: name, attach: backend != "udp"}, task{Worker: "idle-peers", Backend: backend, Spec: spec, IdlePeers: idlePeers}, vary...)
}

func openForMany(o task) (*fabric.Endpoint, error) {
	cfg := o.config()
	cfg.MaxPeers, cfg.Budget = manyPeers+1, 2<<30-1
	return fabric.Open(cfg)
}

func serveEcho(ctx context.Context, o task, ready func()) error {
	ep, err := openForMany(o)
	if err != nil {
		return err
	}
	ready()
	buf := filled(small)
	for {
		msg, err := ep.Recv(ctx, fabric.Match{Ignore: fabric.AnyTag}, buf)
		if err == nil {
			if msg.Tag == cpuTag {
				binary.LittleEndian.PutUint64(buf, uint64(bench.CPUTime()))
			}
			err = msg.From.Send(ctx, 0, buf)
		}
		if errors.Is(err, context.Canceled) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

func driveBesideIdle(ctx context.Context, o task) (result bench.Result, err error) {
	result = bench.Result{Op: bench.Send, Test: o.Spec.Test, Size: small, Backend: o.Backend}
	ep, err := openForMany(o)
	if err != nil {
		return result, err
	}
	peers, err := connectPeers(ctx, ep, o, o.IdlePeers+1)
	if err != nil {
		return result, err
	}
	active, buf := peers[o.IdlePeers], filled(small)
	echo := func(tag uint64) error {
		err := active.Send(ctx, tag, buf)
		if err == nil {
			_, err = ep.Recv(ctx, fabric.Match{From: active}, buf)
		}
		return err
	}
	if o.Spec.Test == bench.Idle {
		err = measureIdle(&result, o.Spec.Duration, func() (time.Duration, error) {
			err := echo(cpuTag)
			return time.Duration(binary.LittleEndian.Uint64(buf)), err
		})
	} else if err = measureEcho(&result, o.Spec.Duration/8, echo); err == nil { // to warm up
		err = measureEcho(&result, o.Spec.Duration, echo)
	}
	result.Path, result.PathDetail = active.Path().Send, active.Path().String()
	result.PeersLost = len(peers) - ep.Stats().Peers
	return result, err
}

func measureIdle(result *bench.Result, duration time.Duration, serverCPU func() (time.Duration, error)) error {
	serverBefore, err := serverCPU()
	if err != nil {
		return err
	}
	start, clientBefore := time.Now(), bench.CPUTime()
	time.Sleep(duration)
	server, err := serverCPU()
	result.Seconds = time.Since(start).Seconds()
	result.ClientCPU = 100 * (bench.CPUTime() - clientBefore).Seconds() / result.Seconds
	result.ServerCPU = 100 * (server - serverBefore).Seconds() / result.Seconds
	return err
}

func measureEcho(result *bench.Result, duration time.Duration, echo func(tag uint64) error) (err error) {
	timings, start := bench.NewTimings(), mono.Now()
	last, ops := start, int64(0)
	for ; last < start.Add(duration) && err == nil; ops++ {
		err = echo(0)
		now := mono.Now()
		timings.Add(now.Sub(last))
		last = now
	}
	result.SetRate(ops, last.Sub(start))
	result.SetLatency(timings, 2)
	return err
}
