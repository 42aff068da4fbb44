package engine

import (
	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

// release is a region that the transport has yet to let go of.
type release struct {
	region *region.Region
	done   func()
	link   container.Link[release]
}

// Regions counts the regions that Register has opened.
func (e *Engine) Regions() int { return e.registered }

// CheckRegion tells whether buf can be a region with those rights.
func CheckRegion(buf []byte, access region.Access) error {
	switch {
	case access == 0 || access&^(region.Read|region.Write|region.Atomic) != 0:
		return transport.Faultf(transport.ErrInvalid, "%#x is not a set of rights", uint8(access)).
			Try("combine rma.Read, rma.Write and rma.Atomic")
	case access&region.Atomic != 0 && len(buf) > 0 && !region.Aligned(buf):
		return transport.Faultf(transport.ErrInvalid, "memory for atomics must start on an 8-byte boundary").Try("use Alloc")
	}
	return nil
}

// Register opens buf, which has passed CheckRegion, to peers. pinned is nil, or
// from the network's Pin.
func (e *Engine) Register(buf []byte, access region.Access, pinned any) (*region.Region, error) {
	if e.registered >= MaxRegions {
		return nil, transport.Faultf(transport.ErrLimit, "the limit of %d open regions is reached", MaxRegions).
			Try("close some, or register fewer and larger ones")
	}
	r := &region.Region{Bytes: buf, Access: access, Device: pinned}
	if err := e.expose(r, e.network); err != nil {
		return nil, err
	}
	e.registered++
	return r, nil
}

// expose opens r to the peers on t, and to those whose accesses come as frames.
func (e *Engine) expose(r *region.Region, t transport.Transport) (err error) {
	e.regions.Add(r)
	if registrar, ok := t.(transport.Registrar); ok && r.Pieces == nil {
		if err = registrar.Register(r); err != nil {
			e.regions.Remove(r)
		}
	}
	return err
}

// Deregister makes r's key stale, and calls done once no peer touches its memory.
// It is called once for a region.
func (e *Engine) Deregister(r *region.Region, done func()) {
	e.registered--
	if e.conceal(r, e.network) {
		done()
	} else {
		e.awaitRelease(r, done)
	}
}

// conceal undoes expose, and reports whether the memory is free already.
func (e *Engine) conceal(r *region.Region, t transport.Transport) bool {
	e.regions.Remove(r)
	e.revoke(r)
	registrar, ok := t.(transport.Registrar)
	return !ok || r.Pieces != nil || registrar.Deregister(r)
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

// Finish ends what still waited for the transport, which has been closed.
func (e *Engine) Finish() {
	for w := range e.releases.All {
		e.released(w.region)
	}
	e.registered = 0
}
