package fabric

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/xfab-io/xfab/internal/mono"
)

// A thread that spins beside other work uses up its share of the core, and then
// waits for milliseconds. One that blocks is run as soon as its packet comes.
const (
	// preempted is the least gap between two empty rounds that shows the core was taken.
	preempted = 500 * time.Microsecond
	// maxLost is how much of that stops the spinning. Undisturbed spinning makes up
	// for it at half its length, so that a stray daemon changes nothing.
	maxLost = 20 * time.Millisecond
	// Spinning is tried again after so much waiting, and each failure lengthens that.
	minRespite, maxRespite = 50 * time.Millisecond, 2 * time.Second
	// longestBlock is about one turn of the kernel's scheduler. Each timer that fires
	// sooner gives it another occasion to run something else.
	longestBlock = 4 * time.Millisecond
	// exactBlocks is how many deadlines in a row must prove needless before they are put off.
	exactBlocks = 16
)

// hostLoad decides whether spinning pays, from the time that it has lost to other threads.
type hostLoad struct {
	last mono.Time // of the previous round, if the poller has done nothing else since
	lost time.Duration
	// The poller blocks until it has waited for left, of respite in all.
	respite, left time.Duration
	exact         int         // blocks that will keep their deadline
	blocked       atomic.Bool // since the background goroutine last looked
}

// blockedThreads counts those of all endpoints.
var blockedThreads atomic.Int32

// block holds w's thread in the kernel until traffic comes. To Go's scheduler that is
// much like a spin, so the wake-up takes no hand-off, but the core is free meanwhile.
// It refuses to hold the process's last processor.
func (d *driver) block(w *waiter, now mono.Time) bool {
	defer blockedThreads.Add(-1)
	if int(blockedThreads.Add(1)) >= runtime.GOMAXPROCS(0) {
		return false
	}
	// In an exchange the deadline is a probe's, which a preempted peer would only seem to need.
	l, until := &d.load, now.Add(longestBlock)
	if due := d.engine.Arm(); due <= now || l.exact > 0 {
		until = min(until, due)
	}
	yield := now.Sub(d.lastYield) > beforePreemption
	if yield {
		d.lastYield = now
	}
	l.blocked.Store(true)
	d.asleep, d.sleepUntil, w.pausing = w, until, true
	d.unlock()
	if yield {
		runtime.Gosched()
	}
	d.sleeper.Block(until)
	d.lock()
	if w.pausing = false; d.asleep == w {
		d.asleep = nil
	}
	if l.exact = max(l.exact-1, 0); until > now && mono.Now() >= until {
		l.exact = exactBlocks
	}
	d.resume(w)
	return true
}

// restart says that the time since the last round tells nothing of the host.
func (l *hostLoad) restart() { l.last = 0 }

// slept is restart after a sleep, which counts as one wait however long it was.
func (l *hostLoad) slept() {
	l.restart()
	l.left = max(l.left-whileQuiet, 0)
}

// yielded is restart after other goroutines have run, and other threads for away.
func (l *hostLoad) yielded(away time.Duration) {
	if l.restart(); l.left <= 0 {
		l.account(away)
	}
}

// maySpin takes note of a round, and tells whether the next should follow at once.
func (l *hostLoad) maySpin(busy bool, now mono.Time) bool {
	switch gap := now.Sub(l.last); {
	case l.last == 0:
	case l.left > 0:
		l.left -= gap
	case !busy:
		l.account(gap)
	}
	if l.last = now; busy {
		l.restart() // What it sent in answer took time too.
	}
	return busy || l.left <= 0
}

func (l *hostLoad) account(gap time.Duration) {
	if gap < preempted {
		if l.lost = max(l.lost-gap/2, 0); l.lost == 0 {
			l.respite = 0
		}
		return
	}
	// One long stop, as of the whole process, is no sign of a busy host.
	if l.lost += min(gap, longestBlock); l.lost >= maxLost {
		l.respite = min(max(8*l.respite, minRespite), maxRespite)
		// The next try has half the allowance, as two ends that have blocked tend to share a core at first.
		l.lost, l.left = maxLost/2, l.respite
	}
}
