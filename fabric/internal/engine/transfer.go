package engine

import (
	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

// The bytes of a long access go in data frames of bounded size, straight from the
// program's memory, and other frames pass between them. bulk.go has a faster way.

// transfers are those with data to send. The oldest sends every other frame, so
// that they end one by one, and all take turns for the rest, so that a short one
// passes a long one.
type transfers struct {
	list container.List[transfer]
	// turn is whose turn is next, or nil for the oldest's. oldestSent is whether that sent the last frame.
	turn       *transfer
	oldestSent bool
	unsent     int
}

func (q *transfers) add(t *transfer) {
	q.list.Push(&t.link, t)
	t.queue, q.unsent = q, q.unsent+t.length-t.moved
}

func (q *transfers) next() *transfer {
	if q.oldestSent && q.turn != nil {
		return q.turn
	}
	return q.list.First()
}

// sent accounts for n bytes of t, which next has returned.
func (q *transfers) sent(t *transfer, n int) {
	if q.oldestSent {
		q.turn = t.link.Next()
	}
	t.touched = true
	if t.moved, q.unsent, q.oldestSent = t.moved+n, q.unsent-n, !q.oldestSent; t.moved == t.length {
		q.remove(t)
	}
}

func (q *transfers) remove(t *transfer) {
	if q.turn == t {
		q.turn = t.link.Next()
	}
	t.queue, q.unsent = nil, q.unsent-(t.length-t.moved)
	t.link.Remove()
}

// transfer is the progress of an access: of op, or if that is nil of the peer's.
type transfer struct {
	op      *Op
	place   place
	slot    uint8
	lent    bool // the transport has been given memory of op
	touched bool // some bytes may have reached their destination
	// moved counts the bytes sent, or those that have arrived without a gap.
	length, moved int
	// piece and extent are those last used.
	piece, extent int
	queue         *transfers
	link          container.Link[transfer] // in queue, or among those without a slot or the pushed fetches
	chunkState

	// The peer's access is to this memory.
	need    region.Access
	extents []extent
}

// extent is a part of a region. It ends at the offset end of its transfer.
type extent struct {
	ref         region.Ref
	offset      uint64
	length, end int
}

// place is where an operation's access is.
type place uint8

const (
	nowhere place = iota
	inTransport
	awaitingSlot
	inSlot
	inParts // see pieces.go
	inPush  // see push.go
)

// extentAt finds the extent that holds the byte at offset, or else the last.
func (t *transfer) extentAt(offset int) int {
	if t.extent > 0 && t.extents[t.extent-1].end > offset {
		t.extent = 0
	}
	for t.extent < len(t.extents)-1 && t.extents[t.extent].end <= offset {
		t.extent++
	}
	return t.extent
}

// memory returns as much of t's memory from offset on as is contiguous, and the
// owner by which that is revoked. It is nil if its region has been closed.
func (p *Peer) memory(t *transfer, offset int) (run []byte, owner any) {
	if op := t.op; op != nil {
		if op.rma.Buf != nil {
			return op.rma.Buf[offset:], t
		}
		run = op.Pieces.At(offset, &t.piece)
		return run[:min(len(run), t.length-offset)], t
	}
	x := &t.extents[t.extentAt(offset)]
	r := p.engine.regions.Find(&x.ref)
	if r == nil {
		return nil, nil
	}
	if r.User == nil {
		r.User = p
	} else if r.User != p {
		r.User = p.engine
	}
	left := x.end - offset
	run = r.At(int(x.offset)+x.length-left, &t.piece)
	return run[:min(len(run), left)], r
}

// nextRun is memory for the bytes that move next. While they do, those of the following
// piece are fetched, where the processor would not look by itself.
func (p *Peer) nextRun(t *transfer) (run []byte, owner any) {
	run, owner = p.memory(t, t.moved)
	if after := t.moved + len(run); after < t.length && len(run) <= transport.MaxData {
		piece, extent := t.piece, t.extent
		following, _ := p.memory(t, after)
		region.Prefetch(following)
		t.piece, t.extent = piece, extent
	}
	return run, owner
}

func (p *Peer) queueTransfer(t *transfer) {
	p.transfers.add(t)
	p.sendData()
}

// stopTransfer moves no more of t, and takes its memory back from the transports.
func (p *Peer) stopTransfer(t *transfer) {
	if t.queue != nil {
		t.queue.remove(t)
	}
	if t.link.Remove(); t.lent {
		p.data.Revoke(t, region.BadKey)
	}
	if t.label != 0 {
		p.stopChunks(t)
	}
	t.place, t.lent = nowhere, false
}

// sendData hands the transport data frames for as long as it takes them.
func (p *Peer) sendData() {
	for t := p.transfers.next(); t != nil && p.state == open && len(p.backlog) == 0 && !p.messageFirst; t = p.transfers.next() {
		if t.label != 0 && p.bulk.Ready() {
			p.transfers.remove(t)
			p.queueChunks(t)
			continue
		}
		source, owner := p.nextRun(t)
		if source == nil {
			p.endServing(t, region.BadKey, 0)
			continue
		}
		n, verdict := p.putData(t, source, owner)
		switch {
		case verdict != region.OK && t.op != nil:
			p.abandon(t.op, transport.ErrBuffer)
			continue
		case verdict != region.OK:
			p.endServing(t, verdict, 0)
			continue
		case n == 0:
			return
		}
		t.lent, p.engine.queued = t.op != nil && p.data != nil, true
		p.transfers.sent(t, n)
		if t.label != 0 {
			p.bulk.Demand(n)
		}
		if t.op == nil && t.moved == t.length {
			p.endServing(t, region.OK, 0)
		}
	}
}

// putData sends the start of t's data as one frame if there is room, and returns its length.
func (p *Peer) putData(t *transfer, data []byte, owner any) (n int, verdict region.Verdict) {
	kind := frameReadData
	if t.op != nil {
		kind = frameWriteData
	}
	head, sent := le.AppendUint32(p.engine.head[:0], uint32(kind)), false
	if p.data != nil {
		n = min(len(data), transport.MaxData)
		sent = p.data.SendData(finishHead(head, uint64(t.slot), n), data[:n], owner, p.transfers.unsent-n)
	} else {
		n = min(len(data), MaxEager)
		verdict = region.Guard(func() { sent = p.conn.Send(finishHead(head, uint64(t.slot), n), data[:n]) })
	}
	if !sent {
		return 0, verdict
	}
	p.streamEnd += uint64(headerSize + n)
	return n, verdict
}

// revoke takes a region's memory back from the transports that may still hold it.
func (e *Engine) revoke(r *region.Region) {
	revoke := func(p *Peer) {
		if p.data != nil && p.state != ended {
			p.data.Revoke(r, region.BadKey)
		}
		if p.bulk != nil {
			p.bulk.Revoke(r)
		}
	}
	switch user := r.User.(type) {
	case *Peer:
		revoke(user)
	case *Engine:
		for s := range e.services.All {
			for p := range s.peers.All {
				revoke(p)
			}
		}
	}
}

// onData takes n bytes of the data frame that h starts.
func (p *Peer) onData(h header, data []byte, n int, cause region.Verdict) {
	switch {
	case p.state < open:
		p.violated("it did not begin with a greeting")
	case p.state > open || n == 0:
	case h.kind() == frameWriteData:
		p.onWriteData(h.slot(), data, n, cause)
	default:
		p.onReadData(h.slot(), data, n, cause)
	}
}

// placeData copies the next bytes of t to its memory. A region is found anew each time, so
// closing it stops a write at once. theirs says that it was data that faulted.
func (p *Peer) placeData(t *transfer, data []byte) (verdict region.Verdict, theirs bool) {
	if t.label != 0 {
		p.bulk.Demand(len(data))
	}
	for len(data) > 0 {
		run, _ := p.nextRun(t)
		if run == nil {
			return region.BadKey, false
		}
		n := min(len(run), len(data))
		if t.touched = true; region.Copy(run, data[:n]) != region.OK {
			return region.Faulted, !region.Readable(data[:n])
		}
		t.moved, data = t.moved+n, data[n:]
	}
	t.closeGaps()
	return region.OK, false
}
