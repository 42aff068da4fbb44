package fabric

import (
	"sync"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
	"github.com/xfab-io/xfab/rma"
)

// fallbackMaxAlloc bounds Alloc where the host's memory is not known.
const fallbackMaxAlloc = 1 << 40

// openRegion is what must be undone when a region closes.
type openRegion struct {
	region *region.Region
	handle *region.Handle
	free   func() // nil unless the memory is from Alloc
}

// Register opens buf, which may be any Go or mapped memory, to peers who hold
// the region's key. With rma.Atomic, buf must start on an 8-byte boundary.
//
// It fails if the first or last page of buf does not allow the rights. An access
// that meets any other such page, now or later, fails with rma.ErrDenied.
func (e *Endpoint) Register(buf []byte, a rma.Access) (*rma.Region, error) {
	if !region.Serves(buf, region.Access(a)) {
		return nil, &OpError{Op: "register", Err: transport.Faultf(ErrInvalid, "the memory faults under these rights").
			Try("map it with PROT_READ, for rma.Write or rma.Atomic with PROT_WRITE too, and within its file")}
	}
	return e.openRegion("register", a, func() ([]byte, func(), error) { return buf, nil, nil })
}

// Alloc is Register for size zeroed bytes of the back end's fastest memory,
// which is freed when the region or the endpoint is closed.
//
// Where the host runs "xfab up", its XDP program answers small reads and atomics
// on this memory without waking the process. The first call takes milliseconds.
// Elsewhere, peers on this host read it with one copy.
func (e *Endpoint) Alloc(size int, a rma.Access) (*rma.Region, error) {
	return e.openRegion("alloc", a, func() ([]byte, func(), error) { return e.driver.alloc(size, a) })
}

func (d *driver) alloc(size int, a rma.Access) (mem []byte, free func(), err error) {
	switch limit := maxAlloc(); {
	case size < 0:
		return nil, nil, transport.Faultf(ErrInvalid, "the size, %d, is negative", size)
	case uint64(size) >= limit:
		return nil, nil, transport.Faultf(ErrLimit, "%d bytes do not fit in the host's memory of %d", size, limit)
	case size == 0:
		return []byte{}, nil, nil
	}
	if allocator, ok := d.network.(transport.Allocator); ok {
		if mem, free, err = allocator.Alloc(size, region.Access(a)); mem != nil || err != nil {
			return mem, free, err
		}
	}
	// Go aligns whatever is a multiple of a word long.
	return make([]byte, (size+region.WordSize-1)&^(region.WordSize-1))[:size:size], func() {}, nil
}

// openRegion takes the lock only for what is quick: getting and pinning memory is not.
func (e *Endpoint) openRegion(op string, a rma.Access, memory func() ([]byte, func(), error)) (*rma.Region, error) {
	if !e.valid() {
		return nil, &OpError{Op: op, Err: errNotOpened}
	}
	d := e.driver
	d.lock()
	err := e.service.Err()
	if err == nil {
		d.preparing.Add(1)
		defer d.preparing.Done()
	}
	d.unlock()
	var buf []byte
	r := new(openRegion)
	if err == nil {
		buf, r.free, err = memory()
	}
	if err == nil {
		err = e.register(r, buf, region.Access(a))
	}
	if err != nil {
		if r.free != nil {
			r.free()
		}
		return nil, &OpError{Op: op, Err: err}
	}
	return (*rma.Region)(r.handle), nil
}

func (e *Endpoint) register(r *openRegion, buf []byte, a region.Access) (err error) {
	if err := engine.CheckRegion(buf, a); err != nil {
		return err
	}
	d := e.driver
	var pinned any
	if pinner, ok := d.network.(transport.Pinner); ok {
		if pinned, err = pinner.Pin(buf, a); err != nil {
			return err
		}
		defer func() {
			if err != nil {
				pinner.Unpin(pinned)
			}
		}()
	}
	d.lock()
	defer d.unlock()
	if err = e.service.Err(); err == nil {
		r.region, err = d.engine.Register(buf, a, pinned)
	}
	if err == nil {
		r.handle = region.NewHandle(r.region, sync.OnceFunc(func() { d.closeRegion(r) }))
		d.regions[r] = struct{}{}
	}
	return err
}

func (d *driver) closeRegion(r *openRegion) {
	d.enter()
	if d.stopped {
		d.unlock()
		<-d.finished // the endpoint's Close frees it
		return
	}
	_ = d.await(func(done func(error)) { d.engine.Deregister(r.region, func() { done(nil) }) }) // never fails
	_, open := d.regions[r]
	delete(d.regions, r)
	if d.leave(); open {
		r.release()
	}
}

// release frees the memory, if it is from Alloc.
func (r *openRegion) release() {
	if r.free != nil {
		r.handle.Forget()
		r.free()
	}
}

// freeRegions follows the transports' Close.
func (d *driver) freeRegions() {
	for r := range d.regions {
		delete(d.regions, r)
		r.release()
	}
	close(d.finished)
}
