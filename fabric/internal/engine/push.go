package engine

import (
	"time"

	"github.com/xfab-io/xfab/internal/mono"
)

// To ask for a long message costs a round trip. So the sender pushes the chunks of a lone one
// right behind its rendezvous request, if the one before found its receive in time. They
// wait in the kernel for pushWait, and are then dropped: the message is read like any other.

const pushWait = 5 * time.Millisecond

// pushState is a peer's part in pushes.
type pushState struct {
	// mayPush is the peer's word that our last long message found its receive in time.
	mayPush bool

	// offeredAt dates the peer's latest rendezvous request.
	offeredAt mono.Time
	// pushed is the number of the message whose chunks wait, or zero.
	pushed uint64
	// pushTo is the fetch that takes the chunks of a push, or nil.
	pushTo *transfer
}

// pushes tells whether a message of that length, which is about to be offered, will be pushed.
func (p *Peer) pushes(length int) bool {
	return p.mayPush && length >= minBulk && len(p.offered) == 0 && p.bulk != nil && p.bulk.Ready()
}

func (p *Peer) push(op *Op) {
	op.rma.Buf, op.pushed = op.Buf, true
	op.transfer = transfer{op: op, length: op.Len(), chunkState: chunkState{label: newLabel(labelPush, 0, op.number)}}
	p.queueChunks(&op.transfer)
}

// onDropped takes the word that the push of a message has not delivered it, and never will.
func (p *Peer) onDropped(f *frame) {
	p.mayPush = false
	if op := p.offered[f.number]; op != nil && op.pushed {
		op.pushed = false
		p.stopTransfer(&op.transfer)
	}
}

// expectPush comes before m is matched.
func (p *Peer) expectPush(m *message) {
	if !p.hasBulk() {
		return
	}
	p.expectChunks()
	if p.pushed = m.number; p.state == open {
		p.engine.startTimer(&p.bulk.pushTimer, pushWait, p.bulk.expirePush)
	}
}

// dropPush discards the chunks that wait, if any do.
func (p *Peer) dropPush() {
	if number := p.pushed; number != 0 {
		p.pushed = 0
		p.answer(frame{kind: frameDropped, number: number})
		p.bulk.Retry()
	}
}

// takePush gives op the chunks of m, if they are waiting and fit.
func (p *Peer) takePush(op *Op, m *message) bool {
	if m.number != p.pushed {
		return false
	}
	if p.pushTo != nil || op.Len() < m.length {
		p.dropPush()
		return false
	}
	op.transfer = transfer{op: op, place: inPush, length: m.length, chunkState: chunkState{label: newLabel(labelPush, 0, m.number)}}
	p.pushed, p.pushTo = 0, &op.transfer
	p.engine.stopTimer(&p.bulk.pushTimer)
	p.bulk.Retry()
	return true
}

func (p *Peer) endPush(t *transfer) {
	if p.pushTo = nil; t.moved < t.length {
		_, _, number := splitLabel(t.label)
		p.answer(frame{kind: frameDropped, number: number})
	}
}
