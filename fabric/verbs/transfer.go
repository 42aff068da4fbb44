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
	if size > largeSize {
		l.postInPlace(t, w)
		return true, nil
	}
	if !l.hasTransferRoom() {
		return false, nil
	}
	b, ok := l.take(size, &l.bounces, bouncesInFlight)
	if !ok {
		return false, nil
	}
	if t.Verb == transport.Write && region.Copy(b.bytes, t.Buf) != region.OK {
		l.release(&request{transfer: t, buffer: b})
		return false, transport.ErrBuffer
	}
	b.describe(&w, size)
	l.enqueue(request{transfer: t, buffer: b}, w)
	return true, nil
}

// hasTransferRoom leaves the last quarter of the queue to frames.
func (l *link) hasTransferRoom() bool { return l.hasRoom(len(l.requests) / 4 * 3) }

// longTransfer waits for its buffer's registration, and then for room. The window bounds their number.
type longTransfer struct {
	*rdma.Transfer
	work   ibv.Work
	pinned *pin
}

func (l *link) postInPlace(t *rdma.Transfer, w ibv.Work) {
	w.Addr, w.Length = ibv.Address(t.Buf), uint32(len(t.Buf))
	l.long.Push(longTransfer{Transfer: t, work: w})
	l.postLong()
}

// postLong posts the long transfers that can be, in order.
func (l *link) postLong() {
	for l.long.Len() > 0 && !l.pinning {
		t := l.long.At(0)
		if t.pinned == nil {
			t.pinned = l.adapter.pins.find(spanOf(t.Buf, t.Verb == transport.Read))
		}
		if t.pinned == nil {
			l.pinFirst()
			return
		}
		if !l.hasTransferRoom() {
			return
		}
		t.work.LocalKey = t.pinned.memory.LocalKey
		l.enqueue(request{transfer: t.Transfer, pinned: t.pinned}, t.work)
		l.long.Drop()
	}
}

// pinFirst has the worker register the buffer of the first long transfer.
func (l *link) pinFirst() {
	a, t := l.adapter, l.long.At(0)
	mem, access := t.Buf, ibv.Access(0)
	if t.Verb == transport.Read {
		access = ibv.LocalWrite
	}
	var p *pin
	var err error
	l.pinning = true
	a.device.worker.Do(func() { p, err = a.pin(mem, access) }, func() {
		l.pinning = false
		switch {
		case l.closed:
			if err == nil {
				p.release()
			}
			return
		case err == nil:
			l.long.At(0).pinned, a.pins.temporary[p.span] = p, p
		case errors.Is(err, transport.ErrLimit) && len(a.pins.temporary)+a.pins.closing > 0:
			a.awaitShared(l) // other transfers will unlock theirs
			return
		default:
			failed := l.long.Pop()
			failed.Err = err
			l.events.Done(failed.Transfer)
		}
		l.postLong()
	})
}

// writable follows when there may be room again.
func (l *link) writable() {
	l.postLong()
	l.events.Writable()
}

// finish takes a completed transfer's result from its bounce buffer, if it had one.
func finish(t *rdma.Transfer, bounce buffer) {
	switch t.Verb {
	case transport.Read:
		if bounce.bytes != nil {
			t.Fill(bounce.bytes)
		}
	case transport.FetchAdd, transport.CompareSwap:
		t.Result = binary.NativeEndian.Uint64(bounce.bytes)
	}
}
