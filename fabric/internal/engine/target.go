package engine

import (
	"sync"

	"github.com/xfab-io/xfab/internal/region"
)

// The target serves the peer's request frames, and answers each with one done frame.
// Only a read that it has sent whole, with chunks among it, needs none.

var servedTransfers = sync.Pool{New: func() any { return new(transfer) }}

const malformedRequest = "it sent a malformed request"

// served returns the long access that the peer has in a slot, or nil.
func (p *Peer) served(slot uint64) *transfer {
	if slot < uint64(len(p.serving)) {
		return p.serving[slot]
	}
	return nil
}

// vacate tells whether a slot is free for a new request, which shows that such a read has arrived.
func (p *Peer) vacate(slot uint64) bool {
	t := p.served(slot)
	if t != nil && t.need == region.Read && t.moved == t.length {
		p.stopServing(t)
		return true
	}
	return t == nil
}

// find returns the region that a request of p's names, if it allows the access.
func (p *Peer) find(ref *region.Ref, offset, length uint64, need region.Access) (*region.Region, region.Verdict) {
	r := p.engine.regions.Find(ref)
	if r == nil || p.messagesOnly && !r.Lent {
		return nil, region.BadKey
	}
	return r, region.Check(uint64(r.Len()), r.Access, offset, length, need)
}

// resolve is find for contiguous memory. It counts the access, unless that reads a long message.
func (p *Peer) resolve(ref *region.Ref, offset, length uint64, need region.Access) ([]byte, region.Verdict) {
	r, verdict := p.find(ref, offset, length, need)
	switch {
	case verdict != region.OK:
		return nil, verdict
	case r.Pieces != nil:
		return nil, region.Denied
	case !r.Lent:
		p.counts.served(need, 1, int(length))
	}
	return r.Bytes[offset:][:length:length], region.OK
}

// serve checks a request and carries it out, or begins to.
func (p *Peer) serve(f *frame) {
	length, need := uint64(region.WordSize), region.Atomic
	switch f.kind {
	case frameWrite:
		length, need = f.number, region.Write
	case frameRead:
		length, need = f.number, region.Read
	}
	if !p.vacate(f.slot) || length > MaxSize || len(f.body) > 0 && uint64(len(f.body)) != length {
		p.violated(malformedRequest)
		return
	}
	memory, verdict := p.resolve(&f.ref, f.offset, length, need)
	done := frame{kind: frameDone, slot: f.slot}
	switch {
	case verdict != region.OK || length == 0:
	case f.kind == frameFetchAdd:
		done.number, verdict = region.TryFetchAdd(memory, f.number)
	case f.kind == frameCompareSwap:
		done.number, verdict = region.TryCompareSwap(memory, f.code, f.number)
	case f.kind == frameWrite && len(f.body) > 0:
		done.number, verdict = donePlaced, region.Copy(memory, f.body)
	case f.kind == frameWrite:
		p.beginServing(f.slot, need).addExtent(&f.ref, f.offset, length)
		return
	default:
		if done.body = memory; !p.putInline(&done) {
			t := p.beginServing(f.slot, need)
			t.addExtent(&f.ref, f.offset, length)
			p.queueTransfer(t)
		}
		return
	}
	done.code = uint64(verdict)
	p.queueAnswer(&done)
}

// serveList is serve for a request that lists its extents. It moves nothing unless all are allowed.
func (p *Peer) serveList(f *frame) {
	if !p.vacate(f.slot) {
		p.violated(malformedRequest)
		return
	}
	need, kind := region.Read, uint64(labelRead)
	if f.kind == frameWriteList {
		need, kind = region.Write, labelWrite
	}
	if p.announced = max(p.announced, f.code); f.code != 0 && need == region.Write && p.hasBulk() {
		p.expectChunks() // if only to discard them
	}
	t, list := p.beginServing(f.slot, need), fieldReader{rest: f.body}
	counts := f.number == 0 // or else it goes on with an access that was counted
	for len(list.rest) > 0 {
		var ref region.Ref
		list.ref(&ref)
		offset, length := list.uvarint(), list.uvarint()
		if list.short || len(t.extents) == maxListed || length > uint64(MaxSize-t.length) {
			p.violated(malformedRequest)
			return
		}
		r, verdict := p.find(&ref, offset, length, need)
		if verdict != region.OK {
			p.finishServing(t, verdict, uint64(len(t.extents))<<doneBits)
			return
		}
		t.addExtent(&ref, offset, length)
		counts = counts && !r.Lent
	}
	if counts {
		p.counts.served(need, len(t.extents), t.length)
	}
	if f.number >= uint64(t.length) {
		p.finishServing(t, region.OK, 0)
		return
	}
	if t.moved = int(f.number); f.code != 0 && p.hasBulk() {
		t.label = newLabel(kind, t.slot, f.code)
	}
	if need == region.Read {
		p.queueTransfer(t)
	}
}

func (p *Peer) beginServing(slot uint64, need region.Access) *transfer {
	t := servedTransfers.Get().(*transfer)
	*t = transfer{slot: uint8(slot), need: need, extents: t.extents[:0]}
	if missing := int(slot) + 1 - len(p.serving); missing > 0 {
		p.serving = append(p.serving, make([]*transfer, missing)...)
	}
	p.serving[slot] = t
	return t
}

func (t *transfer) addExtent(ref *region.Ref, offset, length uint64) {
	t.length += int(length)
	t.extents = append(t.extents, extent{*ref, offset, int(length), t.length})
}

// endServing ends a long access, and tells the peer how and where.
func (p *Peer) endServing(t *transfer, verdict region.Verdict, bits uint64) {
	if t.touched {
		bits |= donePlaced
	}
	if bits&doneAgain != 0 {
		bits |= uint64(t.moved) << doneBits
	} else if verdict != region.OK {
		bits |= uint64(t.extentAt(t.moved)) << doneBits
	}
	p.finishServing(t, verdict, bits)
}

func (p *Peer) finishServing(t *transfer, verdict region.Verdict, number uint64) {
	done := frame{kind: frameDone, slot: uint64(t.slot), number: number, code: uint64(verdict)}
	p.stopServing(t)
	p.queueAnswer(&done)
}

func (p *Peer) stopServing(t *transfer) {
	p.stopTransfer(t)
	p.serving[t.slot] = nil
	servedTransfers.Put(t)
}

// onWriteData places n bytes of a long write. If they are skipped, data is nil.
func (p *Peer) onWriteData(slot uint64, data []byte, n int, cause region.Verdict) {
	switch t := p.served(slot); {
	case t == nil: // It has failed, and the peer did not know yet.
	case t.need != region.Write || n > t.length-t.moved:
		p.violated("it sent data that it had not announced")
	case cause != region.OK:
		p.endServing(t, cause, doneSkipped)
	default:
		switch verdict, theirs := p.placeData(t, data); {
		case theirs:
			p.endServing(t, verdict, doneSkipped)
		case verdict != region.OK:
			p.endServing(t, verdict, 0)
		default:
			p.checkArrived(t)
		}
	}
}

// onCancel drops a long access, unless that has ended and been answered already.
func (p *Peer) onCancel(f *frame) {
	if t := p.served(f.slot); t != nil {
		p.endServing(t, region.OK, 0)
	}
}
