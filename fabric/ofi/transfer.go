//go:build ofi && linux && cgo

package ofi

import (
	"cmp"
	"runtime"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/rdma"
	"github.com/xfab-io/xfab/internal/mono"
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
	s, err := l.slot(l.transfers, max(len(t.Buf), atomicSize))
	if s == nil {
		l.wantsRoom = true
		return false, err
	}
	s.transfer = t
	v, addr, n := verbFetchAdd, t.Addr, len(t.Buf)
	switch t.Verb {
	case transport.Write:
		v = verbWrite
		if region.Copy(s.data, t.Buf) != region.OK {
			l.d.slots.give(s)
			return false, transport.ErrBuffer
		}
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
		l.wantsRoom, l.refusedAt = true, cmp.Or(l.refusedAt, mono.Now())
		return false, nil
	}
	l.refusedAt = 0
	return true, nil
}

// collect takes the outcome of a transfer out of its slot.
func collect(s *slot) {
	switch t := s.transfer; t.Verb {
	case transport.Read:
		t.Fill(s.data[s.skip:])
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
func (l *link) Grant(r *region.Region, done func(rdma.Grant, error)) {
	var g rdma.Grant
	var err error
	l.d.worker.Do(func() { g, err = l.register(r) }, func() { done(g, err) })
}

// register needs no lock.
func (l *link) register(r *region.Region) (rdma.Grant, error) {
	d, pin := l.d, new(runtime.Pinner)
	pin.Pin(&r.Bytes[0])
	start := addressOf(r.Bytes)
	skip, size := d.widen(uint64(start), len(r.Bytes))
	reg, err := d.provider.register(start-uintptr(skip), size, r.Access&d.profile.offloaded)
	if err != nil {
		pin.Unpin()
		return rdma.Grant{}, err
	}
	key := rdma.Key{Base: uint64(skip), Value: reg.key}
	if d.provider.virtualAddresses {
		key.Base = uint64(start)
	}
	return rdma.Grant{Key: key, Revoke: func() {
		if err := reg.close(); err != nil {
			d.drop("region_not_closed")
			d.cfg.Logger.Error("the provider did not close a region to a peer", "peer", l.remote, "error", err)
		}
		pin.Unpin()
	}}, nil
}

// Nothing is registered until a peer asks for it.

func (*device) Pin([]byte, region.Access) (any, error) { return nil, nil }
func (*device) Unpin(any)                              {}
func (*device) Attach(*region.Region)                  {}
func (*device) Detach(*region.Region)                  {}
