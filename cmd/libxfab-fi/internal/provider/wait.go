//go:build provider

package provider

// How a program waits for a queue or a counter: in a call, or on a descriptor.

import (
	"encoding/binary"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/fi"
)

const (
	// spinBeforeSleep is how long a blocking call polls, since waking a thread costs
	// several round trips.
	spinBeforeSleep = 100 * time.Microsecond
	// yieldEvery is the number of empty reads after which a spinning thread offers
	// its core to the provider's own threads and to other ranks.
	yieldEvery = 256
)

// A Waitable is an event queue, a completion queue or a counter.
type Waitable interface {
	Object
	// WaitFD returns the descriptor of FI_GETWAIT.
	WaitFD() (int, error)
	// TryWait returns fi.ErrAgain if there is something to read. Otherwise the
	// descriptor is unreadable until there may be.
	TryWait() error
}

// A condition wakes the threads that wait for a queue. The queue's lock guards it.
type condition struct {
	woken chan struct{}
	fd    *int // an eventfd, made on first use
	armed bool // the next broadcast writes to it
}

func (c *condition) broadcast() {
	if c.woken != nil {
		close(c.woken)
		c.woken = nil
	}
	if c.armed {
		c.armed = false
		_, _ = unix.Write(*c.fd, binary.NativeEndian.AppendUint64(nil, 1)) // fails only if it is readable already
	}
}

// wait releases mu until the next broadcast, and reports whether that was before expired.
func (c *condition) wait(mu *sync.Mutex, expired <-chan time.Time) bool {
	if c.woken == nil {
		c.woken = make(chan struct{})
	}
	woken := c.woken
	mu.Unlock()
	defer mu.Lock()
	select {
	case <-woken:
		return true
	case <-expired:
		return false
	}
}

func (c *condition) descriptor() (int, error) {
	if c.fd == nil {
		fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
		if err != nil {
			return -1, fmt.Errorf("xfab: make a descriptor to wait on: %w", err)
		}
		c.fd = &fd
	}
	return *c.fd, nil
}

// arm makes the descriptor unreadable until the next broadcast.
func (c *condition) arm() error {
	fd, err := c.descriptor()
	if err == nil && !c.armed {
		c.armed = true
		_, _ = unix.Read(fd, make([]byte, 8)) // fails only if it is unreadable already
	}
	return err
}

func (c *condition) close() {
	if c.fd != nil {
		unix.Close(*c.fd)
	}
	*c = condition{}
}

// expiry is time.After for libfabric's timeouts, of which a negative one means never.
func expiry(timeout time.Duration) <-chan time.Time {
	if timeout < 0 {
		return nil
	}
	return time.After(timeout)
}

// A poller is what completion queues and counters share: the channels of the
// endpoints that are bound to them, and the means to wait for those.
type poller struct {
	domain     *Domain
	channels   []*channel // each once
	bindings   map[*channel]int
	changed    condition
	armedOn    []*channel // on which a thread may be sleeping since fi_trywait
	emptyReads uint
}

func newPoller(d *Domain) poller {
	d.users.Add(1)
	return poller{domain: d, bindings: map[*channel]int{}}
}

func (p *poller) watch(c *channel) {
	if p.bindings[c]++; p.bindings[c] == 1 {
		p.channels = append(p.channels, c)
		p.wake()
	}
}

func (p *poller) unwatch(c *channel) {
	if p.bindings[c]--; p.bindings[c] == 0 {
		delete(p.bindings, c)
		p.channels = slices.DeleteFunc(slices.Clone(p.channels), func(other *channel) bool { return other == c })
	}
}

func addSleepers(channels []*channel, n int) {
	for _, c := range channels {
		c.addSleepers(n)
	}
}

// wake ends every wait.
func (p *poller) wake() {
	if p.changed.armed {
		addSleepers(p.armedOn, -1)
	}
	p.changed.broadcast()
}

// wait returns once ready does, or after the timeout. Ready polls the channels.
func (p *poller) wait(timeout time.Duration, ready func() bool) {
	mu := &p.domain.mu
	for start := time.Now(); time.Since(start) < spinBeforeSleep; {
		if ready() {
			return
		}
		mu.Unlock()
		mu.Lock() // lets other threads in
	}
	expired := expiry(timeout)
	for woken := true; woken && !ready(); {
		channels := p.channels
		addSleepers(channels, 1)
		woken = p.changed.wait(mu, expired)
		addSleepers(channels, -1)
	}
}

// arm has the channels served in the background until the next wake.
func (p *poller) arm() error {
	if p.changed.armed {
		return nil
	}
	err := p.changed.arm()
	if err == nil {
		p.armedOn = p.channels
		addSleepers(p.armedOn, 1)
	}
	return err
}

func (p *poller) WaitFD() (int, error) {
	p.domain.mu.Lock()
	defer p.domain.mu.Unlock()
	return p.changed.descriptor()
}

// unlockAfterRead releases the domain, and now and then the core of a thread that reads in vain.
func (p *poller) unlockAfterRead(empty bool) {
	if p.emptyReads++; !empty {
		p.emptyReads = 0
	}
	spunLong := p.emptyReads%yieldEvery == yieldEvery-1
	p.domain.mu.Unlock()
	if spunLong {
		fi.Yield()
	}
}

func (p *poller) close() error {
	if len(p.channels) > 0 {
		return fi.ErrBusy
	}
	p.wake()
	p.changed.close()
	p.domain.users.Add(-1)
	return nil
}
