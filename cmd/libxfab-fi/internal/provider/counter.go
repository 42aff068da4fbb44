//go:build provider

package provider

import (
	"math/bits"
	"time"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/fi"
)

// A Counter counts the operations that have ended, whether or not they give a completion.
type Counter struct {
	poller
	counts
	// How often each has changed, now and when the program last looked. The values
	// would not tell, since one that is reset may reach the same again.
	changes, seen counts
}

type counts struct{ successes, failures uint64 }

// counted are the kinds of operation that a counter can be bound for. They are adjacent bits.
const counted = fi.Read | fi.Write | fi.Recv | fi.Send

// counters are an endpoint's, by kind.
type counters [4]*Counter

// of returns the place of the first kind in flags.
func (cs *counters) of(flags uint64) **Counter {
	return &cs[bits.TrailingZeros64(flags&counted)-bits.TrailingZeros64(counted)]
}

func NewCounter(d *Domain) *Counter { return &Counter{poller: newPoller(d)} }

func (e *Endpoint) bindCounter(c *Counter, flags uint64) error {
	if c.domain != e.domain {
		return fi.ErrDomain
	}
	if flags&^counted != 0 {
		return fi.ErrBadFlags
	}
	bound := e.counters
	for kinds := flags; kinds != 0; kinds &= kinds - 1 {
		if *bound.of(kinds) != nil {
			return fi.Errorf(fi.ErrInvalid, "the endpoint has a counter for that kind of operation already")
		}
		*bound.of(kinds) = c
	}
	for range bits.OnesCount64(flags) {
		c.watch(e.channel)
	}
	e.counters = bound
	return nil
}

func (c *counts) value(failures bool) *uint64 {
	if failures {
		return &c.failures
	}
	return &c.successes
}

func (c *Counter) add(failures bool, n uint64) {
	*c.value(failures) += n
	*c.changes.value(failures)++
	c.wake()
}

// Add adds n to one of the counts, or with set replaces it.
func (c *Counter) Add(failures bool, n uint64, set bool) {
	c.domain.mu.Lock()
	defer c.domain.mu.Unlock()
	if set {
		*c.value(failures) = 0
	}
	c.add(failures, n)
}

func (c *Counter) poll() {
	for _, ch := range c.channels {
		ch.progress()
	}
}

func (c *Counter) Read(failures bool) uint64 {
	c.domain.mu.Lock()
	c.poll()
	changes, seen := *c.changes.value(failures), c.seen.value(failures)
	defer c.unlockAfterRead(changes == *seen)
	*seen = changes
	return *c.value(failures)
}

// Wait waits until threshold operations have succeeded, or one more has failed.
func (c *Counter) Wait(threshold uint64, timeout time.Duration) error {
	c.domain.mu.Lock()
	defer c.domain.mu.Unlock()
	failures := c.failures
	ready := func() bool {
		c.poll()
		return c.successes >= threshold || c.failures != failures
	}
	if !ready() && timeout != 0 {
		c.wait(timeout, ready)
	}
	switch {
	case c.successes >= threshold:
		return nil
	case c.failures != failures:
		return fi.ErrAvail
	}
	return fi.ErrTimedOut
}

func (c *Counter) TryWait() error {
	c.domain.mu.Lock()
	defer c.domain.mu.Unlock()
	if c.poll(); c.changes != c.seen {
		c.seen = c.changes
		return fi.ErrAgain
	}
	return c.arm()
}

func (c *Counter) Close() error {
	c.domain.mu.Lock()
	defer c.domain.mu.Unlock()
	return c.close()
}
