package engine

import (
	"errors"
	"fmt"

	"github.com/xfab-io/xfab/fabric/internal/transport"
)

var (
	errClosed     = transport.Faultf(transport.ErrClosed, "this side closed the connection")
	errPeerClosed = transport.Faultf(transport.ErrPeerClosed, "the peer closed the connection")
)

// Close ends the connection, and calls done when it has ended: with an error if
// a completed send may not have been delivered.
func (p *Peer) Close(done func(error)) {
	p.close(errClosed, done)
}

func (p *Peer) close(why error, done func(error)) {
	if p.state == open && !p.remote() {
		p.transport.Poll() // A side that is leaving takes no messages, not even its own.
	}
	again := p.closed
	p.closed = true
	if again {
		first := done
		done = func(error) { first(nil) }
	}
	switch p.state {
	case admitting:
		p.err = why
		p.reject(rejectedByAdmit, "it closed the connection")
	case open:
		p.closeBulk()
		p.state, p.err = leaving, why
		p.giveUpAfter(p.timeout(), func() { p.abort(why) })
		p.reportOffloaded()
		p.control(frame{kind: frameClose})
	case dialing, greeting, listening:
		p.abort(why)
	}
	p.failPending()
	p.dropMessages(true)
	if p.state != ended {
		p.closers = append(p.closers, done)
		return
	}
	if p.doubted {
		p.doubted = false
		p.service.doubtful--
	}
	p.leaveIfDrained()
	done(p.undelivered(p.err))
}

// windDown closes the connection once the frames that wait have gone out.
func (p *Peer) windDown(why error) {
	if p.state >= closing {
		return
	}
	if p.state != leaving {
		p.giveUpAfter(p.timeout(), func() { p.abort(why) })
	}
	p.stop(why)
	if len(p.backlog) == 0 {
		p.hangUp()
	}
}

func (p *Peer) hangUp() {
	if !p.hungUp {
		p.hungUp, p.engine.queued = true, true
		p.conn.Close()
	}
}

// abort cuts the connection.
func (p *Peer) abort(why error) {
	if p.state == ended {
		return
	}
	p.engine.stopTimer(&p.timer)
	p.hungUp, p.engine.queued = true, true
	p.conn.Abort()
	p.stop(why)
}

func (p *Peer) stop(why error) {
	p.closeBulk()
	p.state = closing
	if p.err == nil {
		p.err = why
	}
	p.abandonAll(p.err)
	p.failDial(why)
}

// end is the transport's last event.
func (p *Peer) end(why error) {
	e, s := p.engine, p.service
	if why == nil {
		why = p.err
	}
	if p.err == nil && !errors.Is(why, transport.ErrPeerClosed) && p.welcomed {
		e.log.Warn("xfab: peer lost", "peer", p.info.Remote, "cause", why)
	}
	e.stopTimer(&p.timer)
	e.stopTimer(&p.watch)
	p.stallLink.Remove()
	p.hungUp, p.backlog = true, nil
	p.stop(why)
	e.completeAbandoned()
	p.reader, p.serving, p.initiator, p.transfers = reader{}, nil, initiator{}, transfers{}
	if s == nil {
		p.state = ended
		return
	}
	p.Info()
	p.state, p.conn, p.data, p.offload = ended, nil, nil, nil
	p.retire()
	p.closeWindow()
	p.dropMessages(false)
	p.failPending()
	p.rendezvous, p.offered = nil, nil // empty, but as large as they ever were
	if s.OnEnd != nil {
		s.OnEnd(p)
	}
	missed := p.undelivered(why)
	if missed != nil && !p.closed {
		p.doubted, s.doubt = true, missed
		s.doubtful++
	}
	p.leaveIfDrained()
	for _, done := range p.closers {
		done(missed)
	}
	p.closers = nil
}

// failPending ends the operations on p, newest first so that none sets off a later one.
func (p *Peer) failPending() {
	for op := p.pending.Last(); op != nil; {
		older := op.pendingLink.Prev()
		p.engine.Cancel(op, p.err)
		op = older
	}
}

// leaveIfDrained forgets an ended peer once its messages are gone.
func (p *Peer) leaveIfDrained() {
	if p.state == ended && p.held == 0 {
		p.serviceLink.Remove()
		p.acceptLink.Remove()
		p.engine.budget.committed -= p.window
		p.window = 0
	}
}

// undelivered returns an error if the peer may lack a message whose send completed.
func (p *Peer) undelivered(why error) error {
	if p.confirmed >= p.lastEager {
		return nil
	}
	if errors.Is(why, transport.ErrClosed) {
		// Either the peer's close frame crossed ours, or it never came.
		if why = errPeerClosed; !p.sawClose {
			why = transport.Faultf(transport.ErrPeerLost, "the peer did not answer the close handshake in %v", p.timeout())
		}
	}
	return fmt.Errorf("the last %d of %d messages to %v may not have arrived: %w",
		p.counts.Sent-p.confirmed, p.counts.Sent, p.info.Remote, why)
}
