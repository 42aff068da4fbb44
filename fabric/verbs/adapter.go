//go:build verbs && linux && cgo

package verbs

import (
	"errors"
	"math"
	"slices"
	"syscall"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/verbs/internal/ibv"
)

// The sizes of the queues, where the device, the budget and the limit on locked memory allow them.
const (
	wantedSendDepth    = 128
	wantedReceiveDepth = 256
	wantedCQDepth      = 16 << 10
	leastReceiveDepth  = 8
	cqEntrySize        = 64 // on most devices
)

// Tests replace these, to behave as other devices' drivers do.
var (
	newQP  = ibv.ID.NewQP
	newSRQ = (*ibv.Domain).NewSRQ
)

// adapter is what the links through one RDMA device share. Only their send
// queues are their own, so memory does not grow with peers times buffers.
type adapter struct {
	device  *device
	context ibv.Context
	name    string
	can     ibv.Attributes
	domain  *ibv.Domain
	cq      *ibv.CQ
	broken  error // why it takes no more links

	links     map[uint32]*link // by the number of their queue pair
	sendDepth int
	inline    int // the most inline bytes to ask for
	receives  receiveQueue
	backlog   []completion // taken from cq, and yet to be dispatched

	// Any request may fail and so complete, and a completion queue that
	// overflows is lost. So outstanding requests never outnumber room.
	outstanding, room int
	small, large      pool
	pins              pinTable

	waiters []*link // links that wait for room, a buffer or lockable memory
	freed   bool    // some of that has come free for them
}

// completion names its link, because a closed link's number may be used again.
type completion struct {
	ibv.Completion
	link *link
}

// withAdapter calls then with the adapter that id's route leads through. On first
// use that is later, since the worker has to register its buffers.
func (d *device) withAdapter(id ibv.ID, then func(*adapter, error)) {
	context, _ := id.Context()
	for _, a := range d.adapters {
		if a.context == context {
			then(a, a.broken)
			return
		}
	}
	if d.opening[context] = append(d.opening[context], then); len(d.opening[context]) > 1 {
		return
	}
	var err error
	a := d.newAdapter(context)
	d.worker.Do(func() { err = a.open() }, func() {
		waiting, err := d.opening[context], d.add(a, err)
		delete(d.opening, context)
		for _, then := range waiting {
			then(a, err)
		}
	})
}

func (d *device) newAdapter(context ibv.Context) *adapter {
	return &adapter{
		device: d, context: context, name: context.Name(), links: map[uint32]*link{}, inline: smallSize,
		pins: pinTable{temporary: map[span]*pin{}},
	}
}

// add takes an adapter into use, or closes it if it has failed to open.
func (d *device) add(a *adapter, err error) error {
	if err == nil {
		err = d.cfg.Poller.Add(a.cq.FD())
	}
	if err != nil {
		a.close()
		return err
	}
	d.adapters = append(d.adapters, a)
	d.publishWorking()
	return nil
}

func (d *device) publishWorking() {
	working := slices.DeleteFunc(slices.Clone(d.adapters), func(a *adapter) bool { return a.broken != nil })
	d.working.Store(&working)
}

// share is one adapter's part of n.
func (d *device) share(n int) int {
	contexts := map[ibv.Context]bool{}
	for _, local := range d.locals {
		contexts[local.context] = true
	}
	return n / len(contexts)
}

