package session

import (
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/region"
)

// maxTransfers bounds the queue of transfers: MaxOps each way, and as many again
// that were cancelled and have not come to the front yet.
const maxTransfers = 4 * wire.MaxOps

// queueTransfer lines up a long transfer's data. Transfers take turns, so a
// shorter one never waits for the whole of a longer.
func (s *Session) queueTransfer(p piece) {
	if s.transfers.Len() >= maxTransfers {
		for range s.transfers.Len() {
			if queued := s.transfers.Pop(); len(s.source(&queued)) > 0 {
				s.transfers.Push(queued)
			}
		}
	}
	if s.transfers.Len() >= maxTransfers {
		s.violate("it has too many transfers under way")
		return
	}
	s.transfers.Push(p)
}

// place copies a piece of a transfer to its offset in memory, if it is new. It
// reports false if the piece lies outside, or would make too many gaps.
func place(memory []byte, got *progress, offset uint64, data []byte) (bool, region.Verdict) {
	part := span{offset, offset + uint64(len(data))}
	switch {
	case part.end > uint64(len(memory)):
		return false, region.OK
	case got.has(part):
		return true, region.OK
	case !got.add(part):
		return false, region.OK
	}
	return true, region.Copy(memory[offset:], data)
}

// sourceFaulted ends the transfer that p, which source has just found, belongs to.
func (s *Session) sourceFaulted(p *wire.Piece) {
	if p.Kind == wire.ReadPiece {
		s.finishService(&s.served[p.Op%wire.MaxOps], region.Faulted)
	} else {
		s.abandon(s.ops.find(p.Op), transport.ErrBuffer)
	}
	s.Stir()
}
