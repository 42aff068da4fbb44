package udp

import (
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/xdprma"
	"github.com/xfab-io/xfab/internal/region"
)

// newArena returns nil where no XDP program could answer: it has no keys.
func newArena(cfg transport.Config, port netio.Port) *xdprma.Heap {
	sharer, ok := port.(netio.Sharer)
	if !ok || len(cfg.Secret) > 0 || modes[cfg.Name] == netio.UDP {
		return nil
	}
	return xdprma.NewHeap(sharer.Share)
}

// AllocShared implements transport.Sharer.
func (b *Backend) AllocShared(size int) (mem []byte, free func()) {
	if b.host.Arena == nil {
		return nil, nil
	}
	mem, free, err := b.host.Arena.Alloc(size)
	if err != nil {
		why := err.Error()
		if last := b.unshared.Swap(&why); last == nil || *last != why {
			b.host.Logger.Info("xfab: the process, and not the XDP program, will serve a region", "size", size, "why", why)
		}
	}
	return mem, free
}

// Register has work only with memory from AllocShared: sessions find a region anew for every packet.
func (b *Backend) Register(r *region.Region) error {
	if b.host.Arena != nil {
		b.host.Arena.Open(r)
	}
	return nil
}

func (b *Backend) Deregister(r *region.Region) bool {
	if r.Ref.Shared() {
		b.host.Arena.Revoke(r)
	}
	return true
}
