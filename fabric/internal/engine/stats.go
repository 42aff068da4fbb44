package engine

import (
	"cmp"
	"errors"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
)

// Counts are what a peer or a service has done so far.
type Counts struct {
	Sent, Received           uint64 // messages
	BytesSent, BytesReceived uint64 // of messages, reads and writes
	Accesses                 uint64
	Served, ServedDirect     uint64 // the peer's accesses
	Stalls                   uint64 // for want of credit
}

// Add adds o to c.
func (c *Counts) Add(o Counts) {
	c.Sent += o.Sent
	c.Received += o.Received
	c.BytesSent += o.BytesSent
	c.BytesReceived += o.BytesReceived
	c.Accesses += o.Accesses
	c.Served += o.Served
	c.ServedDirect += o.ServedDirect
	c.Stalls += o.Stalls
}

// Activity is Counts with what is going on now.
type Activity struct {
	Counts
	Unreceived, Pending int
	// UnreceivedAge is that of the oldest unreceived message.
	UnreceivedAge time.Duration
	// Oldest is the first pending operation, or nil.
	Oldest *Op
}

// Add adds o to a.
func (a *Activity) Add(o Activity) {
	a.Counts.Add(o.Counts)
	a.Unreceived += o.Unreceived
	a.UnreceivedAge = max(a.UnreceivedAge, o.UnreceivedAge)
	if a.Pending += o.Pending; a.Oldest == nil || o.Oldest != nil && olderOp(o.Oldest, a.Oldest) {
		a.Oldest = o.Oldest
	}
}

// awaited describes those of some pending operations that are no discards.
func (s *Service) awaited(ops *container.List[Op]) (a Activity) {
	if s.discards.Len() == 0 {
		return Activity{Pending: ops.Len(), Oldest: ops.First()}
	}
	for op := range ops.All {
		if !op.unwanted {
			a.Pending, a.Oldest = a.Pending+1, cmp.Or(a.Oldest, op)
		}
	}
	return a
}

// Activity describes p.
func (p *Peer) Activity() Activity {
	a, waiting := p.service.awaited(&p.pending), p.waitingHere()
	a.Counts, a.Unreceived, a.UnreceivedAge = p.counts, waiting.Messages, waiting.Age
	return a
}

// Credit is how many bytes of eager messages the peer has room for.
func (p *Peer) Credit() int { return max(0, p.credit-reserve) }

// Activity describes s and its peers. Their counts are summed only here, so that an operation adds to one.
func (s *Service) Activity() Activity {
	a := s.awaited(&s.pending)
	a.Counts = s.past
	for p := range s.peers.All {
		of := p.Activity()
		if p.state == ended {
			of.Counts = Counts{}
		}
		a.Add(of)
	}
	return a
}

// observations is what an idle peer does without, to stay small.
type observations struct {
	backlogs
	offloaded
	roundTrip roundTrip
}

func (p *Peer) observe() {
	if p.observations == nil {
		p.observations = new(observations)
	}
}

// retire takes over the counts of a peer that has ended, and stops their timers.
func (p *Peer) retire() {
	e := p.engine
	if p.observations != nil {
		e.stopTimer(&p.warning)
		e.stopTimer(&p.report)
		e.stopTimer(&p.roundTrip.timer)
		p.observations = nil
	}
	if p.service.past.Add(p.counts); p.welcomed && errors.Is(p.err, transport.ErrPeerLost) {
		cause, _ := errors.AsType[transport.Loss](p.err)
		e.lost[cmp.Or(cause, transport.LostLink)]++
	}
}

// Lost counts the lost peers of all services by cause, and has every cause.
func (e *Engine) Lost() map[string]uint64 {
	lost := map[string]uint64{}
	for _, cause := range []transport.Loss{transport.LostSilent, transport.LostGone, transport.LostCut, transport.LostProtocol, transport.LostLink} {
		lost[string(cause)] = e.lost[cause]
	}
	return lost
}

// Age is how long op has been pending.
func (op *Op) Age() time.Duration { return op.service.engine.now.Sub(op.since) }

// Waiting says in words what the pending op waits for.
func (op *Op) Waiting() string {
	switch p := op.Peer; {
	case op.stage == matching:
		return "a matching message" + op.service.whoIsHeldUp(p)
	case op.stage == fetching:
		return "the bytes of a long message"
	case op.stage == releasing:
		return "the device to let go of the buffer"
	case op.stage == offering:
		return "the peer to receive the message" + p.whyFull()
	case op.stage != queued && op.stage != held:
		return "the peer's answer"
	case p.state == admitting:
		return "Admit to return"
	case p.state != open:
		return "the connection to end"
	case p.accessBefore(op.order):
		return "earlier reads, writes or atomics to end"
	case p.blocked:
		return "room in the network"
	}
	return "the peer to receive earlier messages" + op.Peer.whyFull()
}