// open needs no lock.
func (a *adapter) open() (err error) {
	if a.can, err = a.context.Query(); err != nil {
		return explain("query "+a.name, err)
	}
	if a.can.MaxSRQ < leastReceiveDepth {
		return a.noSRQFault()
	}
	if a.domain, err = a.context.NewDomain(); err != nil {
		return explain("open "+a.name, err)
	}

	// Most lockable memory is left for the application's regions.
	budget, lockable := a.device.share(a.device.cfg.Budget), a.device.share(lockLimit())
	receiveDepth := max(leastReceiveDepth, min(wantedReceiveDepth, a.can.MaxSRQ, min(budget/4, lockable/8)/largeSize))
	cqDepth := min(wantedCQDepth, a.can.MaxCQ, max(4*wantedReceiveDepth, lockable/32/cqEntrySize))
	a.sendDepth = min(wantedSendDepth, a.can.MaxSendQueue)
	a.room = cqDepth - receiveDepth

	if a.cq, err = a.context.NewCQ(cqDepth); err != nil {
		return explain("make a completion queue on "+a.name, err)
	}
	if err = a.receives.open(a, receiveDepth); err != nil {
		return err
	}
	// Only making one tells: irdma reports a depth also on the generations that have none.
	if err = a.receives.start(a.domain); errors.Is(err, syscall.ENOMEM) {
		return explain("make a shared receive queue on "+a.name, err)
	} else if err != nil {
		return a.noSRQFault()
	}
	if a.small, err = a.newPool(smallSize, 128, min(budget, lockable)/8); err != nil {
		return err
	}
	if a.large, err = a.newPool(largeSize, 8, min(budget/2, lockable/4)); err != nil {
		return err
	}
	// Somebody may be asleep already.
	if err = a.cq.Arm(); err != nil {
		return explain("ask "+a.name+" for completion events", err)
	}
	return nil
}

func (a *adapter) noSRQFault() error {
	return transport.Faultf(transport.ErrUnsupported, "%s has no shared receive queue", a.name).Try("use the back end ofi:verbs")
}

// params are the most that this side can offer to a connection.
func (a *adapter) params(exponent uint8) ibv.Params {
	const most = math.MaxUint8 - 1 // librdmacm gives 255 a meaning of its own
	var features byte
	if a.can.Atomics {
		features |= featureAtomics
	}
	return ibv.Params{Served: uint8(min(a.can.MaxServed, most)), Initiated: uint8(min(a.can.MaxInitiated, most)), Private: greeting(features, exponent)}
}

// collect moves one batch of completions to the backlog, and reports whether there was any.
func (a *adapter) collect() bool {
	batch, err := a.cq.Poll()
	if err != nil {
		a.failAll("report completions", err)
	}
	for _, c := range batch {
		a.backlog = append(a.backlog, completion{c, a.links[c.QP]})
	}
	return len(batch) > 0
}

// collectAll ends because nothing is posted meanwhile.
func (a *adapter) collectAll() {
	for more := true; more; {
		more = a.collect()
	}
}

// dispatch raises the events of the backlog, which those may lengthen.
func (a *adapter) dispatch() (busy bool) {
	busy = len(a.backlog) > 0 || a.freed
	for i := 0; i < len(a.backlog); i++ { //nolint:intrange // the length grows
		c := a.backlog[i]
		a.backlog[i].link = nil
		if c.ID&receiveBit != 0 {
			a.received(c)
		} else if c.link != nil && !c.link.closed {
			c.link.completed(c.Completion)
		}
	}
	a.backlog = a.backlog[:0]
	if a.freed {
		waiters := a.waiters
		a.waiters, a.freed = nil, false
		for _, l := range waiters {
			l.waiting = false
			if !l.closed {
				l.writable()
			}
		}
	}
	return busy
}

// awaitShared makes l wait for something that the links share.
func (a *adapter) awaitShared(l *link) {
	if !l.waiting {
		l.waiting = true
		a.waiters = append(a.waiters, l)
	}
}

// wakeWaiters is called when something that the links share has come free.
func (a *adapter) wakeWaiters() { a.freed = len(a.waiters) > 0 }

func (a *adapter) arm() {
	if a.broken != nil {
		return
	}
	if err := a.cq.Arm(); err != nil {
		a.failAll("report completions", err)
	}
}

// failAll gives up a device that was removed or has failed.
func (a *adapter) failAll(action string, err error) {
	if a.broken != nil {
		return
	}
	a.broken = transport.Faultf(transport.ErrUnreachable, "the RDMA device %s can no longer %s (%v)", a.name, action, err).
		Try("see the kernel's log, then open a new endpoint")
	a.device.publishWorking()
	a.device.cfg.Poller.Remove(a.cq.FD())
	for _, l := range a.links {
		l.fail(a.broken)
	}
}

func (a *adapter) close() {
	a.receives.stop()
	_, _, _ = a.receives.memory.Close(), a.small.Close(), a.large.Close() // nothing of these can fail
	if a.cq != nil {
		a.cq.Close()
	}
	if a.domain != nil {
		a.domain.Close()
	}
}
