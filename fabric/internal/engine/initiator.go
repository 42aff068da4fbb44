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
	p.engine.queued, op.rma.Alone = true, p.slotsTaken() == 0
	op.transfer = transfer{op: op, length: len(op.rma.Buf)}
	if p.offload != nil && p.inDoubt == 0 && p.offload.Post(&op.rma) {
		op.transfer.place = inTransport
	} else {
		p.request(op)
	}
}

// request gives op a slot and sends its frame, or has it wait for one.
func (p *Peer) request(op *Op) {
	t, r := &op.transfer, &op.rma
	if p.slotsTaken() == maxSlots {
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
	f := frame{kind: frameRead, slot: uint64(t.slot), number: uint64(t.length), ref: r.Ref, offset: r.Offset}
	switch r.Verb {
	case transport.Read:
		if t.length > maxInline {
			if c, ok := p.conn.(transport.Scheduler); ok {
				c.Expect(t.length)
			}
		}
	case transport.FetchAdd:
		f.kind, f.number = frameFetchAdd, r.Operand
	case transport.CompareSwap:
		f.kind, f.number, f.code = frameCompareSwap, r.Operand, r.Expect
	case transport.Write:
		if f.kind, f.body = frameWrite, r.Buf; p.putInline(&f) {
			t.moved = t.length
			return
		}
		f.body = nil
	}
	if p.queueFrame(&f); r.Verb == transport.Write && t.length > 0 {
		p.queueTransfer(t)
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

// The bits of a done frame's number, after a write that failed.
const (
	donePlaced  = 1 << iota // some bytes were placed
	doneSkipped             // it was the initiator's bytes that were missing
)

func (p *Peer) onDone(f *frame) {
	s := p.slotAt(f.slot)
	if s == nil {
		p.violated("it answered an access that was never asked for")
		return
	}
	op := s.op
	if op != nil && !p.takeOutcome(op, f) {
		p.violated("its answer does not fit the access")
		return
	}
	if op != nil {
		p.stopTransfer(&op.transfer) // before its slot is another's
	}
	if s.inDoubt {
		p.inDoubt--
	}
	*s, p.free = slot{}, append(p.free, uint8(f.slot))
	if next := p.unslotted.First(); next != nil {
		next.link.Remove()
		p.request(next.op)
	}
	if op != nil {
		p.completed(op)
	}
}

// takeOutcome fills in op.rma from its done frame, and reports whether that fits.
func (p *Peer) takeOutcome(op *Op, f *frame) bool {
	t, r := &op.transfer, &op.rma
	r.Err, r.Result = transport.VerdictError(region.Verdict(min(f.code, 255))), f.number
	switch {
	case r.Err != nil && r.Verb == transport.Write:
		if r.InDoubt = f.number&donePlaced != 0; f.number&doneSkipped != 0 {
			r.Err = transport.ErrBuffer
		}
	case r.Err != nil:
		r.InDoubt = t.moved > 0
	case r.Verb == transport.Read && t.moved+len(f.body) != t.length:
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
	switch {
	case cause != region.OK:
		p.abandon(s.op, transport.VerdictError(cause))
	case region.Copy(s.op.rma.Buf[t.moved:], data) == region.OK:
		t.moved += n
	case region.Readable(data):
		t.moved += n
		p.abandon(s.op, transport.ErrBuffer)
	default:
		t.moved += n
		p.abandon(s.op, transport.VerdictError(region.Faulted))
	}
}

func (p *Peer) cancelAccess(op *Op) {
	p.engine.queued = true
	if op.transfer.place != inTransport {
		p.abandon(op, context.Canceled)
	} else if !p.hungUp { // otherwise it is ending anyway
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
	if r.Err = err; t.place == inSlot {
		if p.slots[t.slot].op = nil; r.Verb != transport.Read {
			p.slots[t.slot].inDoubt = true
			p.inDoubt++
		}
		r.InDoubt = t.moved > 0 || r.Verb.Needs() == region.Atomic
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
}
