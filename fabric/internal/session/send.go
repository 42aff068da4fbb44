package session

import (
	"github.com/xfab-io/xfab/fabric/internal/fifo"
	"github.com/xfab-io/xfab/fabric/internal/link"
	"github.com/xfab-io/xfab/fabric/internal/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

// piece is a range of the stream or of a long transfer.
type piece struct {
	op, offset uint64
	length     uint32
	kind       wire.PieceKind
}

type pieces = fifo.Queue[piece]

// extend joins next to p if it follows directly.
func (p *piece) extend(next piece) bool {
	if p.kind != next.kind || p.op != next.op || p.offset+uint64(p.length) != next.offset {
		return false
	}
	p.length += next.length
	return true
}

func (p *piece) skip(n int) {
	p.offset += uint64(n)
	p.length -= uint32(n)
}

// frameBurst is how many packets a session sends in one turn outside trains.
const frameBurst = 32

// Transmit sends one turn's worth of packets, and reports whether more could go.
func (s *Session) Transmit(now mono.Time) (more bool) {
	switch s.state {
	case dialing, ending, ended:
		return false
	}
	s.notePause(now)
	s.window.held = false
	if s.mayCarryData() {
		more = s.sendData(now)
	} else {
		s.life.choreAt = min(s.life.choreAt, now.Add(strictRecheck))
	}
	return s.sendControl(now) || more
}

// sendData sends a short stream first, so that small operations pass long ones.
func (s *Session) sendData(now mono.Time) (more bool) {
	small := s.small
	train := minTrain * s.packetSize(small)
	// Two packets may always fly: the window could be held by a lane that has died.
	for n := s.out.unsent(); n > 0 && n < train && (small.outstanding < 2 || s.window.allows(now)); n = s.out.unsent() {
		if !s.sendStream(now, small, small.via()) {
			return true
		}
	}
	waiting := s.out.unsent() + backlog(&s.repairs) + backlog(&s.transfers)
	if waiting == 0 {
		return false
	}
	l, via, burst := small, small.via(), frameBurst
	if waiting >= train && s.useTrains(now) {
		l, via = &s.lanes[wire.KernelLane], link.Train
		burst = min(maxTrainPackets, maxTrainBytes/s.packetSize(l))
	}
	return s.sendBurst(now, l, via, burst)
}

// sendBurst sends repairs, then the stream or the transfer whose turn it is.
func (s *Session) sendBurst(now mono.Time, l *lane, via link.Via, burst int) (more bool) {
	s.transferTurn = !s.transferTurn
	if s.transfers.Len() > 1 {
		s.transfers.Push(s.transfers.Pop())
	}
	for range burst {
		if !s.window.allows(now) {
			return false
		}
		var sent bool
		switch {
		case s.repairs.Len() > 0:
			sent = s.sendQueued(now, l, via, &s.repairs)
		case s.transfers.Len() > 0 && (s.transferTurn || s.out.unsent() == 0):
			sent = s.sendQueued(now, l, via, &s.transfers)
		case s.out.unsent() > 0:
			sent = s.sendStream(now, l, via)
		default:
			return false
		}
		if !sent {
			break
		}
	}
	return true
}

func (s *Session) hasDataUnderWay() bool {
	return s.window.inFlight+s.repairs.Len()+s.transfers.Len() > 0
}

// backlog is the bytes in the first few pieces: enough to tell a train.
func backlog(q *pieces) (bytes int) {
	for i := range min(q.Len(), minTrain) {
		bytes += int(q.At(i).length)
	}
	return bytes
}

func (s *Session) sendStream(now mono.Time, l *lane, via link.Via) bool {
	p := piece{kind: wire.StreamPiece, offset: s.out.sent}
	n := s.sendPiece(now, l, via, &p, s.out.from(p.offset), false)
	s.out.sent += uint64(n)
	return n > 0
}

// sendQueued sends from the front of q, or drops what nobody needs any more.
func (s *Session) sendQueued(now mono.Time, l *lane, via link.Via, q *pieces) bool {
	p := q.At(0)
	data := s.source(p)
	if len(data) > 0 {
		n := s.sendPiece(now, l, via, p, data, q == &s.repairs)
		if p.skip(n); n < len(data) {
			return n > 0
		}
	}
	q.Pop()
	return true
}

// source returns the bytes of p, or none if they are no longer wanted.
func (s *Session) source(p *piece) []byte {
	switch p.kind {
	case wire.WritePiece:
		return s.ops.writeSource(p)
	case wire.ReadPiece:
		return s.readSource(p)
	}
	if p.offset < s.out.acked {
		p.skip(int(min(s.out.acked-p.offset, uint64(p.length))))
	}
	if p.length == 0 {
		return nil
	}
	return s.out.from(p.offset)[:p.length]
}

// sendPiece sends the start of data, which lies at p, and returns how much
// that was: nothing if the link is full.
func (s *Session) sendPiece(now mono.Time, l *lane, via link.Via, p *piece, data []byte, repair bool) int {
	size := s.packetSize(l)
	b := s.route.Buffer(via, size)
	if b == nil {
		return 0
	}
	b = s.appendHeader(b[:0], l)
	// A repair filled its packet before, and would spill over beside acknowledgements.
	if !repair {
		b = s.appendAcks(now, b)
	}
	b = (&wire.Piece{Kind: p.kind, Op: p.op, Offset: p.offset}).Append(b)
	n := min(len(data), size-len(b)-l.sealer.Overhead())
	b = append(b, data[:n]...)

	sent := sentPacket{piece{p.op, p.offset, uint32(n), p.kind}, now, uint16(len(b) + l.sealer.Overhead()), false}
	if s.window.sent(now, charge(sent.size), &l.rtt) || s.out.refused && n == len(data) {
		wire.AddFlags(b, wire.AckNow)
	}
	if s.life.stalledSince == 0 {
		s.life.stalledSince = now
	}
	if repair {
		s.traffic.Retransmits++
		s.host.Traffic.Retransmits++
	}
	s.life.worked = true
	s.commit(now, l, via, b, sent)
	return n
}

// sendControl sends the pings, probes and acknowledgements that rode on no data.
func (s *Session) sendControl(now mono.Time) (more bool) {
	for i := range s.lanes {
		l := &s.lanes[i]
		if l.usable {
			if size := l.mtu.nextProbe(s.deviceLimit(l)); size > 0 && !s.sendProbe(now, l, size) {
				return true
			}
		}
		if (l.ping || l.answer || l == s.small && s.ackAt != 0 && s.ackAt <= now) && !s.sendSignals(now, l) {
			return true
		}
	}
	return false
}

// sendSignals sends a packet without data on l.
func (s *Session) sendSignals(now mono.Time, l *lane) bool {
	b := s.route.Buffer(l.via(), floorPacket)
	if b == nil {
		return false
	}
	// An answer may be asked for because the last was lost, so it says all again.
	for i := range s.lanes {
		if seen := &s.lanes[i].seen; seen.next > 0 && (l.answer || l.ping) {
			seen.owed = true
		}
	}
	b = s.appendAcks(now, s.appendHeader(b[:0], l))
	if s.move.echo != 0 && l.id == wire.KernelLane {
		b, s.move.echo = wire.AppendResponse(b, s.move.echo), 0
	}
	if s.abort != 0 {
		b = wire.AppendAbort(b, s.abort)
	}
	sent := sentPacket{at: now}
	if l.ping {
		b = wire.AppendPing(b)
		sent.size = uint16(len(b) + l.sealer.Overhead())
	}
	l.ping, l.answer = false, false
	s.commit(now, l, l.via(), b, sent)
	return true
}

// sendProbe sends a ping padded to size bytes.
func (s *Session) sendProbe(now mono.Time, l *lane, size int) bool {
	b := s.route.Buffer(l.via(), size)
	if b == nil {
		return false
	}
	b = wire.AppendPadding(wire.AppendPing(s.appendHeader(b[:0], l)), size-l.sealer.Overhead())
	l.mtu.probing = true
	s.commit(now, l, l.via(), b, sentPacket{at: now, size: uint16(size), probe: true})
	return true
}

func (s *Session) appendHeader(b []byte, l *lane) []byte {
	h := wire.Header{Type: wire.Data, Flags: l.id.Flag(), Session: s.id.Other(), Number: uint32(l.next)}
	if s.small.id == wire.FastLane {
		h.Flags |= wire.PrefersFast
	}
	return wire.AppendReceived(h.Append(b), s.in.got.whole)
}

func (s *Session) appendAcks(now mono.Time, b []byte) []byte {
	for i := range s.lanes {
		if l := &s.lanes[i]; l.seen.owed {
			b = l.seen.appendAck(b, l.id, now)
		}
	}
	s.ackAt = 0
	return b
}

// commit seals the packet in the route's buffer and hands it over.
func (s *Session) commit(now mono.Time, l *lane, via link.Via, b []byte, sent sentPacket) {
	s.route.Commit(len(l.sealer.Seal(b, l.next)))
	s.countSent(via)
	s.remember(now, l, sent)
}

func (s *Session) countSent(via link.Via) {
	if via == link.Frame && s.path.XDP {
		s.traffic.SentXDP++
		s.host.Traffic.SentXDP++
	} else {
		s.traffic.SentKernel++
		s.host.Traffic.SentKernel++
	}
}

// packetSize is the largest packet that l can send now.
func (s *Session) packetSize(l *lane) int { return min(l.mtu.size, s.deviceLimit(l)) }

func (s *Session) deviceLimit(l *lane) int {
	limit := s.path.MaxKernel
	if l.id == wire.FastLane {
		limit = s.path.MaxFrame
	}
	return min(max(limit, floorPacket), maxPacket)
}
