package fabric

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/poller"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
)

// One lock covers the engine, the transport and everything here. One goroutine
// at a time is the poller, which runs rounds of Poll and Flush for everybody:
//
//   - A caller that must wait becomes the poller, displacing any other, so that
//     its answer needs no hand-off (wait.go).
//   - After Spin without traffic it parks, and the background goroutine sleeps in
//     the transport on its behalf (background.go).
//   - On a busy host it blocks in the kernel between rounds, and does not spin (load.go).
//   - A poller that leaves hands over to a parked caller. Otherwise the background
//     goroutine finds the link abandoned when it next looks.

const (
	// quickReturn is the longest absence of a caller that is calling in a tight
	// loop, and tightLoop how many such returns in a row show one.
	quickReturn = 20 * time.Microsecond
	tightLoop   = 8
	// maxUnpolled is how many operations may pass without a round. Callers that
	// never wait must still take in acknowledgements and credit.
	maxUnpolled = 32
	// whileQuiet is how often a goroutine that spins in vain lets others run.
	whileQuiet = 20 * time.Microsecond
	// beforePreemption is the longest between yields. At 10 ms the runtime would preempt
	// the goroutine, which costs a hundred thread switches.
	beforePreemption = 5 * time.Millisecond
)

// driver runs the engine that an endpoint and its services share.
type driver struct {
	mu         sync.Mutex
	contenders atomic.Int32 // goroutines that are blocked on mu

	engine  *engine.Engine
	network transport.Transport
	bulk    transport.Bulk // or nil
	copiers int            // goroutines that copy for it
	sleeper *poller.Set
	logs    *logQueue
	name    string
	spin    time.Duration
	limits  Limits
	addr    string

	poller    *waiter // nil if nobody polls
	parked    container.List[waiter]
	woken     atomic.Int32 // waiters that have been signalled and are yet to run
	lastBusy  mono.Time    // when a round last found traffic
	lastCall  mono.Time    // when a caller last ran a round
	returns   int          // quick returns in a row
	unpolled  int
	lastYield mono.Time
	yielded   bool // at the last chance
	load      hostLoad

	severalProcs bool // at the last yield of a Poll

	background waiter
	attended   atomic.Bool // a caller has polled since the background goroutine last looked
	asleep     *waiter     // who is sleeping on the transports' descriptors, if anyone
	sleepUntil mono.Time
	stopped    bool // the transport is not to be used any more
	exited     chan struct{}
	lastInfo   transport.Info // the transport's, once stopped

	unpublish func()         // hides the endpoint from "xfab status"
	preparing sync.WaitGroup // calls of Register and Alloc, which work without the lock
	regions   map[*openRegion]struct{}
	finished  chan struct{} // closed when the transport is closed and the regions are freed
}

// lock is mu.Lock, but tells a spinning poller to stand back.
func (d *driver) lock() {
	if !d.mu.TryLock() {
		d.contenders.Add(1)
		d.mu.Lock()
		d.contenders.Add(-1)
	}
}

func (d *driver) unlock() { d.mu.Unlock() }

// enter is lock for a call that may start an operation.
func (d *driver) enter() {
	d.lock()
	if d.asleep != nil {
		d.engine.Advance(mono.Now())
	}
}

// leave is unlock for a call that may have queued something.
func (d *driver) leave() {
	switch {
	case d.stopped:
	case d.unpolled >= maxUnpolled && d.woken.Load() == 0:
		d.transmit()
		d.pollOnce()
	case d.engine.Queued():
		d.transmit()
	}
	d.unlock()
}

// leaveEmpty is leave for a call that does not block. If it found nothing its
// caller may well be spinning, so it lets other goroutines run now and then.
func (d *driver) leaveEmpty(empty bool) {
	yield := empty && !d.stopped && (d.pollShouldYield(d.engine.Now()) || d.wanted())
	d.leave()
	if yield {
		runtime.Gosched()
	}
}

// transmit sends what is queued, unless goroutines have just been woken: they are
// likely to send too, and the last of them transmits for all.
func (d *driver) transmit() {
	if d.woken.Load() > 0 || !d.engine.Queued() {
		return
	}
	d.engine.Flush()
	d.checkAlarm()
}

