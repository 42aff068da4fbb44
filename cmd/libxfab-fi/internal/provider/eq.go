//go:build provider

package provider

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/fi"
)

// An Event is an entry of an event queue, or with Err of its error queue.
type Event struct {
	Kind    uint32
	Owner   fi.Pointer
	Request *ConnRequest
	Data    []byte
	Err     error
}

// An EventQueue is bounded by its users: a listener by maxRequests, an endpoint by two events.
type EventQueue struct {
	fabric *Fabric
	users  atomic.Int32

	mu      sync.Mutex // taken after every other
	events  []*Event
	changed condition
	ErrData fi.Pointer // the last error's data, which the caller allocates and frees
}

// A condition wakes the threads that wait for a queue. The queue's lock guards it.
type condition struct{ woken chan struct{} }

func (c *condition) broadcast() {
	if c.woken != nil {
		close(c.woken)
		c.woken = nil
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

// expiry is time.After for libfabric's timeouts, of which a negative one means never.
func expiry(timeout time.Duration) <-chan time.Time {
	if timeout < 0 {
		return nil
	}
	return time.After(timeout)
}

func NewEventQueue(f *Fabric) *EventQueue {
	f.users.Add(1)
	return &EventQueue{fabric: f}
}

func (eq *EventQueue) push(ev *Event) {
	eq.mu.Lock()
	defer eq.mu.Unlock()
	eq.events = append(eq.events, ev)
	eq.changed.broadcast()
}

// leave unbinds an endpoint and drops its events, whose fid is about to be freed.
func (eq *EventQueue) leave(owner fi.Pointer) {
	eq.mu.Lock()
	defer eq.mu.Unlock()
	eq.events = slices.DeleteFunc(eq.events, func(ev *Event) bool { return ev.Owner == owner })
	eq.users.Add(-1)
}

func (eq *EventQueue) Read(timeout time.Duration, peek bool, give func(*Event) error) error {
	eq.mu.Lock()
	defer eq.mu.Unlock()
	if len(eq.events) == 0 && timeout != 0 {
		expired := expiry(timeout)
		for len(eq.events) == 0 && eq.changed.wait(&eq.mu, expired) {
			continue
		}
	}
	switch {
	case len(eq.events) == 0:
		return fi.ErrAgain
	case eq.events[0].Err != nil:
		return fi.ErrAvail
	}
	err := give(eq.events[0])
	if err == nil && !peek {
		eq.events = eq.events[1:]
	}
	return err
}

func (eq *EventQueue) ReadError(give func(*Event)) error {
	eq.mu.Lock()
	defer eq.mu.Unlock()
	if len(eq.events) == 0 || eq.events[0].Err == nil {
		return fi.ErrAgain
	}
	give(eq.events[0])
	eq.events = eq.events[1:]
	return nil
}

func (eq *EventQueue) Close() error {
	if eq.users.Load() > 0 {
		return fi.ErrBusy
	}
	eq.fabric.users.Add(-1)
	return nil
}
