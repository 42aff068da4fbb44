package fabric

import (
	"math"
	"runtime"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

// Bulk over TCP is copied, checked and encrypted without the lock. While one peer has the
// endpoint to itself the poller does that between its rounds, which spares a hand-off.
// Otherwise, and for further connections, goroutines do it, so that no peer waits behind another's copy.
// With a single processor that would gain nothing, and the poller does short copies instead.

const (
	// copiesPerRound allows for a first copy that brings no more than a header.
	copiesPerRound = 2
	shortCopy      = 64 << 10
)

// copyBulk has w, which may be nil, do copies, and reports whether it has done any. It releases the lock meanwhile.
func (d *driver) copyBulk(w *waiter, most int) (copied bool) {
	return d.bulk != nil && d.bulk.Copies() > 0 && d.startCopies(w, most)
}

func (d *driver) startCopies(w *waiter, most int) (copied bool) {
	size := math.MaxInt
	if d.engine.Shared() {
		if spare := runtime.GOMAXPROCS(0) - 1; spare > 0 {
			d.addCopiers(spare)
			return false
		}
		most, size = 1, shortCopy
	}
	for turn := 0; turn < most && !d.stopped && (w == nil || !w.ready); turn++ {
		c := d.bulk.NextCopy(size)
		if c == nil {
			break
		}
		if copied = true; d.bulk.Copies() > 0 {
			d.addCopiers(runtime.GOMAXPROCS(0)/2 - 1)
		}
		d.runCopy(c)
	}
	return copied
}

func (d *driver) runCopy(c transport.Copy) {
	d.unlock()
	c.Run()
	d.lock()
	if !d.stopped {
		c.Finish()
	}
}

// addCopiers starts a goroutine for each copy that waits, until there are limit.
func (d *driver) addCopiers(limit int) {
	for waiting := d.bulk.Copies(); waiting > 0 && d.copiers < limit; waiting-- {
		d.copiers++
		go d.copier()
	}
}

// copier copies until nothing waits.
func (d *driver) copier() {
	for {
		d.lock()
		var c transport.Copy
		if !d.stopped {
			c = d.bulk.NextCopy(math.MaxInt)
		}
		if c == nil {
			if d.copiers--; !d.stopped {
				d.checkAlarm() // A copy sets the timer that finds a stall.
			}
			d.leave()
			return
		}
		d.runCopy(c)
		d.leave()
	}
}
