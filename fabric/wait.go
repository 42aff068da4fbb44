package fabric

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/internal/mono"
)

// recentWait is how long after it began a wait still counts as part of an exchange.
const recentWait = time.Millisecond

// waiter is a goroutine that waits for the engine.
type waiter struct {
	driver  *driver
	ready   bool
	pausing bool        // it has released the lock between two rounds
	counted atomic.Bool // it is among the driver's woken
	since   mono.Time
	signal  chan struct{} // has room for the one signal that ends a park
	link    container.Link[waiter]

	op                      engine.Op              // of a blocking call
	queueLink, endpointLink container.Link[waiter] // while it waits on a Queue
}

var waiters = sync.Pool{New: func() any {
	w := &waiter{signal: make(chan struct{}, 1)}
	w.op.Done = func(*engine.Op) { w.wake() }
	return w
}}

func (d *driver) newWaiter() *waiter {
	w := waiters.Get().(*waiter)
	w.driver, w.ready = d, false
	return w
}

func (w *waiter) free() {
	w.driver = nil
	waiters.Put(w)
}

// wake ends w's wait.
func (w *waiter) wake() {
	if w.ready = true; w.link.Linked() || w.pausing {
		w.recall()
	}
}

// recall wakes a waiter that has let go of the lock.
func (w *waiter) recall() {
	if w.link.Linked() {
		w.driver.unpark(w)
	} else if !w.counted.Swap(true) {
		w.driver.woken.Add(1)
		if w.driver.asleep == w {
			w.driver.rouse()
		}
	}
}

func (d *driver) unpark(w *waiter) {
	w.link.Remove()
	w.counted.Store(true)
	d.woken.Add(1)
	w.signal <- struct{}{}
}

// wait returns nil when w is ready, or else the error of ctx. It is called with
// the lock, and releases it meanwhile.
func (d *driver) wait(ctx context.Context, w *waiter) (err error) {
	w.since = d.engine.Now()
	for !w.ready && err == nil {
		// Goroutines that are about to run will come to wait too: the last one polls.
		if d.woken.Load() == 0 && !d.stopped {
			d.poll(ctx, w)
		}
		if !w.ready {
			if err = ctx.Err(); err == nil {
				d.park(ctx, w)
			}
		}
	}
	d.handOver()
	if w.ready {
		return nil
	}
	return err
}

// poll makes w the poller until it is ready, cancelled or displaced, or finds the
// link quiet for Spin.
func (d *driver) poll(ctx context.Context, w *waiter) {
	// A first chunk leaves before the frames that it repeats, and is read before them too.
	if d.copyBulk(w, 1) && d.stopped {
		return
	}
	if d.engine.Queued() {
		d.engine.Flush()
	}
	if w.ready { // so no round follows
		d.unpolled++
		d.checkAlarm()
		return
	}
	if d.spin < 0 {
		d.checkAlarm()
		d.summon()
		return
	}
	d.poller = w
	d.load.restart()
	for first := true; d.poller == w && !w.ready && !d.stopped; first = false {
		d.attend()
		busy, now := d.engine.Poll() // round, written out to keep a message's way one call shallower
		d.finishRound()
		if d.copyBulk(w, copiesPerRound) {
			if busy = true; d.stopped || d.poller != w && d.poller != nil {
				break
			}
		}
		if first {
			d.noteReturn(now)
		}
		if d.lastCall = now; busy || first {
			d.lastBusy = now
		}
		if w.ready || ctx.Err() != nil {
			break
		}
		if now.Sub(d.lastBusy) > d.spin || !d.pause(w, busy, now) {
			d.poller = nil
			d.summon()
			return
		}
		if d.poller == nil { // whoever displaced it has left again
			d.poller = w
		}
	}
	if d.poller == w {
		d.poller = nil
	}
}

// park blocks until w is ready, is asked to poll, or ctx ends.
func (d *driver) park(ctx context.Context, w *waiter) {
	d.parked.Push(&w.link, w)
	d.unlock()
	signalled := true
	if done := ctx.Done(); done == nil {
		<-w.signal
	} else {
		select {
		case <-w.signal:
		case <-done:
			signalled = false
		}
	}
	d.lock()
	if w.link.Linked() {
		w.link.Remove()
		return
	}
	if !signalled {
		<-w.signal
	}
	d.resume(w)
}

// resume notes that w runs again. If it is the last of the woken, it goes on to
// poll or to leave, and either way transmits what the others have queued.
func (d *driver) resume(w *waiter) {
	if w.counted.Load() {
		w.counted.Store(false)
		d.woken.Add(-1)
	}
}

// handOver finds a poller for those who still wait, as a caller leaves.
func (d *driver) handOver() {
	next := d.parked.Last()
	if next == nil || d.poller != nil || d.woken.Load() > 0 || d.stopped {
		return
	}
	switch recent := d.engine.Now().Sub(next.since) < recentWait; {
	case recent && d.spin >= 0:
		d.unpark(next)
	case d.returns < tightLoop:
		d.summon()
	}
	// Otherwise a caller in a tight loop is leaving some that have long waited. It
	// will very likely be back in less time than a hand-off takes.
}

// await is wait for a callback of the engine that no context cancels.
func (d *driver) await(start func(done func(error))) (err error) {
	w := d.newWaiter()
	defer w.free()
	start(func(outcome error) {
		err = outcome
		w.wake()
	})
	_ = d.wait(context.Background(), w) // fails only when its context ends
	return err
}
