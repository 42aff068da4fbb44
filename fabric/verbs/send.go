//go:build verbs && linux && cgo

package verbs

import (
	"encoding/binary"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport/rdma"
	"github.com/xfab-io/xfab/fabric/verbs/internal/ibv"
)

const (
	// A packet is one send: frames, each after its length in 16 little-endian bits.
	prefixSize = 2
	// signalEvery bounds the requests that one completion stands for.
	signalEvery = 16
	// packetsInFlight and bouncesInFlight bound the large buffers that one link
	// holds, so that a stalled peer leaves the pool to the others.
	packetsInFlight = 16
	bouncesInFlight = 16
)

// request is what a work request holds until it has completed.
type request struct {
	transfer *rdma.Transfer // nil for a packet
	buffer   buffer
	pinned   *pin
}

// sendQueue mirrors the device's. Requests are numbered from 0, and a device
// completes them in that order.
type sendQueue struct {
	requests []request  // a ring
	oldest   uint64     // the first that is not known to have completed
	signaled uint64     // one past the last that will raise a completion
	next     uint64     // the first that is unused
	batch    []ibv.Work // the last requests, which the device has yet to see
	// awaited is whether a request from signaled on holds something.
	awaited bool

	// packet is the request that still takes frames, if filled is not zero.
	packet uint64
	filled int

	packets, bounces int // large buffers held

	long    container.Queue[longTransfer]
	pinning bool // the worker has the first of long

	listed  bool // in device.unsent
	blocked bool // waits for a completion of its own
	waiting bool // in adapter.waiters
}

func (q *sendQueue) requestAt(number uint64) *request {
	return &q.requests[number%uint64(len(q.requests))]
}

func (l *link) Send(head, body []byte) bool {
	size := prefixSize + len(head) + len(body)
	if !l.extendPacket(size) && !l.startPacket(size) {
		return false
	}
	frame := l.requestAt(l.packet).buffer.bytes[l.filled:]
	binary.LittleEndian.PutUint16(frame, uint16(size-prefixSize))
	copy(frame[prefixSize:], head)
	copy(frame[prefixSize+len(head):], body)
	l.filled += size
	return true
}

// extendPacket reports whether the open packet has, or was given, room for size more bytes.
func (l *link) extendPacket(size int) bool {
	if l.filled == 0 || l.filled+size > largeSize {
		return false
	}
	r := l.requestAt(l.packet)
	if l.filled+size <= len(r.buffer.bytes) {
		return true
	}
	larger, ok := l.take(largeSize, &l.packets, packetsInFlight)
	if ok {
		copy(larger.bytes, r.buffer.bytes[:l.filled])
		l.adapter.small.Put(r.buffer)
		l.adapter.wakeWaiters()
		r.buffer = larger
	}
	return ok
}

func (l *link) startPacket(size int) bool {
	if !l.hasRoom(len(l.requests)) {
		return false
	}
	b, ok := l.take(size, &l.packets, packetsInFlight)
	if ok {
		l.sealPacket()
		l.packet = l.next
		l.enqueue(request{buffer: b}, ibv.Work{Opcode: ibv.Send})
	}
	return ok
}

func (l *link) sealPacket() {
	if l.filled > 0 {
		w := &l.batch[len(l.batch)-int(l.next-l.packet)]
		l.requestAt(l.packet).buffer.describe(w, l.filled)
		l.filled = 0
	}
}

// hasRoom reports whether the link, kept to depth requests, may make another.
// If not, Writable will follow.
func (l *link) hasRoom(depth int) bool {
	a := l.adapter
	if l.next-l.oldest >= uint64(depth) {
		l.blocked = true
		return false
	}
	// The last quarter is for links that wait for nothing, so that stalled
	// peers cannot silence the healthy ones.
	waiting := l.signaled > l.oldest || len(l.batch) > 0
	if a.outstanding >= a.room || waiting && a.outstanding >= a.room/4*3 {
		a.awaitShared(l)
		return false
	}
	return true
}

