package fabric

import (
	"context"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/internal/mono"
)

// Recv waits for the first message that m matches and copies it into buf.
// A longer message is still consumed: buf gets its start, and the Message, with
// the true Len, comes with ErrTruncated. A cancelled Recv loses no message.
// If m names a peer that has ended, Recv gives what it sent and then its Err.
func (e *Endpoint) Recv(ctx context.Context, m Match, buf []byte) (msg Message, err error) {
	err = e.receive(ctx, newCall(engine.Recv, buf), &m, &msg)
	return msg, err
}

// Claim waits for the first message that m matches and sets it aside, so that the
// caller can learn its length. Only a Recv of the Message's Match then takes it.
func (e *Endpoint) Claim(ctx context.Context, m Match) (msg Message, err error) {
	err = e.receive(ctx, newCall(engine.Claim, nil), &m, &msg)
	return msg, err
}

func (e *Endpoint) receive(ctx context.Context, w *waiter, m *Match, found *Message) (err error) {
	op := &w.op
	if op.Peer, err = e.own(m.From); err != nil {
		return w.refuse(m.From, err)
	}
	op.Tag, op.Ignore, op.Claim = m.Tag, m.Ignore, m.claim
	_, err = e.call(ctx, w, m.From, found)
	return err
}

// Probe reports whether a message that m matches has arrived, and leaves it
// there. It never blocks. It fails where Recv would fail at once.
func (e *Endpoint) Probe(m Match) (msg Message, found bool, err error) {
	from, err := e.own(m.From)
	if err == nil {
		var seen engine.Message
		e.driver.lock()
		if seen, found, err = e.service.Probe(from, m.Tag, m.Ignore, m.claim); !found && err == nil {
			e.driver.pollOnce()
			seen, found, err = e.service.Probe(from, m.Tag, m.Ignore, m.claim)
		}
		e.describe(&msg, &seen)
		e.driver.leaveEmpty(!found)
	}
	if err != nil {
		failure := opError(0, m.From, err, false)
		failure.Op = "probe"
		return Message{}, false, failure
	}
	return msg, found, nil
}

// own returns the engine's side of p, which must be nil or one of e's peers.
func (e *Endpoint) own(p *Peer) (*engine.Peer, error) {
	switch {
	case !e.valid():
		return nil, errNotOpened
	case p == nil:
		return nil, nil
	case p.inner == nil:
		return nil, engine.ErrNoPeer
	case p.endpoint != e:
		return nil, engine.ErrForeignPeer
	}
	return p.inner, nil
}

// newCall returns the waiter of a blocking call, whose Request is filled in place.
func newCall(kind engine.Kind, buf []byte) *waiter {
	w := waiters.Get().(*waiter)
	w.op.Request = engine.Request{}
	w.op.Kind, w.op.Buf = kind, buf
	return w
}

// refuse ends a blocking call that was never posted.
func (w *waiter) refuse(p *Peer, cause error) error {
	err := opError(w.op.Kind, p, cause, false)
	w.op.Forget()
	w.op.Request = engine.Request{}
	w.free()
	return err
}

// call is a blocking call: a post and a wait. p, which may be nil, is its peer.
// Only a receive needs found.
func (e *Endpoint) call(ctx context.Context, w *waiter, p *Peer, found *Message) (value uint64, err error) {
	op, d := &w.op, e.driver
	if err := e.check(ctx); err != nil {
		return 0, w.refuse(p, err)
	}
	w.driver, w.ready = d, false
	if d.enter(); op.Kind == engine.Send {
		d.engine.Advance(mono.Now()) // by which the engine tells a quick reply
	}
	e.service.Post(op)
	if w.ready {
		d.unpolled++
	} else if cause := d.wait(ctx, w); cause != nil {
		d.engine.Cancel(op, waitedFor(cause, op.Waiting()))
		_ = d.wait(context.Background(), w) // fails only when its context ends
	}
	if op.Message.From != nil {
		e.describe(found, &op.Message)
		p = found.From
	}
	d.leave()
	if value = op.Value; op.Err != nil {
		err = opError(op.Kind, p, op.Err, op.InDoubt)
	}
	op.Forget()
	w.free()
	return value, err
}

// describe fills in the public face of m.
func (e *Endpoint) describe(to *Message, m *engine.Message) {
	to.From, to.Tag, to.Data, to.Len, to.claim = e.peer(m.From), m.Tag, m.Data, m.Len, m.Claim
}

func opError(kind engine.Kind, p *Peer, cause error, inDoubt bool) *OpError {
	err := &OpError{Op: OpKind(kind).String(), Err: cause, InDoubt: inDoubt}
	if p != nil {
		err.Addr, err.Device = p.addr, p.device
	}
	return err
}
