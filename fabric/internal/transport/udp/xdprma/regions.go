package xdprma

import (
	"runtime"

	"github.com/xfab-io/xfab/internal/region"
)

// Open lets the program serve r, if that is the first region made of memory from
// Alloc, and marks r's id so that peers know. It reports whether it did.
func (h *Heap) Open(r *region.Region) bool {
	t := h.tables.Load()
	if t == nil || len(r.Bytes) == 0 {
		return false
	}
	h.mu.Lock()
	b, ours := h.unopened[&r.Bytes[0]]
	delete(h.unopened, &r.Bytes[0])
	h.mu.Unlock()
	if !ours || !r.Ref.Share(b.entry) {
		return false
	}
	e := &t.regions[b.entry]
	e.id, e.token, e.rights = r.Ref.ID, r.Ref.Token, uint32(r.Access)
	e.chunk, e.start, e.length = uint32(b.chunk), uint64(b.start), uint64(len(r.Bytes))
	e.state.Or(regionOpen)
	return true
}

// Revoke returns once the program no longer touches r. A run of the program is
// short and never sleeps, so neither does this.
func (h *Heap) Revoke(r *region.Region) {
	if t := h.tables.Load(); t != nil && r.Ref.Shared() {
		e := &t.regions[r.Ref.Entry()]
		for e.state.And(^uint64(regionOpen)); e.state.Load() != 0; {
			runtime.Gosched()
		}
	}
}
