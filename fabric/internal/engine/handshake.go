package engine

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/text"
)

func (p *Peer) connected() {
	d, e := p.dial, p.engine
	if d == nil || p.state != dialing {
		return
	}
	d.stopRace(p)
	if err := e.budget.roomForPeer(); err != nil {
		p.abort(err)
		return
	}
	p.join(d.service)
	p.remoteService = d.name
	if p.state = greeting; p.transport != e.network {
		e.log.Warn("xfab: a dial has fallen back", "peer", p.info.Remote, "why", p.info.Why)
	}
	p.conn.Admit() // this side chose the listener, whose first access may overtake its welcome
	p.control(frame{kind: frameHello, inset: []byte(d.name), body: d.hello})
	// A little longer than the listener gives Admit, so that its answer says why.
	timeout := p.timeout()
	p.giveUpAfter(timeout+timeout/8, func() {
		p.abort(transport.Faultf(transport.ErrUnreachable, "the listener did not answer the hello in %v", timeout).
			Try("check that its Admit returns, or raise PeerTimeout"))
	})
}

func (e *Engine) accept(t transport.Transport, conn transport.Conn) transport.Events {
	p := e.newPeer()
	p.attach(t, conn)
	p.state = listening
	p.giveUpAfter(p.timeout(), func() { p.reject(rejectedByAdmit, "no hello reached it within its PeerTimeout") })
	return (*events)(p)
}

func (p *Peer) handshake(f *frame) {
	switch {
	case len(f.body) > MaxHello:
		p.violated("its hello is too long")
	case p.state == listening && f.kind == frameHello:
		p.onHello(f)
	case p.state == greeting && f.kind == frameWelcome:
		d := p.dial
		p.dial, p.hello = nil, bytes.Clone(f.body)
		p.becomeOpen()
		d.finish(p, nil)
	case p.state == greeting && f.kind == frameReject:
		p.windDown(rejection(f.code, f.inset))
	default:
		p.violated("it did not begin with a greeting")
	}
}

func (p *Peer) onHello(f *frame) {
	e := p.engine
	s := e.named[string(f.inset)]
	full := e.budget.roomForPeer()
	switch {
	case s == nil:
		p.reject(rejectedNoService, fmt.Sprintf("no service %.80q is open there", f.inset))
	case full != nil:
		p.reject(rejectedLimit, full.Error())
	case e.admitting >= e.config.MaxPeers:
		p.reject(rejectedLimit, fmt.Sprintf("the limit of %d unanswered calls of Admit is reached", e.config.MaxPeers))
	default:
		p.hello, p.state = bytes.Clone(f.body), admitting
		p.join(s)
		e.admitting++
		if s.OnAdmit == nil {
			p.admit(nil, nil)
			return
		}
		p.giveUpAfter(p.timeout(), func() {
			p.reject(rejectedByAdmit, fmt.Sprintf("its Admit did not answer in %v", p.timeout()))
		})
		s.OnAdmit(p)
	}
}

// ErrMessagesOnly is an answer to OnAdmit that admits the dialer, but to no region.
var ErrMessagesOnly = errors.New("admitted for messages only")

// Admit answers OnAdmit: with a reply for the dialer, or with why it is rejected.
func (p *Peer) Admit(reply []byte, err error) { p.admit(bytes.Clone(reply), err) }

func (p *Peer) admit(reply []byte, err error) {
	p.engine.admitting--
	switch s := p.service; {
	case p.state != admitting:
	case err != nil && !errors.Is(err, ErrMessagesOnly):
		p.reject(rejectedByAdmit, err.Error())
	case len(reply) > MaxHello:
		p.reject(rejectedLimit, fmt.Sprintf("Admit's reply of %d bytes is over the limit of %d", len(reply), MaxHello))
	default:
		if p.messagesOnly = err != nil; !p.messagesOnly {
			p.conn.Admit()
		}
		p.control(frame{kind: frameWelcome, body: reply})
		p.becomeOpen()
		s.unaccepted.Push(&p.acceptLink, p)
		if s.OnAccept != nil {
			s.OnAccept(p)
		}
	}
}

func (p *Peer) becomeOpen() {
	p.engine.stopTimer(&p.timer)
	p.state, p.welcomed = open, true
	p.pump()
}

func (p *Peer) reject(code uint64, reason string) {
	reason = reason[:min(len(reason), MaxHello)]
	p.owed = 0
	p.control(frame{kind: frameReject, code: code, inset: []byte(reason)})
	p.windDown(transport.Faultf(transport.ErrRejected, "this side rejected the peer: %s", text.Escape(reason)))
}

func rejection(code uint64, reason []byte) error {
	said := text.Escape(string(reason[:min(len(reason), MaxHello)]))
	switch code {
	case rejectedNoService:
		return transport.Faultf(transport.ErrRefused, "%s", said).Try("check the name after the '/'")
	case rejectedLimit:
		return transport.Faultf(transport.ErrLimit, "at the listener, %s", said)
	}
	return transport.RejectionError{Reason: said}
}
