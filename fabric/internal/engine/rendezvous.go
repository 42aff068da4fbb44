package engine

import (
	"context"
	"errors"
	"sync"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

// A message that is long, synchronous or short of credit is offered: the sender
// lends its buffer as a region, and the receive that matches reads it. At least
// one byte is always read, so a source that was never reached was never received.

var (
	sourceRegions = sync.Pool{New: func() any { return new(region.Region) }}
	// oneByte is lent in place of an empty message.
	oneByte = make([]byte, 1)

	errWithdrawn = transport.Faultf(context.Canceled, "the sender cancelled the message after it was claimed")
)

// requestRendezvous is emit for a long message.
func (p *Peer) requestRendezvous(op *Op) bool {
	length, bits := op.messageLen(), uint64(0)
	source := sourceRegions.Get().(*region.Region)
	source.Access, source.Lent = region.Read, true
	switch {
	case length == 0:
		source.Bytes = oneByte
	case op.gathers():
		source.Pieces, bits = op.Pieces, offerGathered
	default:
		source.Bytes = op.payload()
	}
	if p.pushes(length) {
		bits |= offerPushed
	}
	if err := p.engine.expose(source, p.transport); err != nil {
		op.InDoubt = op.placed
		op.finish(err)
		return true
	}
	op.source = source
	// With the source made there is no going back, so the frame may wait in the backlog.
	p.control(frame{kind: frameRendezvous, tag: op.Tag, data: op.Data, number: uint64(length), code: bits, ref: op.source.Ref})
	op.queueLink.Remove()
	op.stage, op.number = offering, p.spend(0)
	if p.offered == nil {
		p.offered = map[uint64]*Op{}
	}
	if p.offered[op.number] = op; bits&offerPushed != 0 && p.state == open {
		p.push(op)
	}
	return true
}

func (p *Peer) onRendezvous(f *frame) {
	if f.number > MaxSize {
		p.violated("it offered a message over the limit")
		return
	}
	if !p.charge(0) {
		return
	}
	m := p.newMessage(f.tag, f.data, nil)
	m.length, m.ref, m.number, m.gathered = int(f.number), f.ref, p.counts.Received, f.code&offerGathered != 0
	if p.rendezvous == nil {
		p.rendezvous = map[uint64]*message{}
	}
	if p.rendezvous[m.number], p.offeredAt = m, p.engine.now; f.code&offerPushed != 0 {
		p.expectPush(m)
	}
	p.arriving = true
	p.service.place(m)
	p.arriving = false
}

// fetch starts to read the offered message m for op.
func (p *Peer) fetch(op *Op, m *message) {
	length, buf := min(op.Len(), m.length), op.Buf[:min(len(op.Buf), m.length)]
	if length == 0 {
		length, buf = 1, m.scratch[:]
	}
	op.stage, op.fetching, m.fetching, op.timeliness = fetching, m, true, p.timeliness()
	op.rma = transport.RMA{Verb: transport.Read, Ref: m.ref, Buf: buf, Once: true, Owner: op}
	if !m.claimed {
		p.watchFetch(op)
	}
	if !p.takePush(op, m) && (m.gathered || buf == nil || !p.offloadAccess(op)) {
		op.transfer = transfer{op: op, length: length}
		p.request(op)
	}
}

func (p *Peer) fetched(op *Op) {
	s, m, err := p.service, op.fetching, op.rma.Err
	if errors.Is(err, transport.ErrLimit) && op.cancelled == nil && !op.yielding && p.state == open {
		op.transfer = transfer{op: op, length: len(op.rma.Buf)}
		p.request(op) // A device could not pin a buffer, which frames do not need.
		return
	}
	yielded := op.yielding && op.cancelled == nil
	op.queueLink.Remove()
	op.fetching, m.fetching, op.yielding, op.rma.Buf = nil, false, false, nil
	if s.stalled.Len() > 0 {
		defer s.yieldFetches()
	}
	if err == nil {
		p.answered()
		p.counts.BytesReceived += uint64(m.length)
		p.pass(op, m.order)
		found, taken := m.describe(), frame{kind: frameTaken, number: m.number, code: uint64(op.timeliness)}
		m.discard()
		p.answerTaken(taken)
		op.finish(op.received(p, found.Tag, found.Data, found.Len))
		return
	}
	// The read fails for this side's reasons, or because the message is gone.
	ours := errors.Is(err, transport.ErrLimit) || errors.Is(err, transport.ErrUnsupported) || errors.Is(err, transport.ErrInvalid)
	survives := (ours || errors.Is(err, context.Canceled)) && !m.withdrawn && p.state == open
	switch {
	case survives && yielded && !ours && p.overtaken(m):
		p.fetch(op, m)
		return
	case survives && m.claimed:
	case survives:
		s.place(m)
	default:
		taken := frame{kind: frameTaken, number: m.number, code: takenFailed}
		if errors.Is(err, region.ErrDenied) { // a source grants Read, so only a fault denies it
			taken.code = takenFaulted
		}
		m.discard()
		p.answer(taken)
	}
	switch {
	case op.cancelled != nil:
		op.finish(op.cancelled)
	case ours:
		op.finish(err)
	case op.Claim == 0:
		s.receive(op)
	case p.err != nil:
		op.finish(p.err)
	case errors.Is(err, region.ErrBadKey):
		op.finish(errWithdrawn)
	default:
		op.finish(err)
	}
}

// answer is control for a frame that means nothing after a close frame.
func (p *Peer) answer(f frame) {
	if p.state == open {
		p.control(f)
	}
}

func (p *Peer) onTaken(f *frame) {
	op := p.offered[f.number]
	if op == nil {
		return // it was withdrawn meanwhile
	}
	var err error
	if p.noteTimeliness(f.code); f.code == takenFaulted {
		err = transport.ErrBuffer
	} else if f.code != takenWhole && !p.mayPush {
		err = transport.Faultf(transport.ErrPeerLost, "the peer could not read the message").Try("send it again")
	} else {
		p.counts.BytesSent += uint64(op.messageLen())
	}
	p.endRendezvous(op, err)
}

func (p *Peer) withdraw(op *Op) {
	p.answer(frame{kind: frameWithdraw, number: op.number})
	p.endRendezvous(op, op.cancelled)
}

func (p *Peer) onWithdraw(f *frame) {
	m := p.rendezvous[f.number]
	if m == nil {
		return // it was taken meanwhile
	}
	if t := p.pushedFetch(m.number); t != nil {
		p.restart(t, true)
	} else if p.pushed == m.number {
		p.dropPush()
	}
	if m.withdrawn = true; !m.fetching && !m.claimed {
		m.discard()
		p.grantCredit()
	}
}

// endRendezvous takes op's buffer back, and then ends op.
func (p *Peer) endRendezvous(op *Op, err error) {
	e := p.engine
	delete(p.offered, op.number)
	op.InDoubt = err != nil && (op.placed || op.source.Reached || op.pushed)
	if op.pushed {
		op.pushed = false
		p.stopTransfer(&op.transfer)
	}
	if !e.conceal(op.source, p.transport) {
		op.stage = releasing
		e.awaitRelease(op.source, func() {
			op.source = nil
			op.finish(err)
		})
		return
	}
	*op.source = region.Region{}
	sourceRegions.Put(op.source)
	op.source = nil
	op.finish(err)
}
