package engine

import (
	"bytes"
	"errors"
	"net/netip"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
)

// dialStagger is how long one address has to answer before the next is tried too.
const dialStagger = 250 * time.Millisecond

// Dial is a connection in the making. Its addresses race, and only the first to
// connect is greeted, so a listener admits it once. The fallbacks start last.
type Dial struct {
	service *Service
	untried []attempt
	began   mono.Time
	name    string
	hello   []byte
	done    func(*Peer, error) // nil once called
	racers  []*Peer
	err     error
	stagger timer
	link    container.Link[Dial]
}

type attempt struct {
	transport transport.Transport
	addr      netip.AddrPort
}

// Connect dials the service called name at one of addrs, and calls done once.
func (s *Service) Connect(addrs []netip.AddrPort, name string, hello []byte, done func(*Peer, error)) *Dial {
	d := &Dial{service: s, began: s.engine.now, name: name, hello: bytes.Clone(hello), done: done}
	err := CheckName(name)
	switch {
	case s.closed:
		err = errServiceClosed
	case len(hello) > MaxHello:
		err = transport.Faultf(transport.ErrLimit, "a hello of %d bytes is over the limit of %d", len(hello), MaxHello).
			Try("send the rest as a message")
	case len(addrs) == 0:
		err = transport.Faultf(transport.ErrInvalid, "there is no address to dial")
	case err == nil:
		err = s.engine.budget.roomForPeer()
	}
	if err != nil {
		d.finish(nil, err)
		return d
	}
	for _, t := range s.engine.transports[:1+len(s.engine.fallbacks)] {
		for _, addr := range addrs {
			d.untried = append(d.untried, attempt{t, addr})
		}
	}
	s.dials.Push(&d.link, d)
	d.tryNext()
	return d
}

// Cancel ends the dial with err, unless it has ended.
func (d *Dial) Cancel(err error) { d.finish(nil, err) }

func (d *Dial) tryNext() {
	e := d.service.engine
	for len(d.untried) > 0 && (d.untried[0].transport == e.network || unanswered(d.err)) {
		p, next := e.newPeer(), d.untried[0]
		conn, err := next.transport.Dial(next.addr, (*events)(p))
		if d.untried = d.untried[1:]; err != nil {
			if next.transport == e.network {
				d.note(err)
			}
			continue
		}
		p.attach(next.transport, conn)
		p.dial, p.dialed, e.queued = d, true, true
		d.racers = append(d.racers, p)
		e.startTimer(&d.stagger, dialStagger, d.tryNext)
		return
	}
	fallingBack := false
	for _, p := range d.racers {
		if p.dial != nil && p.transport == e.network {
			return
		}
		fallingBack = fallingBack || p.dial != nil
	}
	// A refusal must stay quick, so the fallbacks get only a few more round trips.
	took := e.now.Sub(d.began)
	if wait := min(2*took, e.config.Transport.PeerTimeout-took); fallingBack && wait > 0 && unanswered(d.err) {
		e.startTimer(&d.stagger, wait, func() { d.finish(nil, d.err) })
		return
	}
	d.finish(nil, d.err)
}

// unanswered tells whether err leaves it open that an endpoint is there.
func unanswered(err error) bool {
	return err == nil || errors.Is(err, transport.ErrUnreachable) || errors.Is(err, transport.ErrRefused)
}

// note keeps the most telling error: an answer says more than silence.
func (d *Dial) note(err error) {
	rank := func(err error) int {
		switch {
		case err == nil:
			return 0
		case errors.Is(err, transport.ErrUnreachable), errors.Is(err, transport.ErrUnsupported):
			return 1
		case errors.Is(err, transport.ErrRefused):
			return 2
		}
		return 3
	}
	if rank(err) > rank(d.err) {
		d.err = err
	}
}

// stopRace gives up every address but the winner's, which may be nil.
func (d *Dial) stopRace(winner *Peer) {
	d.untried = nil
	d.service.engine.stopTimer(&d.stagger)
	for _, p := range d.racers {
		if p != winner && p.dial != nil {
			p.dial = nil
			p.abort(errClosed)
		}
	}
}

func (d *Dial) finish(p *Peer, err error) {
	if done := d.done; done != nil {
		d.done = nil
		d.stopRace(p)
		d.link.Remove()
		done(p, err)
	}
}

// failDial tells p's dial, if it has one, that p leads nowhere.
func (p *Peer) failDial(err error) {
	if d := p.dial; d != nil {
		p.dial = nil
		switch fallback := p.transport != p.engine.network; {
		case p.service != nil, fallback && !unanswered(err):
			d.finish(nil, err) // An endpoint's own answer is the one that counts.
		case fallback:
			d.tryNext()
		default:
			d.note(err)
			d.tryNext()
		}
	}
}
