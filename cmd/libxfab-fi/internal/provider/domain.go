//go:build provider

package provider

import (
	"sync"
	"sync/atomic"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/directory"
	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/fi"
)

// An Object is the Go side of any descriptor.
type Object interface{ Close() error }

// A Fabric only counts what is open on it.
type Fabric struct{ users atomic.Int32 }

func (f *Fabric) Close() error {
	if f.users.Load() > 0 {
		return fi.ErrBusy
	}
	return nil
}

// A Domain holds memory regions, and the lock of everything opened on it.
type Domain struct {
	fabric  *Fabric
	users   atomic.Int32
	ipv6    bool
	ownKeys bool // the provider chooses keys
	virtual bool // peers name memory by its address, not by an offset

	ManualProgress bool // the program has promised to poll

	mu        sync.Mutex
	regions   map[uint64]*directory.Region
	channels  map[*host]*channel
	dialer    *host        // shared by the endpoints that call fi_connect
	ops       []*operation // by id
	idle      []*operation
	lastFound int // the id that fi_cancel last named
}

// NewDomain opens a domain. With ownKeys the provider chooses keys, and with virtual peers name memory by its address.
func NewDomain(f *Fabric, ipv6, ownKeys, virtual bool) *Domain {
	f.users.Add(1)
	return &Domain{fabric: f, ipv6: ipv6, ownKeys: ownKeys, virtual: virtual, regions: map[uint64]*directory.Region{}, channels: map[*host]*channel{}}
}

func (d *Domain) Close() error {
	if d.users.Load() > 0 {
		return fi.ErrBusy
	}
	d.fabric.users.Add(-1)
	return nil
}
