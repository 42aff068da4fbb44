package fabric

import (
	"runtime"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

// Bulk over TCP is copied, checked and encrypted without the lock. While one peer has the
// endpoint to itself the poller does that between its rounds, which spares a hand-off.
// Otherwise, and for further connections, goroutines do it, so that no peer waits behind another's copy.

// copyBulk follows a round of w's, and reports whether it has copied anything. It releases the lock meanwhile.
func (d *driver) copyBulk(w *waiter) (copied bool) {
	return d.bulk != nil && d.bulk.Copies() > 0 && d.startCopies(w)
}

func (d *driver) startCopies(w *waiter) (copied bool) {
	if d.engine.Shared() {
		d.addCopiers(max(1, runtime.GOMAXPROCS(0)-1))
		return false
	}
	// The first copy may bring no more than a header.
	for turn := 0; turn < 2 && !d.stopped && (w == nil || !w.ready); turn++ {
		c := d.bulk.NextCopy()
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
		d.contenders.Add(1)
		go d.copier()
	}
}

// copier copies until nothing waits. It counts as a contender whenever it needs a processor.
func (d *driver) copier() {
	for {
		d.lock()
		d.contenders.Add(-1)
		var c transport.Copy
		if !d.stopped {
			c = d.bulk.NextCopy()
		}
		if c == nil {
			d.copiers--
			d.leave()
			return
		}
		d.runCopy(c)
		d.contenders.Add(1)
		d.leave()
		runtime.Gosched()
	}
}
