//go:build verbs && linux && cgo

package verbs

import (
	"encoding/binary"
	"errors"

	"github.com/xfab-io/xfab/fabric/internal/backend"
	"github.com/xfab-io/xfab/fabric/internal/hardware"
	"github.com/xfab-io/xfab/fabric/verbs/internal/ibv"
	"github.com/xfab-io/xfab/internal/region"
)

// Post copies a short transfer through a registered buffer, and gives the
// device a long one in place.
func (l *link) Post(t *hardware.Transfer) (bool, error) {
	w := ibv.Work{RemoteAddr: t.Addr, RemoteKey: uint32(t.Key)}
	size := region.WordSize
	switch t.Verb {
	case backend.Write:
		w.Opcode, size = ibv.Write, len(t.Buf)
	case backend.Read:
		w.Opcode, size = ibv.Read, len(t.Buf)
	case backend.FetchAdd:
		w.Opcode, w.CompareAdd = ibv.FetchAdd, t.Operand
	case backend.CompareSwap:
		w.Opcode, w.CompareAdd, w.Swap = ibv.CompareSwap, t.Expect, t.Operand
	}
	if t.Buf == nil && !l.atomics {
		return false, backend.Faultf(backend.ErrUnsupported, "%s or the peer's RDMA device has no atomics", l.adapter.name)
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
	if t.Verb == backend.Write {
		copy(b.bytes, t.Buf)
	}
	b.describe(&w, size)
	l.enqueue(request{transfer: t, buffer: b}, w)
	return true, nil
}

func (l *link) postInPlace(t *hardware.Transfer, w ibv.Work) (bool, error) {
	a := l.adapter
	p, err := a.pins.borrow(a.domain, t.Buf, t.Verb == backend.Read)
	if errors.Is(err, backend.ErrLimit) && len(a.pins.brief) > 0 {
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
func finish(t *hardware.Transfer, bounce buffer) {
	switch t.Verb {
	case backend.Read:
		copy(t.Buf, bounce.bytes)
	case backend.FetchAdd, backend.CompareSwap:
		t.Result = binary.NativeEndian.Uint64(bounce.bytes)
	}
}
