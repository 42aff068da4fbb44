//go:build verbs && linux && cgo

package verbs

import (
	"net/netip"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/rdma"
	"github.com/xfab-io/xfab/fabric/verbs/internal/ibv"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

const (
	// eventInterval is how often Poll looks for the connection manager's events.
	// That takes a system call, which looking for completions does not.
	eventInterval = 100 * time.Microsecond
	// eventBatch bounds the events of one Poll, since each may take a millisecond.
	eventBatch = 8
	// atOnce is a time that has passed.
	atOnce mono.Time = 1

	everyRight = region.Read | region.Write | region.Atomic
)

// device is the rdma.Device: one port, and every RDMA device that its links use.
type device struct {
	cfg      transport.Config
	incoming func(rdma.Link) rdma.LinkEvents
	addr     netip.AddrPort
	locals   []localAddress
	worker   *rdma.Worker
	tos      int // or -1 for the host's default

	events    *ibv.Channel
	eventPoll [1]unix.PollFd
	eventsDue mono.Time
	listener  ibv.ID

	probeListener ibv.ID
	probes        map[ibv.ID]*link // a few for each silent link

	adapters []*adapter                              // the first is the one behind addr
	working  atomic.Pointer[[]*adapter]              // those that have not failed, for Pin
	opening  map[ibv.Context][]func(*adapter, error) // who waits for an adapter
	links    map[ibv.ID]*link
	unsent   []*link // links with work for Flush
	failing  []*link // links whose Failed is yet to be raised
}

func (d *device) Addr() netip.AddrPort { return d.addr }

func (d *device) Info() transport.Info {
	info := transport.Info{CoherentAtomics: true}
	for _, a := range d.adapters {
		info.CoherentAtomics = info.CoherentAtomics && a.can.CoherentAtomics
		info.Buffered += a.receives.memory.Size + a.small.Size + a.large.Size
	}
	return info
}

func (d *device) Limits() rdma.Limits {
	limits := rdma.Limits{MaxTransfer: 1 << 20, Window: 8 << 20, Offloaded: everyRight}
	const softRoCE = 0xffffff // its vendor number
	if d.adapters[0].can.Vendor == softRoCE {
		// A hundred times slower than hardware, and far slower still in an emulator.
		limits.MaxTransfer, limits.Window = 256<<10, 512<<10
	}
	return limits
}

func (d *device) Poll(now mono.Time) (busy bool) {
	for _, a := range d.adapters {
		a.collect()
		busy = a.dispatch() || busy
	}
	if now >= d.eventsDue {
		d.eventsDue = now.Add(eventInterval)
		busy = d.pollEvents() || busy
	}
	for len(d.failing) > 0 {
		l := d.failing[0]
		d.failing[0], d.failing = nil, d.failing[1:]
		l.reportFailure()
		busy = true
	}
	return busy
}

func (d *device) pollEvents() (busy bool) {
	if n, _ := unix.Ppoll(d.eventPoll[:], &unix.Timespec{}, nil); n <= 0 {
		return false
	}
	for range eventBatch {
		event, ok := d.events.Next()
		if !ok {
			break
		}
		d.handle(event)
	}
	return true
}

func (d *device) Flush() {
	for i, l := range d.unsent {
		d.unsent[i], l.listed = nil, false
		l.transmit()
	}
	d.unsent = d.unsent[:0]
	for _, a := range d.adapters {
		if err := a.receives.refill(); err != nil {
			a.failAll("take receive buffers", err)
		}
	}
}

func (d *device) Arm() mono.Time {
	for _, a := range d.adapters {
		a.arm()
		// What came before the arming raises no event.
		a.collect()
	}
	return d.Due()
}

func (d *device) Due() mono.Time {
	if len(d.failing) > 0 || len(d.unsent) > 0 {
		return atOnce
	}
	for _, a := range d.adapters {
		if len(a.backlog) > 0 || a.freed {
			return atOnce
		}
	}
	return mono.Never
}

func (d *device) Close() error {
	for _, id := range []ibv.ID{d.listener, d.probeListener} {
		if id != (ibv.ID{}) {
			id.Close()
		}
	}
	for _, a := range d.adapters {
		a.close()
	}
	d.events.Close()
	d.adapters, d.unsent, d.failing = nil, nil, nil
	return nil
}
