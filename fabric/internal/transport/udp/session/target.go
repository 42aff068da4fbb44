package session

import (
	"encoding/binary"

	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/region"
)

// service is a long transfer to or from our memory, in the slot that the peer
// chose. It holds no memory: the region is found anew for every packet, so
// closing it stops the transfer at once. A read's stays until its slot is reused.
type service struct {
	op     uint64 // zero if free
	kind   wire.PieceKind
	ref    region.Ref
	offset uint64
	length int
	got    progress
}

// Admit implements transport.Conn.
func (s *Session) Admit() {
	s.admitted = true
	s.route.Serve(s.state == open && s.host.Secret == nil && s.peer.Features&wire.Direct != 0)
}

// resolve returns the memory that a request names, if the peer may have it.
func (s *Session) resolve(r *wire.Request) ([]byte, region.Verdict) {
	if !s.admitted {
		return nil, region.BadKey
	}
	return s.host.Regions.Resolve(&r.Ref, r.Offset, uint64(r.Length), r.Kind.Needs())
}

// serve checks a request and carries it out, or begins to.
func (s *Session) serve(r *wire.Request) {
	if s.overdrawn() {
		return
	}
	memory, verdict := s.resolve(r)
	answer := wire.Reply{Op: r.Op, Verdict: verdict}
	var word [region.WordSize]byte
	switch {
	case verdict != region.OK || r.Length == 0:
	case r.Kind == wire.Write:
		answer.Verdict = region.Copy(memory, r.Data)
	case r.Kind == wire.FetchAdd:
		found, verdict := region.TryFetchAdd(memory, r.Operand)
		answer.Verdict, answer.Data = verdict, binary.LittleEndian.AppendUint64(word[:0], found)
	case r.Kind == wire.CompareSwap:
		found, verdict := region.TryCompareSwap(memory, r.Expect, r.Operand)
		answer.Verdict, answer.Data = verdict, binary.LittleEndian.AppendUint64(word[:0], found)
	case r.Kind == wire.LongWrite:
		s.beginService(r, wire.WritePiece)
		s.reply(wire.Proceed, answer)
		return
	case s.roomInline(r.Length):
		if answer.Verdict = region.Guard(func() { s.reply(wire.Done, wire.Reply{Op: r.Op, Data: memory}) }); answer.Verdict == region.OK {
			return
		}
	default:
		s.beginService(r, wire.ReadPiece)
		s.queueTransfer(piece{op: r.Op, length: uint32(r.Length), kind: wire.ReadPiece})
		return
	}
	s.reply(wire.Done, answer)
}

// overdrawn cuts off a peer that asks for answers without taking them.
func (s *Session) overdrawn() bool {
	if s.out.len() > streamCeiling {
		s.violate("it has too many operations under way")
	}
	return s.state != open
}

func (s *Session) beginService(r *wire.Request, kind wire.PieceKind) {
	i := int(r.Op % wire.MaxOps)
	if i >= len(s.served) {
		s.served = append(s.served, make([]service, i+1-len(s.served))...)
	}
	v := &s.served[i]
	s.endService(v)
	v.op, v.kind, v.ref, v.offset, v.length = r.Op, kind, r.Ref, r.Offset, r.Length
	if kind == wire.WritePiece && !s.host.Strict {
		s.host.awaited++
	}
}

func (s *Session) endService(v *service) {
	if v.kind == wire.WritePiece && !s.host.Strict {
		s.host.awaited--
	}
	v.got.reset()
	*v = service{got: v.got}
}

// resume finds a transfer and its memory. If the region has been closed, it
// ends the transfer and tells the peer.
func (s *Session) resume(op uint64, kind wire.PieceKind, need region.Access) (*service, []byte) {
	i := int(op % wire.MaxOps)
	if i >= len(s.served) || s.served[i].op != op || s.served[i].kind != kind {
		return nil, nil
	}
	v := &s.served[i]
	memory, verdict := s.host.Regions.Resolve(&v.ref, v.offset, uint64(v.length), need)
	if verdict != region.OK {
		s.finishService(v, verdict)
		return nil, nil
	}
	return v, memory
}

// finishService ends a transfer and tells the peer how.
func (s *Session) finishService(v *service, verdict region.Verdict) {
	s.reply(wire.Done, wire.Reply{Op: v.op, Verdict: verdict})
	s.endService(v)
}

// takeWrite places a piece of a long write. One of a finished write touches nothing.
func (s *Session) takeWrite(p *wire.Piece, data []byte) bool {
	v, memory := s.resume(p.Op, wire.WritePiece, region.Write)
	if v == nil {
		return true
	}
	taken, verdict := place(memory, &v.got, p.Offset, data)
	if verdict != region.OK || v.got.whole == uint64(v.length) {
		s.finishService(v, verdict)
	}
	return taken
}

func (s *Session) readSource(p *piece) []byte {
	_, memory := s.resume(p.op, wire.ReadPiece, region.Read)
	// The peer may have named a shorter read alike.
	if p.offset+uint64(p.length) > uint64(len(memory)) {
		return nil
	}
	return memory[p.offset:][:p.length]
}

// serveCancel drops a transfer. The answer frees the peer's slot.
func (s *Session) serveCancel(op uint64) {
	if s.overdrawn() {
		return
	}
	if i := int(op % wire.MaxOps); i < len(s.served) && s.served[i].op == op {
		s.endService(&s.served[i])
	}
	s.reply(wire.Done, wire.Reply{Op: op})
}

// stopServing drops every transfer, and stops the XDP program.
func (s *Session) stopServing() {
	s.route.Serve(false)
	for i := range s.served {
		s.endService(&s.served[i])
	}
	s.served = nil
}

// trimServed gives back the slots if no transfer needs one.
func (s *Session) trimServed() {
	if s.hasDataUnderWay() {
		return
	}
	for i := range s.served {
		if s.served[i].kind == wire.WritePiece {
			return
		}
	}
	s.served = nil
}
