package engine

import (
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

// Messages and flushes leave a peer's outbox in order, each once the accesses
// posted before it have ended, unless it is Unordered. Accesses do not wait for
// messages, so a receiver that is full never holds up RMA.

// TrySend sends an eager message without an Op, if nothing is in its way.
func (p *Peer) TrySend(tag, data uint64, payload []byte) bool {
	return p.state == open && p.outbox.Len() == 0 && p.accesses.Len() == 0 && p.affords(payload) && p.putEager(tag, data, payload)
}

func (p *Peer) affords(payload []byte) bool {
	return len(payload) <= MaxEager && p.credit >= len(payload)+overhead+reserve
}

func (p *Peer) putEager(tag, data uint64, payload []byte) bool {
	if p.owed > p.window/8 && !p.blocked {
		p.grantCredit() // It rides with the message, sooner than it would go alone.
	}
	head := le.AppendUint32(p.engine.head[:0], uint32(frameNextMessage))
	if tag != p.sentTag || data != 0 {
		head = appendTag(head[:0], frameMessage, tag, data)
	}
	if !p.put(head, payload) {
		return false
	}
	p.sentTag, p.lastEager = tag, p.spend(len(payload))
	return true
}

// spend accounts for a message that has left with n bytes in it, and returns its number.
func (p *Peer) spend(n int) uint64 {
	p.credit -= n + overhead
	p.counts.BytesSent += uint64(n)
	p.counts.Sent++
	return p.counts.Sent
}

func (p *Peer) post(op *Op) {
	p.pending.Push(&op.pendingLink, op)
	p.follow(op)
	if op.Fence {
		p.fence = op.order
	}
	switch op.Kind {
	case Send, Flush:
		op.stage = queued
		p.outbox.Push(&op.queueLink, op)
	case WriteNotify:
		if p.tryNotify(op) {
			return
		}
		p.outbox.Push(&op.queueLink, op)
		fallthrough
	default:
		p.addAccess(op)
	}
	p.pump()
}

// pump starts whatever has become free to go.
func (p *Peer) pump() {
	if p.state != open {
		return
	}
	p.startAccesses()
	for p.state == open && !p.blocked {
		op := p.outbox.First()
		if op == nil || !op.Unordered && p.accessBefore(op.order+1) || !p.emit(op) {
			return
		}
	}
}

// payload is the message that op sends.
func (op *Op) payload() []byte {
	if op.Kind == WriteNotify {
		return op.Msg
	}
	return op.Buf
}

// gathers tells whether op's message is in pieces, and not in its payload.
func (op *Op) gathers() bool { return op.Kind == Send && op.Pieces != nil }

func (op *Op) messageLen() int {
	if op.gathers() {
		return op.Len()
	}
	return len(op.payload())
}

// eager tells whether op's message may leave before its receive is posted.
func (op *Op) eager() bool { return op.messageLen() <= MaxEager && (!op.Sync || op.Kind != Send) }

// emit tries to send the first of the outbox, and reports whether it has left it.
func (p *Peer) emit(op *Op) bool {
	payload := op.payload()
	if op.gathers() && op.eager() {
		var verdict region.Verdict
		if payload, verdict = op.Pieces.Gather(p.engine.scratch[:0]); verdict != region.OK {
			op.finish(transport.ErrBuffer)
			return true
		}
		p.engine.scratch = payload
	}
	switch {
	case op.Kind == Flush:
		return p.putFlush(op)
	case op.eager() && p.affords(payload):
		if !p.putEager(op.Tag, op.Data, payload) {
			return false
		}
		op.finish(nil)
		return true
	case op.eager() && !p.full:
		p.starve(len(payload) + overhead + reserve)
	case p.credit < overhead:
		p.starve(overhead)
	default:
		return p.requestRendezvous(op)
	}
	return false
}

func (p *Peer) putFlush(op *Op) bool {
	if !p.putFrame(&frame{kind: frameFlush, number: p.flushCount + 1}) {
		return false
	}
	p.flushCount++
	op.stage, op.number = flushing, p.flushCount
	op.queueLink.Remove()
	p.flushes.Push(&op.queueLink, op)
	return true
}

func (p *Peer) onFlushed(f *frame) {
	p.endRoundTrip(f.number)
	for op := p.flushes.First(); op != nil && op.number <= f.number; op = p.flushes.First() {
		op.finish(nil)
	}
}