// checkAlarm wakes a sleeper that means to sleep for too long.
func (d *driver) checkAlarm() {
	if d.asleep != nil && d.engine.Due() < d.sleepUntil {
		d.rouse()
	}
}

func (d *driver) rouse() {
	d.asleep = nil
	d.sleeper.Wake()
}

// round polls and transmits once.
func (d *driver) round() (busy bool, now mono.Time) {
	busy, now = d.engine.Poll()
	d.finishRound()
	return busy, now
}

func (d *driver) finishRound() {
	d.engine.Flush()
	d.unpolled = 0
}

// pollOnce is a round by a caller that does not wait. One that does so in a tight
// loop is as good as a poller, and relieves the background goroutine.
func (d *driver) pollOnce() {
	if d.stopped {
		return
	}
	busy, now := d.round()
	if d.copyBulk(nil, copiesPerRound) && !d.stopped {
		d.engine.Flush()
	}
	if busy && d.poller != &d.background {
		d.lastBusy = now
	}
	d.noteReturn(now)
	if d.returns < tightLoop {
		d.checkAlarm()
		return
	}
	if d.poller == &d.background {
		d.poller = nil
	}
	d.attend()
}

// noteReturn keeps count of how promptly callers come back to poll.
func (d *driver) noteReturn(now mono.Time) {
	if now.Sub(d.lastCall) <= quickReturn {
		d.returns = min(d.returns+1, tightLoop)
	} else {
		d.returns = 0
	}
	d.lastCall = now
}

// attend tells the background goroutine that callers are polling.
func (d *driver) attend() {
	if !d.attended.Load() {
		d.attended.Store(true)
	}
	if d.asleep != nil {
		d.rouse()
	}
}

// pause gives up the lock and the processor between two of w's rounds, if another
// goroutine needs either. busy is whether the last round found traffic. It returns
// false if w should stop polling.
func (d *driver) pause(w *waiter, busy bool, now mono.Time) bool {
	// Bounded, since the other goroutine may be stuck behind a busy one.
	const maxYields = 16
	if !d.load.maySpin(busy, now) && !d.wanted() {
		return d.block(w, now)
	}
	yield := d.shouldYield(now)
	if !yield && !d.wanted() {
		return true
	}
	var away time.Duration
	quiet := now.Sub(d.lastBusy) > whileQuiet
	w.pausing = true
	d.unlock()
	if yield {
		runtime.Gosched()
		if quiet {
			before := mono.Now()
			poller.Yield() // The answer may be waiting for this very core.
			away = mono.Now().Sub(before)
		}
	}
	for n := 0; n < maxYields && d.wanted() && !w.counted.Load(); n++ {
		runtime.Gosched()
	}
	d.lock()
	w.pausing = false
	d.resume(w)
	d.load.yielded(away)
	return true
}

// wanted tells whether other goroutines are waiting to use the driver.
func (d *driver) wanted() bool { return d.contenders.Load()+d.woken.Load() > 0 }

// shouldYield decides when a spinning goroutine lets others run, which it cannot
// see. A yield may wake a thread and so cost microseconds. It is therefore rare
// while traffic flows, unless the last one showed that somebody was waiting.
func (d *driver) shouldYield(now mono.Time) bool {
	const (
		whileBusy = 2 * time.Millisecond
		// emptyYield is the longest that a yield to nobody and a round take.
		emptyYield = 1500 * time.Nanosecond
	)
	since := now.Sub(d.lastYield)
	// With several processors a slow yield proves nothing, and the others are free.
	crowded := d.yielded && since > emptyYield && runtime.GOMAXPROCS(0) == 1
	d.yielded = crowded || since > whileBusy || since > whileQuiet && now.Sub(d.lastBusy) > whileQuiet
	if d.yielded {
		d.lastYield = now
	}
	return d.yielded
}

// pollShouldYield is shouldYield for a caller that may come from C. Such a one is
// locked to its thread and pays several thread switches for a yield, so it yields
// rarely if others have another processor.
func (d *driver) pollShouldYield(now mono.Time) bool {
	if d.severalProcs && now.Sub(d.lastYield) < beforePreemption || !d.shouldYield(now) {
		return false
	}
	d.severalProcs = runtime.GOMAXPROCS(0) > 1
	return true
}
