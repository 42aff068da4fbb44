package engine

import "github.com/xfab-io/xfab/fabric/internal/transport"

// writer is the state of a peer's outgoing stream of frames.
type writer struct {
	// blocked is set while the transport has no room. Messages then wait in the
	// outbox, and other frames in backlog.
	blocked bool
	backlog []byte
	// messageFirst holds data back until the message that found no room has left.
	messageFirst bool
	// streamEnd counts the bytes that the transport has taken.
	streamEnd uint64
	// sentTag is the latest eager message's.
	sentTag uint64
	// answers counts the frames in backlog that the peer has asked for.
	answers int
	// flushOwed is the number of the peer's latest flush, until it is answered.
	flushOwed uint64
}

// put hands the transport a frame, if it has room.
func (p *Peer) put(head, body []byte) bool {
	arrived := min(p.unreported, maxArrived)
	if p.blocked || !p.conn.Send(finishHead(head, arrived, len(body)), body) {
		p.blocked = true
		return false
	}
	p.unreported -= arrived
	p.streamEnd += uint64(len(head) + len(body))
	p.engine.queued = true
	return true
}

func (p *Peer) putFrame(f *frame) bool {
	p.engine.head = f.appendHead(p.engine.head[:0])
	sent := p.put(p.engine.head, f.body)
	if sent && p.bulk != nil {
		p.noteFrame(p.engine.head, f)
	}
	return sent
}

// queueFrame sends a frame that needs no credit, now or when there is room.
func (p *Peer) queueFrame(f *frame) {
	if p.hungUp || p.putFrame(f) {
		return
	}
	arrived := min(p.unreported, maxArrived)
	p.backlog = append(append(p.backlog, finishHead(p.engine.head, arrived, len(f.body))...), f.body...)
	p.unreported -= arrived
}

// queueAnswer is queueFrame for a frame that the peer has caused. An honest one
// cannot cause more than its slots and its credit allow.
func (p *Peer) queueAnswer(f *frame) {
	if p.queueFrame(f); len(p.backlog) == 0 {
		return
	}
	if p.answers++; p.answers > 2*maxSlots+2*p.window/overhead {
		p.violated("it asks for answers and does not take them")
	}
}

// control sends a frame about messages or the connection, after the credit that is owed.
func (p *Peer) control(f frame) {
	if p.owed > 0 || p.unreported > maxArrived {
		p.grantCredit()
	}
	switch f.kind {
	case frameRendezvous, frameWithdraw, frameClose:
		p.queueFrame(&f)
	default:
		p.queueAnswer(&f)
	}
}

// answerFlush waits while frames do, since one answer serves for any number of flushes.
func (p *Peer) answerFlush() {
	if number := p.flushOwed; number != 0 && len(p.backlog) == 0 && p.state == open {
		p.flushOwed = 0
		p.control(frame{kind: frameFlushed, number: number})
	}
}

// Writable implements transport.Events.
func (ev *events) Writable() {
	p := (*Peer)(ev)
	for len(p.backlog) > 0 && !p.hungUp {
		n := min(len(p.backlog), transport.MaxFrame)
		if !p.conn.Send(nil, p.backlog[:n]) {
			return
		}
		p.backlog, p.streamEnd, p.engine.queued = p.backlog[n:], p.streamEnd+uint64(n), true
	}
	p.blocked, p.backlog, p.answers = false, nil, 0
	if p.state == closing {
		p.hangUp()
	}
	p.answerFlush()
	// Messages and data take turns at the room, or either could keep the other out.
	if !p.messageFirst {
		p.sendData()
		p.pump()
		p.messageFirst = p.blocked
		return
	}
	first := p.outbox.First()
	if p.pump(); !p.blocked || p.outbox.First() != first {
		p.messageFirst = false
		p.sendData()
	}
}
