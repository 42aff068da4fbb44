package engine

import (
	"context"
	"errors"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

// maxNotify is the most that a WriteNotify, write and message together, sends as one frame.
const maxNotify = 4 << 10

var verbs = [...]transport.Verb{
	Write: transport.Write, WriteNotify: transport.Write, Read: transport.Read,
	FetchAdd: transport.FetchAdd, CompareSwap: transport.CompareSwap,
}

// prepareAccess fills op.rma, unless the key itself shows that the peer would refuse.
func (op *Op) prepareAccess() error {
	r, verb, n := &op.rma, verbs[op.Kind], len(op.Buf)
	*r = transport.RMA{} // A full literal would be built aside and copied, which stalls the processor.
	r.Verb, r.Offset, r.Buf, r.Operand, r.Expect, r.Owner = verb, uint64(op.Offset), op.Buf, op.Operand, op.Expect, op
	if r.Ref = *op.Key.Ref(); verb.Needs() == region.Atomic {
		r.Buf, n = nil, region.WordSize
	}
	if op.Pieces == nil {
		return checkAccess(&op.Key, op.Offset, n, verb.Needs())
	}
	for i := range op.Pieces {
		piece := &op.Pieces[i]
		if err := checkAccess(&piece.Key, piece.Offset, len(piece.Buf), verb.Needs()); err != nil {
			return inPiece(i, err)
		}
	}
	return nil
}

func checkAccess(key *region.Key, offset int64, n int, need region.Access) error {
	_, length, rights := key.Parts()
	switch verdict := region.Check(length, rights, uint64(offset), uint64(n), need); {
	case verdict == region.OK:
		return nil
	case *key == region.Key{}:
		return transport.Faultf(region.ErrBadKey, "the key is zero").Try("use the Key of the peer's Region")
	case verdict == region.OutOfRange:
		return transport.Faultf(region.ErrRange, "%d bytes at offset %d lie outside the region of %d bytes", n, offset, length).
			Try("keep offset plus length within the key's Len")
	default:
		return transport.VerdictError(verdict)
	}
}

// accessBefore tells whether an access older than order has yet to end.
func (p *Peer) accessBefore(order uint64) bool {
	oldest := p.accesses.First()
	return oldest != nil && oldest.order < order
}

func (p *Peer) trackAccess(op *Op) {
	p.counts.Accesses++
	p.accesses.Push(&op.accessLink, op)
}

func (p *Peer) addAccess(op *Op) {
	op.stage, op.after = held, p.fence
	p.trackAccess(op)
	if p.fenced == nil {
		p.fenced = op
	}
}

func (p *Peer) startAccesses() {
	for op := p.fenced; op != nil && !p.accessBefore(op.after); op = p.fenced {
		p.fenced = op.accessLink.Next()
		op.stage = accessing
		p.startAccess(op)
	}
}

func (p *Peer) dropAccess(op *Op) {
	if p.fenced == op {
		p.fenced = op.accessLink.Next()
	}
	op.accessLink.Remove()
}

// completed takes the outcome in op.rma.
func (p *Peer) completed(op *Op) {
	op.transfer.place = nowhere
	if op.stage == fetching {
		p.fetched(op)
		return
	}
	if op.whole != nil {
		p.partCompleted(op)
		return
	}
	p.dropAccess(op)
	err := op.rma.Err
	if err == nil {
		p.counts.started(op.rma.Verb.Needs(), op.Len())
	}
	switch {
	case err != nil:
		if op.cancelled != nil && (errors.Is(err, context.Canceled) || errors.Is(err, transport.ErrClosed)) {
			err = op.cancelled
		} else if p.err != nil && errors.Is(err, transport.ErrClosed) {
			err = p.err
		}
		op.InDoubt = op.rma.InDoubt
		op.finish(err)
	case op.Kind != WriteNotify:
		op.Value = op.rma.Result
		op.finish(nil)
	case op.cancelled != nil:
		op.InDoubt = true
		op.finish(op.cancelled)
	default:
		op.stage, op.placed = queued, true
	}
	p.pump()
}

// tryNotify sends a small WriteNotify as one frame, if nothing is in its way.
func (p *Peer) tryNotify(op *Op) bool {
	if p.state != open || p.blocked || p.outbox.Len() > 0 || p.accesses.Len() > 0 || op.Pieces != nil ||
		len(op.Buf)+len(op.Msg) > maxNotify || !p.affords(op.Msg) {
		return false
	}
	f := frame{kind: frameNotify, tag: op.Tag, data: op.Data, ref: op.rma.Ref, offset: op.rma.Offset, inset: op.Buf, body: op.Msg}
	if !p.putFrame(&f) {
		return false
	}
	p.spend(len(op.Msg))
	p.trackAccess(op)
	op.stage, p.notifying = notifying, op
	return true
}

func (p *Peer) onNotify(f *frame) {
	if !p.charge(len(f.body)) {
		return
	}
	mem, verdict := p.resolve(&f.ref, f.offset, uint64(len(f.inset)), region.Write)
	if verdict == region.OK {
		verdict = region.Copy(mem, f.inset)
	}
	if verdict == region.OK {
		p.deliver(f.tag, f.data, f.body)
	} else {
		p.refund(len(f.body) + overhead)
	}
	p.control(frame{kind: framePlaced, code: uint64(verdict)})
}

func (p *Peer) onPlaced(f *frame) {
	op := p.notifying
	if op == nil {
		p.violated("it answered a write that was never sent")
		return
	}
	p.notifying = nil
	p.dropAccess(op)
	if op.InDoubt = f.code == uint64(region.Faulted); f.code == uint64(region.OK) {
		p.counts.started(region.Write, len(op.Buf))
	}
	op.finish(transport.VerdictError(region.Verdict(min(f.code, 255))))
	p.pump()
}

// abandonNotify ends op although its frame is on its way. A stand-in fences off
// later accesses, which could otherwise overtake the frame and be overwritten by it.
func (p *Peer) abandonNotify(op *Op) {
	standIn := &Op{order: op.order}
	p.dropAccess(op)
	p.accesses.Insert(&standIn.accessLink, standIn, olderOp)
	p.notifying, p.fence = standIn, p.engine.next()
	op.InDoubt = true
	op.finish(op.cancelled)
}

func olderOp(a, b *Op) bool { return a.order < b.order }
