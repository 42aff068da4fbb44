package fabric

import (
	"context"

	"github.com/xfab-io/xfab/fabric/internal/core"
)

// Recv waits for the first message that m matches and copies it into buf.
// A longer message is still consumed: buf gets its start, and the Message, with
// the true Len, comes with ErrTruncated. A cancelled Recv loses no message.
// If m names a peer that has ended, Recv gives what it sent and then its Err.
func (e *Endpoint) Recv(ctx context.Context, m Match, buf []byte) (Message, error) {
	return e.receive(ctx, core.Recv, &m, buf)
}

// Claim waits for the first message that m matches and sets it aside, so that the
// caller can learn its length. Only a Recv of the Message's Match then takes it.
func (e *Endpoint) Claim(ctx context.Context, m Match) (Message, error) {
	return e.receive(ctx, core.Claim, &m, nil)
}

func (e *Endpoint) receive(ctx context.Context, kind core.Kind, m *Match, buf []byte) (Message, error) {
	from, err := e.own(m.From)
	if err != nil {
		return Message{}, opError(kind, m.From, err, false)
	}
	r := core.Request{Kind: kind, Peer: from, Tag: m.Tag, Ignore: m.Ignore, Claim: m.claim, Buf: buf}
	msg, _, err := e.call(ctx, &r, m.From)
	return msg, err
}

// Probe reports whether a message that m matches has arrived, and leaves it
// there. It never blocks. It fails where Recv would fail at once.
func (e *Endpoint) Probe(m Match) (msg Message, found bool, err error) {
	from, err := e.own(m.From)
	if err == nil {
		var seen core.Message
		e.driver.lock()
		if seen, found, err = e.service.Probe(from, m.Tag, m.Ignore, m.claim); !found && err == nil {
			e.driver.pollOnce()
			seen, found, err = e.service.Probe(from, m.Tag, m.Ignore, m.claim)
		}
		msg = e.message(&seen)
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
func (e *Endpoint) own(p *Peer) (*core.Peer, error) {
	switch {
	case !e.valid():
		return nil, errNotOpened
	case p == nil:
		return nil, nil
	case p.core == nil:
		return nil, core.ErrNoPeer
	case p.endpoint != e:
		return nil, core.ErrForeignPeer
	}
	return p.core, nil
}

// call is a blocking call: a post and a wait. p, which may be nil, is r's peer.
func (e *Endpoint) call(ctx context.Context, r *core.Request, p *Peer) (msg Message, value uint64, err error) {
	if err := e.check(ctx); err != nil {
		return Message{}, 0, opError(r.Kind, p, err, false)
	}
	d := e.driver
	w := d.newWaiter()
	op := &w.op
	op.Request = *r
	d.enter()
	e.service.Post(op)
	if w.ready {
		d.unpolled++
	} else if cause := d.wait(ctx, w); cause != nil {
		d.engine.Cancel(op, waitedFor(cause, op.Waiting()))
		_ = d.wait(context.Background(), w) // fails only when its context ends
	}
	msg, value = e.message(&op.Message), op.Value
	d.leave()
	if op.Err != nil {
		err = opError(r.Kind, blamed(p, msg), op.Err, op.InDoubt)
	}
	op.Forget()
	w.free()
	return msg, value, err
}

func (e *Endpoint) message(m *core.Message) Message {
	return Message{From: e.peer(m.From), Tag: m.Tag, Data: m.Data, Len: m.Len, claim: m.Claim}
}

// blamed is the peer that a failed operation's error names.
func blamed(target *Peer, found Message) *Peer {
	if found.From != nil {
		return found.From
	}
	return target
}

func opError(kind core.Kind, p *Peer, cause error, inDoubt bool) *OpError {
	err := &OpError{Op: OpKind(kind).String(), Err: cause, InDoubt: inDoubt}
	if p != nil {
		err.Addr, err.Device = p.addr, p.device
	}
	return err
}
