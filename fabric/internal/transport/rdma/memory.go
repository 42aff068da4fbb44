package rdma

import (
	"sync"

	"github.com/xfab-io/xfab/internal/region"
)

// What is in this file needs no lock, and is safe beside any call, Close included.

// pins is the memory that is pinned and not yet registered.
type pins struct {
	mu     sync.RWMutex // Close writes
	closed bool
	loose  sync.Map // of *pin
}

type pin struct{ device any }

// Pin is the slow half of Register. Its result, which may be nil, goes in the
// Device field of a region with that memory and those rights, or else to Unpin.
func (e *endpoint) Pin(mem []byte, rights region.Access) (any, error) {
	e.pins.mu.RLock()
	defer e.pins.mu.RUnlock()
	if e.pins.closed || len(mem) == 0 {
		return nil, nil
	}
	device, err := e.Device.Pin(mem, rights)
	if device == nil {
		return nil, err
	}
	p := &pin{device}
	e.pins.loose.Store(p, nil)
	return p, nil
}

// Unpin undoes a Pin, unless Register or Close has taken that over.
func (e *endpoint) Unpin(pinned any) {
	e.pins.mu.RLock()
	defer e.pins.mu.RUnlock()
	if _, loose := e.pins.loose.LoadAndDelete(pinned); loose {
		e.Device.Unpin(pinned.(*pin).device)
	}
}

func (e *endpoint) closePins() {
	e.pins.mu.Lock()
	defer e.pins.mu.Unlock()
	e.pins.closed = true
	for p := range e.pins.loose.Range {
		e.Device.Unpin(p.(*pin).device)
	}
	e.pins.loose.Clear()
}
