//go:build provider

package main

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

type event struct {
	kind    uint32
	owner   descriptor
	request *connRequest
	data    []byte
	err     error
}

// An eventQueue is bounded by its users: a listener by maxRequests, an endpoint by two events.
type eventQueue struct {
	fabric *fabricObject
	users  atomic.Int32

	mu      sync.Mutex // taken after every other
	events  []*event
	bell    bell
	errData cMemory
}

// A bell wakes the threads that wait for a queue. The queue's lock guards it.
type bell struct{ rung chan struct{} }

func (b *bell) ring() {
	if b.rung != nil {
		close(b.rung)
		b.rung = nil
	}
}

// wait releases mu until the bell rings, and reports whether that was before expired.
func (b *bell) wait(mu *sync.Mutex, expired <-chan time.Time) bool {
	if b.rung == nil {
		b.rung = make(chan struct{})
	}
	rung := b.rung
	mu.Unlock()
	defer mu.Lock()
	select {
	case <-rung:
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

func newEventQueue(f *fabricObject) *eventQueue {
	f.users.Add(1)
	return &eventQueue{fabric: f}
}

func (eq *eventQueue) push(ev *event) {
	eq.mu.Lock()
	defer eq.mu.Unlock()
	eq.events = append(eq.events, ev)
	eq.bell.ring()
}

// leave unbinds an endpoint and drops its events, whose fid is about to be freed.
func (eq *eventQueue) leave(owner descriptor) {
	eq.mu.Lock()
	defer eq.mu.Unlock()
	eq.events = slices.DeleteFunc(eq.events, func(ev *event) bool { return ev.owner == owner })
	eq.users.Add(-1)
}

func (eq *eventQueue) read(timeout time.Duration, peek bool, give func(*event) error) error {
	eq.mu.Lock()
	defer eq.mu.Unlock()
	if len(eq.events) == 0 && timeout != 0 {
		expired := expiry(timeout)
		for len(eq.events) == 0 && eq.bell.wait(&eq.mu, expired) {
			continue
		}
	}
	switch {
	case len(eq.events) == 0:
		return eAgain
	case eq.events[0].err != nil:
		return eAvail
	}
	err := give(eq.events[0])
	if err == nil && !peek {
		eq.events = eq.events[1:]
	}
	return err
}

func (eq *eventQueue) readError(give func(*event)) error {
	eq.mu.Lock()
	defer eq.mu.Unlock()
	if len(eq.events) == 0 || eq.events[0].err == nil {
		return eAgain
	}
	give(eq.events[0])
	eq.events = eq.events[1:]
	return nil
}

func (eq *eventQueue) close() error {
	if eq.users.Load() > 0 {
		return eBusy
	}
	eq.fabric.users.Add(-1)
	return nil
}
