package rdma

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

// Pool has a device's buffers of one size, which must stay registered and so lie
// outside Go's heap. It grows by slabs and does not shrink.
type Pool[T any] struct {
	// SlabSize, Limit and Size are in bytes. Get does not grow Size beyond Limit.
	SlabSize, Limit, Size int
	// Register opens a new slab to the device and cuts it into buffers. It needs no lock.
	Register func(slab []byte) (buffers []T, deregister func() error, err error)
	// Worker makes the slabs that Get asks for. If it is nil, Get does.
	Worker *Worker
	// Grown is told of new buffers, unless it is nil.
	Grown func([]T)
	Free  []T

	slabs   []slab[T]
	growing bool
	failure error // for the next Get
}

type slab[T any] struct {
	mem        []byte
	buffers    []T
	deregister func() error
}

// Get returns a buffer if one is free. If none is, err says why the pool last failed to grow.
func (p *Pool[T]) Get() (b T, ok bool, err error) {
	if len(p.Free) == 0 && !p.growing && p.Size+p.SlabSize <= p.Limit {
		err, p.failure = p.failure, nil
		if p.Worker == nil {
			err = p.Grow()
		} else {
			p.growLater()
		}
	}
	last := len(p.Free) - 1
	if last < 0 {
		return b, false, err
	}
	b, p.Free, p.failure = p.Free[last], p.Free[:last], nil
	return b, true, nil
}

// Put gives a buffer back.
func (p *Pool[T]) Put(b T) { p.Free = append(p.Free, b) }

// Grow adds a slab at once, so it is not for a caller that has the lock.
func (p *Pool[T]) Grow() error { return p.add(p.newSlab()) }

func (p *Pool[T]) growLater() {
	var s slab[T]
	var err error
	p.growing = true
	p.Worker.Do(func() { s, err = p.newSlab() }, func() { p.growing, p.failure = false, p.add(s, err) })
}

func (p *Pool[T]) newSlab() (s slab[T], err error) {
	if s.mem, err = unix.Mmap(-1, 0, p.SlabSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON); err != nil {
		return s, transport.Faultf(transport.ErrLimit, "cannot map %d bytes: %v", p.SlabSize, err)
	}
	if s.buffers, s.deregister, err = p.Register(s.mem); err != nil {
		_ = unix.Munmap(s.mem) // fails only for what is not mapped
	}
	return s, err
}

func (p *Pool[T]) add(s slab[T], err error) error {
	if err == nil {
		p.slabs, p.Free, p.Size = append(p.slabs, s), append(p.Free, s.buffers...), p.Size+p.SlabSize
		if p.Grown != nil {
			p.Grown(s.buffers)
		}
	}
	return err
}

// Close frees the slabs, once the device uses none of them.
func (p *Pool[T]) Close() (err error) {
	for _, s := range p.slabs {
		err = errors.Join(err, s.deregister(), unix.Munmap(s.mem))
	}
	return err
}
