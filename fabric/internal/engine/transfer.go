package engine

import (
	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

// The bytes of a long access go in data frames of bounded size, straight from the
// program's memory, and other frames pass between them.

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

func (q *transfers) next() *transfer {
	if q.oldestSent && q.turn != nil {
		return q.turn
	}
	return q.list.First()
}

// sent accounts for a frame of n bytes of t, which next has returned.
func (q *transfers) sent(t *transfer, n int) {
	if q.oldestSent {
		q.turn = t.link.Next()
	}
	if t.moved, q.unsent, q.oldestSent = t.moved+n, q.unsent-n, !q.oldestSent; t.moved == t.length {
		q.remove(t)
	}
}

func (q *transfers) remove(t *transfer) {
	if q.turn == t {
		q.turn = t.link.Next()
	}
	q.unsent -= t.length - t.moved
	t.link.Remove()
}

// transfer is the progress of an access: of op, or if that is nil of the peer's.
type transfer struct {
	op            *Op
	place         place
	slot          uint8
	lent          bool // the transport has been given memory of op
	length, moved int
	link          container.Link[transfer] // among those with data to send, or without a slot

	// The peer's access is to this memory.
	need   region.Access
	ref    region.Ref
	offset uint64
}

// place is where an operation's access is.
type place uint8

const (
	nowhere place = iota
	inTransport
	awaitingSlot
	inSlot
)

func (p *Peer) queueTransfer(t *transfer) {
	p.transfers.list.Push(&t.link, t)
	p.transfers.unsent += t.length
	p.sendData()
}

// stopTransfer sends no more of t, and takes an operation's buffer back from the transport.
func (p *Peer) stopTransfer(t *transfer) {
	if t.link.Linked() && t.place != awaitingSlot {
		p.transfers.remove(t)
	}
	if t.link.Remove(); t.lent {
		p.data.Revoke(t, region.BadKey)
	}
	t.place, t.lent = nowhere, false
}

// sendData hands the transport data frames for as long as it takes them.
func (p *Peer) sendData() {
	for t := p.transfers.next(); t != nil && p.state == open && len(p.backlog) == 0 && !p.messageFirst; t = p.transfers.next() {
		kind, source, owner := p.source(t)
		if source == nil {
			p.endServing(t, region.BadKey, 0)
			continue
		}
		n, verdict := p.putData(kind, t.slot, source[t.moved:t.length], owner)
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
		if p.transfers.sent(t, n); t.op == nil && t.moved == t.length {
			p.endServing(t, region.OK, 0)
		}
	}
}

// putData sends the start of data as one frame if there is room, and returns its length.
func (p *Peer) putData(kind frameKind, slot uint8, data []byte, owner any) (n int, verdict region.Verdict) {
	head, sent := le.AppendUint32(p.engine.head[:0], uint32(kind)), false
	if p.data != nil {
		n = min(len(data), transport.MaxData)
		sent = p.data.SendData(finishHead(head, uint64(slot), n), data[:n], owner, p.transfers.unsent-n)
	} else {
		n = min(len(data), MaxEager)
		verdict = region.Guard(func() { sent = p.conn.Send(finishHead(head, uint64(slot), n), data[:n]) })
	}
	if !sent {
		n = 0
	}
	return n, verdict
}

// source returns t's memory, or nil if its region has been closed, with the owner
// by which that is revoked.
func (p *Peer) source(t *transfer) (kind frameKind, memory []byte, owner any) {
	if t.op != nil {
		return frameWriteData, t.op.rma.Buf, t
	}
	r := p.engine.regions.Find(&t.ref)
	if r == nil {
		return 0, nil, nil
	}
	if r.Reader == nil {
		r.Reader = p
	} else if r.Reader != p {
		r.Reader = p.engine
	}
	return frameReadData, r.Bytes[t.offset:], r
}

// revokeReads takes a region's memory back from the transports that may have yet to send it.
func (e *Engine) revokeReads(r *region.Region) {
	revoke := func(p *Peer) {
		if p.data != nil && p.state != ended {
			p.data.Revoke(r, region.BadKey)
		}
	}
	switch reader := r.Reader.(type) {
	case *Peer:
		revoke(reader)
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
