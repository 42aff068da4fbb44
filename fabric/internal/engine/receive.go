package engine

import (
	"cmp"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

var errNotClaimed = transport.Faultf(transport.ErrInvalid, "the claimed message has been received already, or is another endpoint's").
	Try("receive each claim once")

// deliver copies an eager message straight to its receive, or else keeps it.
func (p *Peer) deliver(tag, data uint64, body []byte) {
	s := p.service
	op := s.findReceive(p, tag)
	switch {
	case op == nil || op.Kind == Claim || op.fill(body) != region.OK:
		s.place(p.newMessage(tag, data, body))
	default:
		if s.unpost(op); p.fetches.Len() > 0 {
			p.pass(op, p.engine.next())
		}
		p.refund(len(body) + overhead)
		op.finish(op.received(p, tag, data, len(body)))
	}
}

// place gives m to its receive, or else keeps it.
func (s *Service) place(m *message) {
	if op := s.findReceive(m.from, m.tag); op != nil {
		s.unpost(op)
		s.give(op, m)
	} else if s.keep(m); s.stalled.Len() > 0 && !m.from.stalled() {
		s.yieldFetches()
	}
}

// look returns the message that a receive would take now, or why it would fail,
// or neither if it would wait.
func (s *Service) look(from *Peer, tag, ignore, claim uint64) (*message, error) {
	if claim == 0 {
		if m := s.findMessage(from, tag, ignore); m != nil {
			if from == nil && m.number != 0 && s.unreceived.Len() > m.from.unreceived.Len() && m.from.suspect() {
				m = cmp.Or(s.findUnstalled(filter{tag, ignore}), m)
			}
			return m, nil
		}
	} else if m := s.claims[claim]; m != nil && !m.fetching && (from == nil || from == m.from) {
		return m, nil
	}
	switch {
	case from != nil && (from.closed || from.state == ended):
		return nil, from.err
	case claim != 0:
		return nil, errNotClaimed
	}
	return nil, nil
}

// Probe describes the message that a receive would take now, if there is one.
func (s *Service) Probe(from *Peer, tag, ignore, claim uint64) (found Message, ok bool, err error) {
	switch {
	case s.closed:
		return Message{}, false, errServiceClosed
	case from != nil && from.service != s:
		return Message{}, false, ErrForeignPeer
	}
	m, err := s.look(from, tag, ignore, claim)
	if m == nil {
		return Message{}, false, err
	}
	found = m.describe()
	found.Claim = claim
	return found, true, nil
}

// postAhead is receive for the usual case, in which no message is waiting.
func (s *Service) postAhead(op *Op) bool {
	pending := &s.pending
	if p := op.Peer; p != nil {
		if pending = &p.pending; p.service != s || p.closed || p.state != open {
			return false
		}
	}
	if s.closed || op.Claim != 0 || s.unreceived.Len() > 0 {
		return false
	}
	pending.Push(&op.pendingLink, op)
	s.listFor(op).Push(&op.queueLink, op) // being new, it is the youngest
	return true
}

// receive starts a Recv or Claim, or starts it again after its message fell through.
func (s *Service) receive(op *Op) {
	for {
		m, err := s.look(op.Peer, op.Tag, op.Ignore, op.Claim)
		switch {
		case err != nil:
			op.finish(err)
		case m == nil:
			s.track(op)
			s.listFor(op).Insert(&op.queueLink, op, olderOp)
		case m.number != 0 && m.from.state != open && op.Claim == 0:
			m.discard() // its sender is leaving
			continue
		default:
			s.give(op, m)
		}
		return
	}
}

func (s *Service) track(op *Op) {
	switch {
	case op.pendingLink.Linked():
	case op.Peer != nil:
		op.Peer.pending.Push(&op.pendingLink, op)
	default:
		s.pending.Push(&op.pendingLink, op)
	}
}

func (s *Service) give(op *Op, m *message) {
	p := m.from
	if !m.claimed {
		m.unlink()
	}
	switch found := m.describe(); {
	case op.Kind == Claim:
		if !m.claimed {
			if s.claims == nil {
				s.claims = map[uint64]*message{}
			}
			m.claimed, s.claims[m.order] = true, m
			p.claimed.Push(&m.peerLink, m)
		}
		p.pass(op, m.order)
		found.Claim = m.order
		op.Message = found
		op.finish(nil)
	case m.number == 0 && op.fill(m.payload()) != region.OK:
		if op.finish(transport.ErrBuffer); !m.claimed {
			s.place(m)
		}
	case m.number == 0:
		p.pass(op, m.order)
		m.discard()
		op.finish(op.received(p, found.Tag, found.Data, found.Len))
	case p.state != open:
		m.discard()
		op.finish(p.err)
	case m.withdrawn:
		m.discard()
		p.grantCredit()
		op.finish(errWithdrawn)
	default:
		s.track(op)
		p.fetch(op, m)
	}
}

// received gives the outcome of a Recv whose buffer has been filled.
func (op *Op) received(from *Peer, tag, data uint64, length int) error {
	m := &op.Message
	m.From, m.Tag, m.Data, m.Len = from, tag, data, length
	if length > len(op.Buf) && length > op.Len() {
		return truncated(length, op.Len())
	}
	return nil
}

func truncated(length, room int) error {
	return transport.Faultf(ErrTruncated, "a message of %d bytes was cut to the buffer's %d", length, room).
		Try("use a longer buffer, or Claim to learn the length")
}
