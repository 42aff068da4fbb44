package engine

import (
	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

// release is a region that the back end has yet to let go of.
type release struct {
	region *region.Region
	done   func()
	link   container.Link[release]
}

// Regions counts the regions that Register has opened.
func (e *Engine) Regions() int { return e.registered }

// Register opens buf to peers.
func (e *Engine) Register(buf []byte, access region.Access) (*region.Region, error) {
	switch {
	case access == 0 || access&^(region.Read|region.Write|region.Atomic) != 0:
		return nil, transport.Faultf(transport.ErrInvalid, "%#x is not a set of rights", uint8(access)).
			Try("combine rma.Read, rma.Write and rma.Atomic")
	case access&region.Atomic != 0 && len(buf) > 0 && !region.Aligned(buf):
		return nil, transport.Faultf(transport.ErrInvalid, "memory for atomics must start on an 8-byte boundary").Try("use Alloc")
	case e.registered >= MaxRegions:
		return nil, transport.Faultf(transport.ErrLimit, "the limit of %d open regions is reached", MaxRegions).
			Try("close some, or register fewer and larger ones")
	}
	r := &region.Region{Bytes: buf, Access: access}
	if err := e.expose(r); err != nil {
		return nil, err
	}
	e.registered++
	return r, nil
}

func (e *Engine) expose(r *region.Region) error {
	e.regions.Add(r)
	err := e.device.Register(r)
	if err != nil {
		e.regions.Remove(r)
	}
	return err
}

// Deregister makes r's key stale, and calls done once no peer touches its memory.
// It is called once for a region.
func (e *Engine) Deregister(r *region.Region, done func()) {
	e.registered--
	if e.conceal(r) {
		done()
	} else {
		e.awaitRelease(r, done)
	}
}

// conceal undoes expose, and reports whether the memory is free already.
func (e *Engine) conceal(r *region.Region) bool {
	e.regions.Remove(r)
	return e.device.Deregister(r)
}

func (e *Engine) awaitRelease(r *region.Region, done func()) {
	w := &release{region: r, done: done}
	e.releasing[r] = w
	e.releases.Push(&w.link, w)
	e.queued = true
}

func (e *Engine) released(r *region.Region) {
	if w := e.releasing[r]; w != nil {
		delete(e.releasing, r)
		w.link.Remove()
		w.done()
	}
}

// Finish ends what still waited for the back end, which has been closed.
func (e *Engine) Finish() {
	for w := range e.releases.All {
		e.released(w.region)
	}
	e.registered = 0
}
