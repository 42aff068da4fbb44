package engine

import (
	"context"
	"errors"

	"github.com/xfab-io/xfab/fabric/internal/container"
)

// MaxDiscards bounds a service's discards that wait for their message, which may never come.
const MaxDiscards = 1 << 14

// discard is a receive with no buffer, for which nobody waits.
type discard struct {
	op   Op
	link container.Link[discard]
}

// Discard drops the message that a receive would take, now or when it comes.
// Beyond MaxDiscards the oldest is forgotten.
func (s *Service) Discard(from *Peer, tag, ignore, claim uint64) error {
	d := new(discard)
	d.op.Request = Request{Kind: Recv, Peer: from, Tag: tag, Ignore: ignore, Claim: claim}
	d.op.unwanted, d.op.Done = true, func(*Op) { d.link.Remove() }
	s.discards.Push(&d.link, d)
	if s.Post(&d.op); s.discards.Len() > MaxDiscards {
		oldest := s.discards.First()
		oldest.link.Remove()
		s.engine.Cancel(&oldest.op, context.Canceled)
	}
	if errors.Is(d.op.Err, ErrTruncated) {
		return nil
	}
	return d.op.Err
}
