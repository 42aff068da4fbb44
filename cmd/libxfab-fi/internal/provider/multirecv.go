//go:build provider

package provider

// FI_MULTI_RECV. Each message is an operation of its own, which first claims the
// message, to learn its length, and then receives it into the next bytes of the
// buffer. One claim is posted at a time, so messages are placed in their order.

import (
	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/fi"
	"github.com/xfab-io/xfab/fabric"
)

// defaultMinMultiRecv is FI_OPT_MIN_MULTI_RECV until the program sets it.
const defaultMinMultiRecv = 16 << 10

// A multiRecv is a buffer for many messages.
type multiRecv struct {
	posted  *operation // the program's, whose Buf is the space left
	min     int        // it is full with less space than this
	claim   *operation // the message that is yet to arrive
	pending int        // messages that have not ended, that one included
	unread  int        // messages that have not been freed
	full    bool       // it takes no more; posted.err says why, if not for want of space
}

// MinMultiRecv returns FI_OPT_MIN_MULTI_RECV, after setting it unless to is negative.
func (e *Endpoint) MinMultiRecv(to int) int {
	e.domain.mu.Lock()
	defer e.domain.mu.Unlock()
	if to >= 0 {
		e.minMultiRecv = to
	}
	return e.minMultiRecv
}

// receiveUntagged posts a receive, unless a buffer before it takes every message for now.
func (e *Endpoint) receiveUntagged(o *operation) {
	switch {
	case e.filling != nil:
		e.behind = append(e.behind, o)
	case o.multi == nil:
		e.receive(o)
	default:
		if e.filling = o.multi; !e.domain.ManualProgress {
			e.channel.addSleepers(1) // a claim becomes a receive only when somebody polls
		}
		o.multi.advance()
	}
}

// advance claims the next message. At the limit on receives it leaves that until a
// completion is read; the first message has the room that the buffer itself does not use.
func (b *multiRecv) advance() {
	if b.full || b.claim != nil {
		return
	}
	e := b.posted.endpoint
	if b.unread > 0 && (e.receiving >= fi.MaxPosted || !e.channel.hasRoom()) {
		return
	}
	o := e.newOperation(&Request{What: fi.Msg | fi.Recv, Context: b.posted.entry.Context}, b.posted.route)
	o.multi, o.report, o.op.Kind, o.op.Match = b, b.posted.report, fabric.OpClaim, b.posted.op.Match
	b.claim, b.pending, b.unread = o, b.pending+1, b.unread+1
	e.receive(o)
}

// place receives the message that has been claimed.
func (b *multiRecv) place(m *fabric.Message) {
	o, space := b.claim, &b.posted.op.Buf
	n := min(m.Len, len(*space))
	o.op.Kind, o.op.Match, o.op.Buf = fabric.OpRecv, m.Match(), (*space)[:n]
	b.claim, *space = nil, (*space)[n:]
	o.endpoint.channel.add(o, &o.op)
	if len(*space) < max(b.min, 1) {
		b.stop(nil)
	}
	b.advance()
}

// stop ends the taking of messages, and lets the receives behind the buffer have them.
func (b *multiRecv) stop(why error) {
	if b.full {
		return
	}
	e := b.posted.endpoint
	b.full, b.posted.err, e.filling = true, why, nil
	for e.filling == nil && len(e.behind) > 0 {
		next := e.behind[0]
		e.behind = e.behind[1:]
		e.receiveUntagged(next)
	}
	if !e.domain.ManualProgress {
		e.channel.addSleepers(-1)
	}
}

// cancel gives the buffer back once the messages that are being placed have ended.
func (b *multiRecv) cancel() {
	if b.full {
		return
	}
	if b.stop(errCanceled); b.claim != nil {
		b.claim.cancel()
	} else if b.pending == 0 {
		b.posted.finish()
	}
}

// finish ends a message. The buffer's last completion has FI_MULTI_RECV: that of
// its last message, or the error that stopped it.
func (b *multiRecv) finish(o *operation) {
	b.pending--
	switch {
	case o == b.claim:
		b.claim = nil
		b.stop(o.err)
		o.free()
	case b.pending == 0 && b.full && b.posted.err == nil:
		o.entry.Flags |= fi.MultiRecv
		o.report = true
		o.deliver()
		b.posted.free()
		return
	default:
		o.deliver()
	}
	if b.pending == 0 && b.full {
		b.posted.finish()
	}
}

// freed is called once a message no longer counts against the limit.
func (b *multiRecv) freed() {
	if b.unread--; !b.full && b.claim == nil {
		c := b.posted.endpoint.channel
		b.advance()
		c.flush()
	}
}
