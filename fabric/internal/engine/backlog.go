package engine

import (
	"fmt"
	"time"

	"github.com/xfab-io/xfab/internal/mono"
)

// Messages that nobody receives keep their credit, and in the end stop their sender.
// The receiver says how many and how old in each full frame, and in its own log.

const (
	// warnAfter is the age from which a backlog is logged: once, and by an engine once in warnEvery.
	warnAfter, warnEvery = time.Second, 10 * time.Second
	// maxAge bounds the age that a peer may report.
	maxAge = 10 * 365 * 24 * time.Hour
)

// Backlog is some unreceived messages, with the age of the oldest. The zero value means none.
type Backlog struct {
	Messages int
	Age      time.Duration
}

func (b Backlog) String() string {
	return fmt.Sprintf("%d unreceived, the oldest for %v", b.Messages, b.Age.Round(time.Millisecond))
}

type backlogs struct {
	// The peer last said that it has so many of our messages, the oldest since then.
	// That holds until our credit reaches wanted.
	reported, wanted int
	reportedSince    mono.Time
	reportedOf       uint64 // how many had arrived by then

	// lacked is the credit that we last refused the peer.
	lacked  int
	warned  bool
	warning timer
}

// waitingHere describes p's messages that have not been received.
func (p *Peer) waitingHere() Backlog {
	b := Backlog{Messages: p.unreceived.Len() + p.claimed.Len()}
	for _, m := range [...]*message{p.unreceived.First(), p.claimed.First()} {
		if m != nil {
			b.Age = max(b.Age, p.engine.now.Sub(m.arrived))
		}
	}
	return b
}

// HoldsUp describes the messages here that keep p from sending.
func (p *Peer) HoldsUp() Backlog {
	if p.state != open || !p.stuck || p.window-p.held >= p.lacked {
		return Backlog{}
	}
	return p.waitingHere()
}

// HeldUp describes the messages at p that keep this side from sending.
func (p *Peer) HeldUp() Backlog {
	if p.state != open || p.observations == nil || p.reported == 0 {
		return Backlog{}
	}
	b := Backlog{p.reported, p.engine.now.Sub(p.reportedSince)}
	if p.full { // so it has received none since
		b.Messages += int(p.counts.Sent - p.reportedOf)
	}
	return b
}

// HeldUp tells whether the pending op waits for the peer to receive earlier messages.
func (op *Op) HeldUp() bool {
	p := op.Peer
	return (op.stage == offering || op.stage == queued && !p.blocked && !p.accessBefore(op.order)) && p.HeldUp().Messages > 0
}

// refuse tells the starved peer that there is no room for need.
func (p *Peer) refuse(need int) {
	p.observe()
	b := p.waitingHere()
	p.warned = p.warned && b.Age >= warnAfter
	p.stuck, p.lacked = true, need
	p.control(frame{kind: frameFull, number: uint64(b.Messages), code: uint64(b.Age.Microseconds())})
	if p.refused = true; !p.warned && p.warning.Item == nil {
		p.engine.startTimer(&p.warning, max(0, warnAfter-b.Age), p.warn)
	}
}

func (p *Peer) onFull(f *frame) {
	p.observe()
	age := time.Duration(min(f.code, uint64(maxAge.Microseconds()))) * time.Microsecond
	p.full, p.reported, p.reportedSince = true, int(min(f.number, maxCredit/overhead)), p.engine.now.Add(-age)
	p.reportedOf = p.confirmed
}

func (p *Peer) warn() {
	e, b := p.engine, p.HoldsUp()
	switch wait := max(warnAfter-b.Age, e.nextWarning.Sub(e.now)); {
	case b.Messages == 0:
	case wait > 0:
		e.startTimer(&p.warning, wait, p.warn)
	default:
		p.warned, e.nextWarning = true, e.now.Add(warnEvery)
		e.log.Warn("xfab: unreceived messages hold up their sender; receive or discard them",
			"peer", p.info.Remote, "service", p.service.name, "messages", b.Messages, "oldest", b.Age.Round(time.Millisecond))
	}
}

// whyFull ends the words for what a send waits for.
func (p *Peer) whyFull() string {
	if b := p.HeldUp(); b.Messages > 0 {
		return fmt.Sprintf("; it has no room until its program receives or discards messages (%v)", b)
	}
	return ""
}

// whoIsHeldUp ends the words for what a receive waits for, if its message may be stuck
// behind unreceived ones: those of from, or else of whoever sent the oldest.
func (s *Service) whoIsHeldUp(from *Peer) string {
	if oldest := s.unreceived.First(); from == nil && oldest != nil {
		from = oldest.from
	}
	if from == nil || from.HoldsUp().Messages == 0 {
		return ""
	}
	return fmt.Sprintf("; receive or discard the other messages of %v, which hold up its sending (%v)", from.info.Remote, from.HoldsUp())
}
