package fabric

import (
	"sync"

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
func (e *Endpoint) Alloc(size int, a rma.Access) (*rma.Region, error) {
	shared, free := e.allocShared(size, a)
	r, err := e.openRegion("alloc", a, func() ([]byte, func(), error) {
		switch limit := maxAlloc(); {
		case shared != nil:
			return shared, free, nil
		case size < 0:
			return nil, nil, transport.Faultf(ErrInvalid, "the size, %d, is negative", size)
		case uint64(size) >= limit:
			return nil, nil, transport.Faultf(ErrLimit, "%d bytes do not fit in the host's memory of %d", size, limit)
		case size == 0:
			return []byte{}, nil, nil
		}
		return e.driver.device.Alloc(size)
	})
	if err != nil && shared != nil {
		free()
	}
	return r, err
}

// allocShared is called without the lock, as it may wait for the host's agent.
// free may be called again.
func (e *Endpoint) allocShared(size int, a rma.Access) (mem []byte, free func()) {
	if !e.valid() || size <= 0 || a&(rma.Read|rma.Atomic) == 0 {
		return nil, nil
	}
	if sharer, ok := e.driver.device.(transport.Sharer); ok {
		mem, free = sharer.AllocShared(size)
	}
	return mem, sync.OnceFunc(free)
}

func (e *Endpoint) openRegion(op string, a rma.Access, memory func() ([]byte, func(), error)) (*rma.Region, error) {
	if !e.valid() {
		return nil, &OpError{Op: op, Err: errNotOpened}
	}
	d := e.driver
	d.lock()
	defer d.unlock()
	if err := e.service.Err(); err != nil {
		return nil, &OpError{Op: op, Err: err}
	}
	buf, free, err := memory()
	if err != nil {
		return nil, &OpError{Op: op, Err: err}
	}
	r := &openRegion{free: free}
	if r.region, err = d.engine.Register(buf, region.Access(a)); err != nil {
		if free != nil {
			free()
		}
		return nil, &OpError{Op: op, Err: err}
	}
	r.handle = region.NewHandle(r.region, sync.OnceFunc(func() { d.closeRegion(r) }))
	d.regions[r] = struct{}{}
	return (*rma.Region)(r.handle), nil
}

func (d *driver) closeRegion(r *openRegion) {
	d.enter()
	if d.stopped {
		d.unlock()
		<-d.finished // the endpoint's Close frees it
		return
	}
	defer d.leave()
	_ = d.await(func(done func(error)) { d.engine.Deregister(r.region, func() { done(nil) }) }) // never fails
	d.freeRegion(r)
}

func (d *driver) freeRegion(r *openRegion) {
	delete(d.regions, r)
	if free := r.free; free != nil {
		r.free = nil
		r.handle.Forget()
		free()
	}
}

// freeRegions follows the back end's Close.
func (d *driver) freeRegions() {
	for r := range d.regions {
		d.freeRegion(r)
	}
	close(d.finished)
}
