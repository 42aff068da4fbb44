//go:build linux

package main

import (
	"context"
	"encoding/binary"
	"time"

	"github.com/xfab-io/xfab/bench"
	"github.com/xfab-io/xfab/internal/mono"
)

// The bare link has no protocol: nothing is checked, acknowledged, copied out or
// sent again, and both sides poll without pause. The server counts data packets,
// and returns each ping with that count in it.

// maxPayload is what a UDP packet holds at the standard MTU.
const maxPayload = standardMTU - 20 - 8

// A payload starts with a ping's number, or with 0 if it is data. An answer has the count next.
const countOffset = 8

type bareLink interface {
	// ping sends one small packet.
	ping(number, count uint64) error
	// flood sends one batch of data.
	flood() error
	// poll takes what has arrived. It returns how many data packets there were, and the last ping or nil.
	poll() (data int, ping []byte)
}

func isPing(payload []byte) bool { return binary.LittleEndian.Uint64(payload) != 0 }

func putPing(payload []byte, number, count uint64) {
	binary.LittleEndian.PutUint64(payload, number)
	binary.LittleEndian.PutUint64(payload[countOffset:], count)
}

func payloadSize(o task) int {
	if o.Worker == "raw-shm" {
		return min(o.Spec.Size, maxSlot)
	}
	return min(o.Spec.Size, maxPayload)
}

// bareWorker leaves the link open: it ends with the process.
func bareWorker(open func(context.Context, task) (bareLink, error)) worker {
	return worker{
		serve: func(ctx context.Context, o task, ready func()) error {
			link, err := open(ctx, o)
			if err != nil {
				return err
			}
			ready()
			return serveBare(ctx, link)
		},
		drive: func(ctx context.Context, o task) (bench.Result, error) {
			link, err := open(ctx, o)
			if err != nil {
				return bench.Result{}, err
			}
			d := bareDriver{link: link}
			result := bench.Result{Op: bench.Send, Test: o.Spec.Test, Size: payloadSize(o), Backend: "none", Path: o.Worker}
			if err := d.pass(ctx, &result, o.Spec.Duration/8); err != nil {
				return result, err
			}
			err = d.pass(ctx, &result, o.Spec.Duration)
			return result, err
		},
	}
}

// pollsPerLook is how seldom a poller looks at anything but its link.
const pollsPerLook = 1 << 14

func serveBare(ctx context.Context, link bareLink) error {
	var count uint64
	for polls := 1; polls%pollsPerLook != 0 || ctx.Err() == nil; polls++ {
		data, ping := link.poll()
		if count += uint64(data); ping != nil {
			if err := link.ping(binary.LittleEndian.Uint64(ping), count); err != nil {
				return err
			}
		}
	}
	return nil
}

type bareDriver struct {
	link  bareLink
	pings uint64
}

// exchange returns the server's count. A ping that follows a flood may be dropped, so it is repeated.
func (d *bareDriver) exchange(ctx context.Context) (uint64, error) {
	for d.pings++; ; {
		if err := d.link.ping(d.pings, 0); err != nil {
			return 0, err
		}
		for range pollsPerLook {
			if _, answer := d.link.poll(); answer != nil && binary.LittleEndian.Uint64(answer) == d.pings {
				return binary.LittleEndian.Uint64(answer[countOffset:]), nil
			}
		}
		if err := ctx.Err(); err != nil {
			return 0, err
		}
	}
}

func (d *bareDriver) pass(ctx context.Context, result *bench.Result, duration time.Duration) error {
	timings := bench.NewTimings()
	before, err := d.exchange(ctx)
	if err != nil {
		return err
	}
	start, pings := mono.Now(), d.pings
	for last, deadline := start, start.Add(duration); last < deadline; {
		if result.Test == bench.Latency {
			_, err = d.exchange(ctx)
		} else {
			err = d.link.flood()
		}
		if err != nil {
			return err
		}
		now := mono.Now()
		timings.Add(now.Sub(last))
		last = now
	}
	if result.Test == bench.Latency {
		result.SetRate(int64(d.pings-pings), mono.Now().Sub(start))
		result.SetLatency(timings, 2)
		return nil
	}
	// The clock stops before the last ping, whose loss would otherwise count against the link.
	elapsed := mono.Now().Sub(start)
	after, err := d.exchange(ctx)
	result.SetRate(int64(after-before), elapsed)
	return err
}
