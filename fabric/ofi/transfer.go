//go:build ofi && linux && cgo

package ofi

import (
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/rdma"
	"github.com/xfab-io/xfab/internal/region"
)

// Where an atomic's words are in its slot.
const (
	operandAt  = 0
	expectAt   = 8
	resultAt   = 16
	atomicSize = 24
)

func (l *link) Post(t *rdma.Transfer) (bool, error) {
	if l.failure != nil || !l.hasRoom(&l.transfers) {
		l.wantsRoom = true
		l.wait()
		return false, nil
	}
	s, err := l.d.slots.take(max(len(t.Buf), atomicSize))
	if err != nil {
		return false, err
	}
	s.transfer = t
	v, addr, n := verbFetchAdd, t.Addr, len(t.Buf)
	switch t.Verb {
	case transport.Write:
		v = verbWrite
		copy(s.data, t.Buf)
	case transport.Read:
		v = verbRead
		s.skip, n = l.d.widen(addr, n)
		addr -= uint64(s.skip)
	case transport.CompareSwap:
		v = verbCompareSwap
		le.PutUint64(s.data[expectAt:], t.Expect)
		fallthrough
	case transport.FetchAdd:
		le.PutUint64(s.data[operandAt:], t.Operand)
	}
	if !l.start(&l.transfers, v, s, n, addr, t.Key) {
		l.wantsRoom = true
		return false, nil
	}
	return true, nil
}

// collect takes the outcome of a transfer out of its slot.
func collect(s *slot) {
	switch t := s.transfer; t.Verb {
	case transport.Read:
		copy(t.Buf, s.data[s.skip:])
	case transport.FetchAdd, transport.CompareSwap:
		t.Result = le.Uint64(s.data[resultAt:])
	}
}

// widen moves the ends of n bytes at addr outward to where a read may begin and end.
func (d *device) widen(addr uint64, n int) (skip, size int) {
	mask := d.profile.readAlign - 1
	skip = int(addr & uint64(mask))
	return skip, (skip + n + mask) &^ mask
}

// Grant registers the region for this link alone. The endpoint is shared, so
// closing that registration is the only way to shut one peer out.
func (l *link) Grant(r *region.Region) (rdma.Key, error) {
	start := addressOf(r.Bytes)
	skip, size := l.d.widen(uint64(start), len(r.Bytes))
	rights := r.Access
	if rights == 0 { // a provider registers nothing without a right; the peer's checks deny it all
		rights = region.Read
	}
	reg, err := l.d.provider.register(start-uintptr(skip), size, rights)
	if err != nil {
		return rdma.Key{}, err
	}
	if l.grants == nil {
		l.grants = map[*region.Region]registration{}
	}
	l.grants[r] = reg
	l.d.pace.grants++
	if l.d.provider.virtualAddresses {
		return rdma.Key{Base: uint64(start), Value: reg.key}, nil
	}
	return rdma.Key{Base: uint64(skip), Value: reg.key}, nil
}

func (l *link) Revoke(r *region.Region) {
	grant, open := l.grants[r]
	if !open { // a link that drains has closed them all
		return
	}
	if err := grant.close(); err != nil {
		l.d.drop("region_not_closed")
		l.d.log.Error("the provider did not close a region to a peer", "peer", l.remote, "error", err)
	}
	delete(l.grants, r)
	l.d.pace.grants--
}

func (d *device) Register(r *region.Region) error {
	pin := new(runtime.Pinner)
	pin.Pin(&r.Bytes[0])
	r.Device = pin
	return nil
}

func (d *device) Deregister(r *region.Region) {
	r.Device.(*runtime.Pinner).Unpin()
	r.Device = nil
}

func (d *device) Alloc(size int) ([]byte, func(), error) {
	mem, err := mapMemory(max(size, 1))
	if err != nil {
		return nil, nil, err
	}
	return mem[:size:size], func() { _ = unix.Munmap(mem) }, nil // fails only for what is not mapped
}
