//go:build ofi && linux && cgo

package ofi

import (
	"sync/atomic"
	"time"

	"github.com/xfab-io/xfab/internal/mono"
)

// A provider works only while it is polled. Where its wait descriptor can be
// trusted, an idle endpoint sleeps on that. Elsewhere it naps, the longer the
// longer it has been idle, and peers ring a doorbell over the bootstrap
// connection, at most once in ringInterval. Long naps begin only after a longer
// quiet than that, so whatever arrives during one comes with a ring.
const (
	shortestNap  = 50 * time.Microsecond
	shortNap     = time.Millisecond
	longNap      = 100 * time.Millisecond
	ringInterval = 10 * time.Millisecond
	longNapAfter = 2 * ringInterval

	// retryInterval is how soon links that wait are tried again, short of a completion.
	retryInterval = 200 * time.Microsecond
)

type pace struct {
	active   mono.Time // when there was last a sign of work
	reminded mono.Time
	grants   int // open to peers, whose RMA raises no completion here

	rang  atomic.Bool
	woken atomic.Bool // a Sleep ended before its time
}

var doorbell, allDone = []byte{0}, []byte{1}

// ring wakes a peer that may be in a long nap.
func (l *link) ring() {
	if !l.rings {
		return
	}
	if now := mono.Now(); now.Sub(l.rangAt) >= ringInterval {
		l.rangAt = now
		l.line.send(doorbell)
	}
}

// keepPace ends a Poll, and returns whether to go on polling.
func (d *device) keepPace(busy bool) bool {
	p := &d.pace
	if p.rang.Load() {
		p.rang.Store(false)
		busy = true
	}
	if p.woken.Load() {
		p.woken.Store(false)
		busy = busy || p.grants > 0 && d.provider.waitFD >= 0
	}
	if busy {
		p.active = d.now
	}
	return busy
}

// nap returns how long to sleep without a descriptor.
func (d *device) nap() time.Duration {
	idle := d.now.Sub(d.pace.active)
	if idle >= longNapAfter && d.operations == 0 && len(d.waiting) == 0 {
		return longNap
	}
	return min(max(idle/4, shortestNap), shortNap)
}

func (d *device) Due() mono.Time {
	switch {
	case d.hasMail.Load() || len(d.dirty) > 0 || d.progressed && len(d.waiting) > 0:
		return d.now
	case len(d.waiting) > 0 || len(d.unposted) > 0 && d.receiving == 0:
		return d.now.Add(max(d.nap(), retryInterval))
	case d.provider.waitFD < 0 && len(d.links) > 0:
		return d.now.Add(d.nap())
	case d.operations > 0:
		// A post can leave work that the descriptor was not armed for.
		return d.now.Add(shortNap)
	}
	return mono.Never
}

func (d *device) Arm() mono.Time {
	d.postReceives()
	if d.provider.waitFD >= 0 && !d.provider.mayWait() {
		return d.now
	}
	if d.operations > 0 && d.now.Sub(d.pace.reminded) >= ringInterval/2 {
		// The peer's provider needs polling for as long as ours waits for it.
		d.pace.reminded = d.now
		for _, l := range d.links {
			if len(l.posted) > 0 {
				l.ring()
			}
		}
	}
	return d.Due()
}

func (d *device) Sleep(until mono.Time) {
	d.sleeper.Sleep(until)
	if mono.Now() < until {
		d.pace.woken.Store(true)
	}
}

func (d *device) Wake() { d.sleeper.Wake() }
