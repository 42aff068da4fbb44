//go:build provider

package main

import (
	"sync"
	"sync/atomic"
)

// A closer is the Go side of any descriptor.
type closer interface{ close() error }

type fabricObject struct{ users atomic.Int32 }

func (f *fabricObject) close() error {
	if f.users.Load() > 0 {
		return eBusy
	}
	return nil
}

// A domain holds memory regions, and the lock of everything opened on it.
type domain struct {
	fabric  *fabricObject
	users   atomic.Int32
	ipv6    bool
	ownKeys bool // the provider chooses keys
	virtual bool // peers name memory by its address, not by an offset

	mu        sync.Mutex
	regions   map[uint64]*region
	channels  map[*host]*channel
	dialer    *host        // shared by the endpoints that call fi_connect
	ops       []*operation // by id
	idle      []*operation
	lastFound int // the id that fi_cancel last named
}

func newDomain(f *fabricObject, ipv6 bool) *domain {
	f.users.Add(1)
	return &domain{fabric: f, ipv6: ipv6, regions: map[uint64]*region{}, channels: map[*host]*channel{}}
}

func (d *domain) close() error {
	if d.users.Load() > 0 {
		return eBusy
	}
	d.fabric.users.Add(-1)
	return nil
}
