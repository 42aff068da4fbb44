//go:build provider

package provider

import (
	"bytes"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/fi"
)

// An Event is an entry of an event queue, or with Err of its error queue.
type Event struct {
	Kind    uint32
	Owner   fi.Pointer // nil if the program wrote the event; then Data is all of it
	Request *ConnRequest
	Data    []byte
	Err     error
}

// Write refuses an event once the queue holds maxEvents, or if it has more than maxEventSize bytes.
const maxEvents, maxEventSize = 1 << 16, 4096

// An EventQueue is bounded by its users: a listener by maxRequests, an endpoint by
// two events, the program by maxEvents.
type EventQueue struct {
	fabric *Fabric
	users  atomic.Int32

	mu      sync.Mutex // taken after every other
	events  []*Event
	changed condition
	ErrData fi.Pointer // the last error's data, which the caller allocates and frees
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

// Write adds an event of the program's own.
func (eq *EventQueue) Write(kind uint32, data []byte) error {
	eq.mu.Lock()
	defer eq.mu.Unlock()
	switch {
	case len(data) > maxEventSize:
		return fi.ErrMsgSize
	case len(eq.events) >= maxEvents:
		return fi.ErrAgain
	}
	eq.events = append(eq.events, &Event{Kind: kind, Data: bytes.Clone(data)})
	eq.changed.broadcast()
	return nil
}

func (eq *EventQueue) WaitFD() (int, error) {
	eq.mu.Lock()
	defer eq.mu.Unlock()
	return eq.changed.descriptor()
}

func (eq *EventQueue) TryWait() error {
	eq.mu.Lock()
	defer eq.mu.Unlock()
	if len(eq.events) > 0 {
		return fi.ErrAgain
	}
	return eq.changed.arm()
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
	eq.changed.close()
	eq.fabric.users.Add(-1)
	return nil
}
