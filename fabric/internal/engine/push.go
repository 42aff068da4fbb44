package engine

import (
	"slices"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
)

// To ask for a long message costs a round trip. So the sender pushes the chunks of a lone one
// right behind its rendezvous request, if the one before found its receive in time. They
// wait in the kernel for pushWait, and are then dropped: the message is read like any other.
// Where receives keep ahead of their messages, it pushes several at a time.
//
// Each packet before the first chunk costs microseconds too. So a chunk repeats the latest
// frames and leaves before them, and its receiver reads whichever copy comes first. In a
// tight exchange the taken frame waits for the reply, and goes with that.

const (
	pushWait = 5 * time.Millisecond
	// quickReply is the longest time from a message to a reply that makes an exchange tight.
	quickReply = 100 * time.Microsecond
	// After minAhead messages in a row whose receives were waiting, up to maxPushes are under way.
	minAhead, maxPushes = 4, 64
)

// noteFrame keeps the frame that has just been sent for repeatFrames, unless it has the program's bytes.
func (p *Peer) noteFrame(head []byte, f *frame) {
	b := p.bulk
	if len(f.body) > 0 && f.kind != frameWriteList {
		return
	}
	if b.recentEnd+uint64(len(head)+len(f.body)) != p.streamEnd {
		b.recent = b.recent[:0]
	}
	b.recent, b.recentEnd = append(append(b.recent, head...), f.body...), p.streamEnd
	b.recent = slices.Delete(b.recent, 0, max(len(b.recent)-transport.MaxChunkFrames, 0))
}

func (p *Peer) repeatFrames(c *transport.Chunk) {
	c.Frames, c.FramesEnd = append(c.Frames[:0], p.bulk.recent...), p.bulk.recentEnd
	p.bulk.recent = p.bulk.recent[:0]
}

func (p *Peer) readRepeated(c *transport.Chunk) {
	r := &p.reader
	if unread := int(c.FramesEnd - r.offset); c.FramesEnd > r.offset && c.FramesEnd-r.offset <= uint64(len(c.Frames)) {
		ahead := r.ahead + unread
		r.ahead = 0
		(*events)(p).Received(c.Frames[len(c.Frames)-unread:])
		r.ahead = ahead
	}
}

// answerTaken lets the frame wait for the next Flush, if a reply is likely to follow at once.
func (p *Peer) answerTaken(taken frame) {
	e, queued := p.engine, p.engine.queued
	if p.answer(taken); p.bulk == nil {
		return
	}
	if p.bulk.replies && !e.Shared() {
		e.queued = queued
	}
	p.bulk.replies, p.bulk.takenAt = false, e.now
}

// pushState is a peer's part in pushes.
type pushState struct {
	// mayPush is the peer's word that our last long message found its receive in time.
	mayPush bool
	// ahead counts the latest ones in a row whose receives were waiting, up to minAhead.
	ahead uint8

	// arriving is set while a rendezvous request looks for its receive.
	arriving bool
	// offeredAt dates the peer's latest rendezvous request.
	offeredAt mono.Time
	// pushed is the number of the message whose chunks wait, or zero.
	pushed uint64
}

// timeliness is the code for the taken frame of a receive that has just got its message.
func (p *Peer) timeliness() uint8 {
	switch {
	case p.arriving:
		return takenAtOnce
	case p.engine.now.Sub(p.offeredAt) < pushWait:
		return takenInTime
	}
	return takenWhole
}

func (p *Peer) noteTimeliness(code uint64) {
	p.mayPush, p.ahead = code == takenInTime || code == takenAtOnce, min(p.ahead+1, minAhead)
	if code != takenAtOnce {
		p.ahead = 0
	}
}

// pushedFetch returns the fetch that takes the chunks of the message with this number, or nil.
func (p *Peer) pushedFetch(number uint64) *transfer {
	if p.bulk != nil {
		for t := range p.bulk.pushedFetches.All {
			if t.op.fetching.number == number {
				return t
			}
		}
	}
	return nil
}

// pushes tells whether a message of that length, which is about to be offered, will be pushed.
func (p *Peer) pushes(length int) bool {
	room := len(p.offered) == 0 || p.ahead == minAhead && len(p.offered) < maxPushes
	return p.mayPush && length >= minBulk && room && p.bulk != nil && p.bulk.Ready()
}

func (p *Peer) push(op *Op) {
	op.rma.Buf, op.pushed, p.bulk.replies = op.Buf, true, p.engine.now.Sub(p.bulk.takenAt) < quickReply
	op.transfer = transfer{op: op, length: op.Len(), chunkState: chunkState{label: newLabel(labelPush, 0, op.number)}}
	p.queueChunks(&op.transfer)
}

// onDropped takes the word that the push of a message has not delivered it, and never will.
func (p *Peer) onDropped(f *frame) {
	p.mayPush, p.ahead = false, 0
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
	if p.bulk.pushedFetches.Len() == maxPushes || op.Len() < m.length {
		p.dropPush()
		return false
	}
	op.transfer = transfer{op: op, place: inPush, length: m.length, chunkState: chunkState{label: newLabel(labelPush, 0, m.number)}}
	p.pushed = 0
	p.bulk.pushedFetches.Push(&op.transfer.link, &op.transfer)
	p.engine.stopTimer(&p.bulk.pushTimer)
	p.bulk.Retry()
	return true
}

func (p *Peer) endPush(t *transfer) {
	if t.moved < t.length {
		_, _, number := splitLabel(t.label)
		p.answer(frame{kind: frameDropped, number: number})
	}
}
