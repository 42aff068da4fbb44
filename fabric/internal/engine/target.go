package engine

import (
	"sync"

	"github.com/xfab-io/xfab/internal/region"
)

// The target serves the peer's request frames, and answers each with one done frame.

var servedTransfers = sync.Pool{New: func() any { return new(transfer) }}

// served returns the long access that the peer has in a slot, or nil.
func (p *Peer) served(slot uint64) *transfer {
	if slot < uint64(len(p.serving)) {
		return p.serving[slot]
	}
	return nil
}

// resolve finds the memory that a request of p's names.
func (p *Peer) resolve(ref *region.Ref, offset, length uint64, need region.Access) ([]byte, region.Verdict) {
	if p.messagesOnly {
		if r := p.engine.regions.Find(ref); r == nil || !r.Lent {
			return nil, region.BadKey
		}
	}
	return p.engine.regions.Resolve(ref, offset, length, need)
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
	if p.served(f.slot) != nil || length > MaxSize || len(f.body) > 0 && uint64(len(f.body)) != length {
		p.violated("it sent a malformed request")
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
		p.beginServing(f, need)
		return
	default:
		if done.body = memory; !p.putInline(&done) {
			p.queueTransfer(p.beginServing(f, need))
		}
		return
	}
	done.code = uint64(verdict)
	p.queueAnswer(&done)
}

func (p *Peer) beginServing(f *frame, need region.Access) *transfer {
	t := servedTransfers.Get().(*transfer)
	*t = transfer{slot: uint8(f.slot), ref: f.ref, offset: f.offset, need: need, length: int(f.number)}
	if missing := int(f.slot) + 1 - len(p.serving); missing > 0 {
		p.serving = append(p.serving, make([]*transfer, missing)...)
	}
	p.serving[f.slot] = t
	return t
}

// endServing ends a long access, and tells the peer how.
func (p *Peer) endServing(t *transfer, verdict region.Verdict, bits uint64) {
	if t.moved > 0 {
		bits |= donePlaced
	}
	done := frame{kind: frameDone, slot: uint64(t.slot), number: bits, code: uint64(verdict)}
	p.stopTransfer(t)
	p.serving[t.slot] = nil
	servedTransfers.Put(t)
	p.queueAnswer(&done)
}

// onWriteData places n bytes of a long write. If they are skipped, data is nil.
// The region is found anew each time, so closing it stops the write at once.
func (p *Peer) onWriteData(slot uint64, data []byte, n int, cause region.Verdict) {
	t := p.served(slot)
	switch {
	case t == nil: // It has failed, and the peer did not know yet.
		return
	case t.need != region.Write || n > t.length-t.moved:
		p.violated("it sent data that it had not announced")
		return
	case cause != region.OK:
		p.endServing(t, cause, doneSkipped)
		return
	}
	memory, verdict := p.engine.regions.Resolve(&t.ref, t.offset+uint64(t.moved), uint64(n), region.Write)
	if verdict == region.OK {
		t.moved += n
		if verdict = region.Copy(memory, data); verdict != region.OK && !region.Readable(data) {
			p.endServing(t, verdict, doneSkipped)
			return
		}
	}
	if verdict != region.OK || t.moved == t.length {
		p.endServing(t, verdict, 0)
	}
}

// onCancel drops a long access, unless that has ended and been answered already.
func (p *Peer) onCancel(f *frame) {
	if t := p.served(f.slot); t != nil {
		p.endServing(t, region.OK, 0)
	}
}
