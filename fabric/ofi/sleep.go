//go:build ofi && linux && cgo

package ofi

import (
	"sync/atomic"
	"time"

	"github.com/xfab-io/xfab/internal/mono"
)

// A provider works only while it is polled. Where its wait descriptor can be
// trusted, an idle endpoint sleeps on that. Elsewhere it polls, the less often the
// longer it has been idle, and peers ring a doorbell over the bootstrap
// connection, at most once in ringInterval. Long sleeps begin only after a longer
// quiet than that, so whatever arrives during one comes with a ring.
const (
	shortestSleep  = 50 * time.Microsecond
	shortSleep     = time.Millisecond
	longSleep      = 100 * time.Millisecond
	ringInterval   = 10 * time.Millisecond
	longSleepAfter = 2 * ringInterval

	// retryInterval is how soon links that wait are tried again, short of a completion.
	retryInterval = 200 * time.Microsecond
)

type activity struct {
	active   mono.Time // when there was last a sign of work
	reminded mono.Time

	rang atomic.Bool
}

var doorbell = []byte{0}

// ring wakes a peer that may be in a long sleep.
func (l *link) ring() {
	if !l.rings {
		return
	}
	if now := mono.Now(); now.Sub(l.rangAt) >= ringInterval {
		l.rangAt = now
		l.conn.send(doorbell)
	}
}

// noteActivity ends a Poll, and returns whether to go on polling.
func (d *device) noteActivity(busy bool) bool {
	p := &d.activity
	if p.rang.Load() {
		p.rang.Store(false)
		busy = true
	}
	if busy {
		p.active = d.now
	}
	return busy
}

// pollInterval returns how long to sleep without a descriptor.
func (d *device) pollInterval() time.Duration {
	idle := d.now.Sub(d.activity.active)
	if idle >= longSleepAfter && d.operations == 0 && len(d.waiting) == 0 {
		return longSleep
	}
	return min(max(idle/4, shortestSleep), shortSleep)
}

func (d *device) Due() mono.Time {
	switch {
	case len(d.dirty) > 0 || d.progressed && len(d.waiting) > 0:
		return d.now
	case len(d.waiting) > 0 || len(d.unposted) > 0 && d.receiving == 0:
		return d.now.Add(max(d.pollInterval(), retryInterval))
	case d.provider.waitFD < 0 && len(d.links) > 0:
		return d.now.Add(d.pollInterval())
	case d.operations > 0:
		// A post can leave work that the descriptor was not armed for.
		return d.now.Add(shortSleep)
	case len(d.removed) > 0:
		return d.removed[0].reclaimAt
	}
	return mono.Never
}

func (d *device) Arm() mono.Time {
	d.postReceives()
	if d.provider.waitFD >= 0 && !d.provider.mayWait() {
		return d.now
	}
	if d.operations > 0 && d.now.Sub(d.activity.reminded) >= ringInterval/2 {
		// The peer's provider needs polling for as long as ours waits for it.
		d.activity.reminded = d.now
		for _, l := range d.links {
			if len(l.posted) > 0 {
				l.ring()
			}
		}
	}
	return d.Due()
}
