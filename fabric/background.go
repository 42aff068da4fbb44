package fabric

import (
	"errors"
	"time"

	"github.com/xfab-io/xfab/internal/mono"
)

// lookEvery is how often the background goroutine checks that callers still poll.
// An abandoned link is therefore taken up after one to two times this.
const lookEvery = time.Millisecond

// run is the background goroutine, which polls when no caller does.
func (d *driver) run() {
	defer close(d.exited)
	timer := time.NewTimer(lookEvery)
	defer timer.Stop()
	for d.serve() {
		d.standBy(timer)
	}
}

// summon makes the background goroutine the poller, if there is none.
func (d *driver) summon() {
	if d.poller == nil {
		d.poller = &d.background
		select {
		case d.background.signal <- struct{}{}:
		default:
		}
	}
}

// standBy returns when summoned, or when no caller has polled for a while. It
// takes no lock, so as not to disturb them.
func (d *driver) standBy(timer *time.Timer) {
	for {
		d.attended.Store(false)
		if d.load.blocked.Swap(false) {
			timer.Reset(longestBlock)
		} else {
			timer.Reset(lookEvery)
		}
		select {
		case <-d.background.signal:
			return
		case <-timer.C:
			if !d.attended.Load() {
				return
			}
		}
	}
}

// serve polls and sleeps until a caller takes over. It returns false once the
// driver has stopped.
func (d *driver) serve() bool {
	d.lock()
	defer d.unlock()
	if d.poller == nil {
		d.poller, d.returns = &d.background, 0
	}
	d.load.restart()
	for d.poller == &d.background && !d.stopped {
		work := d.engine.Work()
		busy, now := d.round()
		if d.copyBulk(nil, copiesPerRound) {
			if d.lastBusy, busy = now, true; d.stopped || d.poller != &d.background {
				break
			}
		}
		// A keepalive prolongs a spin, but does not start one.
		spinning := now.Sub(d.lastBusy) <= d.spin
		if busy && spinning || d.engine.Work() != work {
			d.lastBusy, spinning = now, d.spin >= 0
		}
		if !busy && !spinning || !d.pause(&d.background, busy, now) {
			d.sleep()
		}
	}
	return !d.stopped
}

func (d *driver) sleep() {
	until := d.engine.Arm()
	d.asleep, d.sleepUntil = &d.background, until
	d.unlock()
	d.sleeper.Sleep(until)
	d.lock()
	d.engine.Advance(mono.Now()) // which dates the messages that have ended the sleep
	if d.load.slept(); d.asleep == &d.background {
		d.asleep = nil
	}
}

// stop ends the background goroutine and closes the transport. It is called with
// the lock, and releases it meanwhile.
func (d *driver) stop() error {
	d.engine.Flush()
	d.stopped, d.lastInfo = true, d.engine.Info()
	d.rouse()
	d.poller = nil
	d.summon()
	d.unlock()
	<-d.exited
	d.preparing.Wait()
	err := errors.Join(d.engine.CloseTransports(), d.sleeper.Close())
	d.lock()
	d.engine.Finish()
	return err
}
