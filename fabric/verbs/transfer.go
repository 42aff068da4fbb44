//go:build verbs && linux && cgo

package verbs

import (
	"encoding/binary"
	"errors"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/rdma"
	"github.com/xfab-io/xfab/fabric/verbs/internal/ibv"
	"github.com/xfab-io/xfab/internal/region"
)

// Post copies a short transfer through a registered buffer, and gives the
// device a long one in place.
func (l *link) Post(t *rdma.Transfer) (bool, error) {
	w := ibv.Work{RemoteAddr: t.Addr, RemoteKey: uint32(t.Key)}
	size := region.WordSize
	switch t.Verb {
	case transport.Write:
		w.Opcode, size = ibv.Write, len(t.Buf)
	case transport.Read:
		w.Opcode, size = ibv.Read, len(t.Buf)
	case transport.FetchAdd:
		w.Opcode, w.CompareAdd = ibv.FetchAdd, t.Operand
	case transport.CompareSwap:
		w.Opcode, w.CompareAdd, w.Swap = ibv.CompareSwap, t.Expect, t.Operand
	}
	if t.Buf == nil && !l.atomics {
		return false, transport.Faultf(transport.ErrUnsupported, "%s or the peer's RDMA device has no atomics", l.adapter.name)
	}
	// The last quarter of the queue is for frames.
	if !l.hasRoom(len(l.requests) / 4 * 3) {
		return false, nil
	}
	if size > largeSize {
		return l.postInPlace(t, w)
	}
	b, ok := l.take(size, &l.bounces, bouncesInFlight)
	if !ok {
		return false, nil
	}
	if t.Verb == transport.Write {
		copy(b.bytes, t.Buf)
	}
	b.describe(&w, size)
	l.enqueue(request{transfer: t, buffer: b}, w)
	return true, nil
}

func (l *link) postInPlace(t *rdma.Transfer, w ibv.Work) (bool, error) {
	a := l.adapter
	p, err := a.pins.borrow(a.domain, t.Buf, t.Verb == transport.Read)
	if errors.Is(err, transport.ErrLimit) && len(a.pins.brief) > 0 {
		// Transfers in flight will unlock theirs.
		a.starve(l)
		return false, nil
	}
	if err != nil {
		return false, err
	}
	w.Addr, w.Length, w.LocalKey = ibv.Address(t.Buf), uint32(len(t.Buf)), p.memory.LocalKey
	l.enqueue(request{transfer: t, pinned: p}, w)
	return true, nil
}

// finish takes a completed transfer's result from its bounce buffer, if it had one.
func finish(t *rdma.Transfer, bounce buffer) {
	switch t.Verb {
	case transport.Read:
		copy(t.Buf, bounce.bytes)
	case transport.FetchAdd, transport.CompareSwap:
		t.Result = binary.NativeEndian.Uint64(bounce.bytes)
	}
}
