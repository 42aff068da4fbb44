package udp

import (
	"github.com/xfab-io/xfab/internal/region"
)

// Alloc implements transport.Allocator, with memory from which the XDP program can answer.
func (t *Transport) Alloc(size int, rights region.Access) (mem []byte, free func(), _ error) {
	if t.heap == nil || rights&(region.Read|region.Atomic) == 0 {
		return nil, nil, nil
	}
	mem, free, err := t.heap.Alloc(size)
	if err != nil {
		why := err.Error()
		if last := t.unshared.Swap(&why); last == nil || *last != why {
			t.cfg.Logger.Info("xfab: the process, and not the XDP program, will serve a region", "size", size, "why", why)
		}
	}
	return mem, free, nil
}

// Register implements transport.Registrar. It has work only with memory from Alloc.
func (t *Transport) Register(r *region.Region) error {
	if t.heap != nil {
		t.heap.Open(r)
	}
	return nil
}

func (t *Transport) Deregister(r *region.Region) bool {
	if r.Ref.Shared() {
		t.heap.Revoke(r)
	}
	return true
}
