package engine

import "time"

// Counts are what a peer or a service has done so far.
type Counts struct {
	Sent, Received uint64 // messages
	Accesses       uint64
	Stalls         uint64 // for want of credit
}

// Activity is Counts with what is going on now.
type Activity struct {
	Counts
	Unreceived, Pending int
	// Oldest is the first pending operation, or nil.
	Oldest *Op
}

// Activity describes p.
func (p *Peer) Activity() Activity {
	return Activity{p.counts, p.unreceived.Len() + p.claimed.Len(), p.pending.Len(), p.pending.First()}
}

// Credit is how many bytes of eager messages the peer has room for.
func (p *Peer) Credit() int { return max(0, p.credit-reserve) }

// Activity describes s and its peers.
func (s *Service) Activity() Activity {
	a := Activity{s.counts, s.unreceived.Len() + len(s.claims), s.pending.Len(), s.pending.First()}
	for p := range s.peers.All {
		a.Pending += p.pending.Len()
		if op := p.pending.First(); op != nil && (a.Oldest == nil || olderOp(op, a.Oldest)) {
			a.Oldest = op
		}
	}
	return a
}

// Age is how long op has been pending.
func (op *Op) Age() time.Duration { return op.service.engine.now.Sub(op.since) }

// Waiting says in words what the pending op waits for.
func (op *Op) Waiting() string {
	switch p := op.Peer; {
	case op.stage == matching:
		return "a matching message"
	case op.stage == fetching:
		return "the bytes of a long message"
	case op.stage == releasing:
		return "the device to let go of the buffer"
	case op.stage == offering:
		return "the peer to receive the message"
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
	return "the peer to receive earlier messages"
}