// take returns a buffer for size bytes, and counts a large one in held. If
// there is none to be had, Writable will follow.
func (l *link) take(size int, held *int, limit int) (buffer, bool) {
	from := &l.adapter.small
	if size > smallSize {
		if *held >= limit {
			l.blocked = true
			return buffer{}, false
		}
		from = &l.adapter.large
	}
	b, ok, _ := from.Get() // a pool that cannot grow has buffers in use
	if !ok {
		l.adapter.awaitShared(l)
	} else if size > smallSize {
		*held++
	}
	return b, ok
}

func (l *link) enqueue(r request, w ibv.Work) {
	w.ID = l.next
	*l.requestAt(l.next) = r
	l.next++
	l.adapter.outstanding++
	l.batch = append(l.batch, w)
	l.schedule()
}

func (l *link) schedule() {
	if !l.listed {
		l.listed = true
		l.device.unsent = append(l.device.unsent, l)
	}
}

// transmit posts the batch in one call, asking for as few completions as will do.
func (l *link) transmit() {
	if l.closed || l.failure != nil || !l.established || len(l.batch) == 0 {
		return
	}
	l.sealPacket()
	a := l.adapter
	// A request that is never signaled keeps its room until a later one is.
	crowded := a.outstanding > a.room/2 || l.blocked || l.waiting
	for i := range l.batch {
		w := &l.batch[i]
		r := l.requestAt(w.ID)
		if int(w.Length) <= min(l.qp.MaxInline, smallSize) && (w.Opcode == ibv.Send || w.Opcode == ibv.Write) {
			w.Flags |= ibv.Inline
		}
		l.awaited = l.awaited || r.transfer != nil || w.Flags&ibv.Inline == 0
		last := i == len(l.batch)-1
		// Each long request is signaled, so that the next is posted before the queue runs dry.
		if last && (l.awaited || crowded) || w.Length > largeSize/2 || w.ID+1-l.signaled >= uint64(min(signalEvery, len(l.requests)/4)) {
			w.Flags |= ibv.Signaled
			l.signaled, l.awaited = w.ID+1, false
		}
	}
	if err := l.qp.Post(l.batch); err != nil {
		l.fail(explain("post to "+a.name, err))
	}
	for i := range l.batch {
		if w := &l.batch[i]; w.Flags&ibv.Inline != 0 {
			l.release(l.requestAt(w.ID))
		}
	}
	l.batch = l.batch[:0]
}

// completed retires the request that c names, and all before it.
func (l *link) completed(c ibv.Completion) {
	if c.Status != ibv.Success {
		l.fail(explainStatus(l.remote, l.adapter.name, c.Status))
		return
	}
	for l.oldest <= c.ID {
		t := l.requestAt(l.oldest).transfer
		if t != nil {
			finish(t, l.requestAt(l.oldest).buffer)
		}
		l.retireOldest()
		if t != nil {
			if l.events.Done(t); l.closed {
				return
			}
		}
	}
	if l.blocked {
		l.blocked = false
		l.writable()
	}
}

func (l *link) retireOldest() {
	r := l.requestAt(l.oldest)
	l.release(r)
	r.transfer = nil
	l.oldest++
	l.adapter.outstanding--
}

// release gives back the memory of a request that the device is done with.
func (l *link) release(r *request) {
	a := l.adapter
	switch {
	case r.pinned != nil:
		r.pinned.release()
	case len(r.buffer.bytes) == smallSize:
		a.small.Put(r.buffer)
	case len(r.buffer.bytes) == largeSize:
		a.large.Put(r.buffer)
		if r.transfer != nil {
			l.bounces--
		} else {
			l.packets--
		}
	}
	r.buffer, r.pinned = buffer{}, nil
	a.wakeWaiters()
}

// abandon retires everything, once the queue pair is gone.
func (l *link) abandon() {
	for l.oldest < l.next {
		l.retireOldest()
	}
	for l.long.Len() > 0 {
		if t := l.long.Pop(); t.pinned != nil {
			t.pinned.release()
		}
	}
	l.requests, l.batch = nil, nil
}
