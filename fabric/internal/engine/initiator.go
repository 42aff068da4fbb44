package engine

import (
	"context"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

// An access that the transport does not take goes as a request frame. It holds a
// slot until the target's one done frame, which bounds the target's work.

const (
	maxSlots = 256
	// maxInline is the most bytes that travel inside a request or a done frame.
	maxInline = 1 << 10
)

// initiator is this side's accesses to the peer's memory, by frames.
type initiator struct {
	// slots holds nil where the operation has ended before its done frame came.
	slots []slot
	free  []uint8
	// unslotted are the accesses that wait for a slot.
	unslotted container.List[transfer]
	// inDoubt counts the slots whose access has ended here and may yet change the peer's memory.
	inDoubt int
}

type slot struct {
	op             *Op
	taken, inDoubt bool
}

func (in *initiator) slotsTaken() int { return len(in.slots) - len(in.free) }

// slotAt returns the taken slot of that number, or nil.
func (in *initiator) slotAt(n uint64) *slot {
	if n < uint64(len(in.slots)) && in.slots[n].taken {
		return &in.slots[n]
	}
	return nil
}

// startAccess starts op.rma, after which completed follows.
func (p *Peer) startAccess(op *Op) {
	switch {
	case len(op.Pieces) > 0:
		op.transfer.place, op.piece = inParts, 0
		p.startParts(op)
	case op.Pieces != nil:
		p.engine.abandoned.Push(abandonedOp{p, op}) // with nothing to do, and no error
	case !p.offloadAccess(op):
		op.transfer = transfer{op: op, length: len(op.rma.Buf)}
		p.request(op)
	}
}

// offloadAccess reports whether the transport has taken op.rma.
func (p *Peer) offloadAccess(op *Op) bool {
	op.rma.Alone = p.slotsTaken() == 0
	if p.offload == nil || p.inDoubt > 0 || !p.offload.Post(&op.rma) {
		return false
	}
	op.transfer.place, p.engine.queued = inTransport, true
	return true
}

// request gives op a slot and sends its frame, or has it wait for one.
func (p *Peer) request(op *Op) {
	t, r := &op.transfer, &op.rma
	if p.engine.queued = true; p.slotsTaken() == maxSlots {
		t.place = awaitingSlot
		p.unslotted.Push(&t.link, t)
		return
	}
	if last := len(p.free) - 1; last >= 0 {
		t.slot, p.free = p.free[last], p.free[:last]
	} else {
		t.slot, p.slots = uint8(len(p.slots)), append(p.slots, slot{})
	}
	p.slots[t.slot], t.place = slot{op: op, taken: true}, inSlot
	if t.length >= minBulk || t.moved > 0 || op.Pieces != nil || op.stage == fetching && op.fetching.gathered {
		p.requestList(op)
		return
	}
	f := frame{kind: frameRead, slot: uint64(t.slot), number: uint64(t.length), ref: r.Ref, offset: r.Offset}
	switch r.Verb {
	case transport.Read:
		p.expectData(t)
	case transport.FetchAdd:
		f.kind, f.number = frameFetchAdd, r.Operand
	case transport.CompareSwap:
		f.kind, f.number, f.code = frameCompareSwap, r.Operand, r.Expect
	case transport.Write:
		if f.kind, f.body = frameWrite, r.Buf; p.putInline(&f) {
			t.moved, t.touched = t.length, t.length > 0
			return
		}
		f.body = nil
	}
	if p.queueFrame(&f); r.Verb == transport.Write && t.length > 0 {
		p.queueTransfer(t)
	}
}

// requestList sends the request that says more than the others can: several extents, a
// label for chunks, or where to resume.
func (p *Peer) requestList(op *Op) {
	t, r := &op.transfer, &op.rma
	f, kind := frame{kind: frameWriteList, slot: uint64(t.slot), number: uint64(t.moved), body: p.engine.scratch[:0]}, uint64(labelWrite)
	if r.Verb == transport.Read {
		f.kind, kind = frameReadList, labelRead
	}
	if op.whole == nil {
		f.body = appendExtent(f.body, &r.Ref, r.Offset, t.length)
	} else {
		for i := range op.Pieces {
			piece := &op.Pieces[i]
			f.body = appendExtent(f.body, piece.Key.Ref(), uint64(piece.Offset), len(piece.Buf))
		}
	}
	if p.engine.scratch = f.body; t.length-t.moved >= minBulk && !t.framesOnly && p.hasBulk() {
		p.requested++
		f.code, t.label = p.requested, newLabel(kind, t.slot, p.requested)
	}
	if r.Verb == transport.Read && (t.label == 0 || !p.bulk.Ready()) {
		p.expectData(t)
	}
	switch p.queueFrame(&f); {
	case r.Verb == transport.Write && t.moved < t.length:
		p.queueTransfer(t)
	case t.label != 0:
		p.expectChunks()
	}
}

func (p *Peer) expectData(t *transfer) {
	if t.length > maxInline {
		if c, ok := p.conn.(transport.Scheduler); ok {
			c.Expect(t.length - t.moved)
		}
	}
}

// putInline sends f with its body of the program's memory, if that is short,
// readable and need not wait.
func (p *Peer) putInline(f *frame) (sent bool) {
	if len(f.body) <= maxInline && !p.blocked {
		region.Guard(func() { sent = p.putFrame(f) })
	}
	return sent
}

// The bits of a done frame's number, after a read or write that did not succeed. Above them
// is the extent that failed, or with doneAgain how many bytes need not be sent again.
const (
	donePlaced   = 1 << iota // some bytes were placed
	doneSkipped              // it was the initiator's bytes that were missing
	doneAgain                // chunks of a write were lost
	doneByFrames             // or bad

	doneBits = iota
)

func (p *Peer) onDone(f *frame) {
	s := p.slotAt(f.slot)
	if s == nil {
		p.violated("it answered an access that was never asked for")
		return
	}
	switch op := s.op; {
	case op == nil:
		p.freeSlot(uint8(f.slot))
	case f.number&doneAgain != 0 && op.transfer.label&labelKind == labelWrite && f.number>>doneBits <= uint64(op.transfer.moved):
		t := &op.transfer
		p.stopTransfer(t)
		p.freeSlot(t.slot)
		t.moved, t.framesOnly, t.restarted = int(f.number>>doneBits), f.number&doneByFrames != 0, true
		p.request(op)
	case p.takeOutcome(op, f):
		p.stopTransfer(&op.transfer) // before its slot is another's
		p.freeSlot(uint8(f.slot))
		p.completed(op)
	default:
		p.violated("its answer does not fit the access")
	}
}

func (p *Peer) freeSlot(n uint8) {
	if p.slots[n].inDoubt {
		p.inDoubt--
	}
	p.slots[n], p.free = slot{}, append(p.free, n)
	if next := p.unslotted.First(); next != nil {
		next.link.Remove()
		p.request(next.op)
	}
}

// takeOutcome fills in op.rma from its done frame, and reports whether that fits.
func (p *Peer) takeOutcome(op *Op, f *frame) bool {
	t, r := &op.transfer, &op.rma
	r.Err, r.Result = transport.VerdictError(region.Verdict(min(f.code, 255))), f.number
	if r.Err != nil && op.whole != nil {
		op.piece += int(min(f.number>>doneBits, uint64(len(op.Pieces)-1)))
	}
	switch {
	case r.Err != nil && r.Verb == transport.Write:
		if r.InDoubt = f.number&donePlaced != 0 || t.restarted; f.number&doneSkipped != 0 {
			r.Err = transport.ErrBuffer
		}
	case r.Err != nil:
		r.InDoubt = t.touched
	case r.Verb == transport.Read && (t.moved+len(f.body) != t.length || len(f.body) > len(r.Buf)):
		return false
	case r.Verb == transport.Read && len(f.body) > 0 && region.Copy(r.Buf[t.moved:], f.body) != region.OK:
		r.Err, r.InDoubt = transport.ErrBuffer, true
	}
	return true
}

// onReadData places n bytes of a long read. If they are skipped, data is nil.
func (p *Peer) onReadData(slot uint64, data []byte, n int, cause region.Verdict) {
	s := p.slotAt(slot)
	if s != nil && s.op == nil {
		return
	}
	if s == nil || s.op.rma.Verb != transport.Read || n > s.op.transfer.length-s.op.transfer.moved {
		p.violated("it sent data that was not asked for")
		return
	}
	t := &s.op.transfer
	theirs := true
	if cause == region.OK {
		cause, theirs = p.placeData(t, data)
	}
	switch {
	case cause == region.OK:
		p.checkArrived(t)
	case theirs:
		p.abandon(s.op, transport.VerdictError(cause))
	default:
		p.abandon(s.op, transport.ErrBuffer)
	}
}

func (p *Peer) cancelAccess(op *Op) {
	p.engine.queued = true
	switch {
	case op.transfer.place == inParts:
		p.stopParts(op, context.Canceled)
	case op.transfer.place != inTransport:
		p.abandon(op, context.Canceled)
	case !p.hungUp: // otherwise it is ending anyway
		p.offload.Cancel(&op.rma)
	}
}

// abandon fails op at the end of this or the next Poll, without the peer's answer.
// Whatever is posted afterwards follows its frames, and so takes effect after it.
func (p *Peer) abandon(op *Op, err error) {
	t, r := &op.transfer, &op.rma
	if t.place == nowhere {
		return
	}
	if r.Err, r.InDoubt = err, t.touched; op.whole != nil {
		op.piece += op.Pieces.Seek(t.piece, t.moved)
	}
	if t.place == inSlot {
		if p.slots[t.slot].op = nil; r.Verb != transport.Read {
			p.slots[t.slot].inDoubt = true
			p.inDoubt++
		}
		r.InDoubt = t.touched || r.Verb.Needs() == region.Atomic
		if t.length > 0 && p.state == open {
			p.queueFrame(&frame{kind: frameCancel, slot: uint64(t.slot)})
		}
	}
	p.stopTransfer(t)
	p.engine.abandoned.Push(abandonedOp{p, op})
}

type abandonedOp struct {
	peer *Peer
	op   *Op
}

func (e *Engine) completeAbandoned() {
	for e.abandoned.Len() > 0 {
		a := e.abandoned.Pop()
		e.events++
		a.peer.completed(a.op)
	}
	e.abandoned.Trim()
}

// abandonAll fails every access, as no answer will be read any more.
func (p *Peer) abandonAll(why error) {
	for _, s := range p.slots {
		if s.op != nil {
			p.abandon(s.op, why)
		}
	}
	for t := range p.unslotted.All {
		p.abandon(t.op, why)
	}
	if p.bulk != nil {
		for t := range p.bulk.pushedFetches.All {
			p.abandon(t.op, why)
		}
	}
}
