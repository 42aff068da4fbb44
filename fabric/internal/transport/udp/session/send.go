package session

import (
	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// piece is a range of the stream or of a long transfer.
type piece struct {
	op, offset uint64
	length     uint32
	kind       wire.PieceKind
}

type pieces = container.Queue[piece]

// extend joins next to p if it follows directly.
func (p *piece) extend(next piece) bool {
	if p.kind != next.kind || p.op != next.op || p.offset+uint64(p.length) != next.offset {
		return false
	}
	p.length += next.length
	return true
}

func (p *piece) set(at *wire.Piece, length int) {
	p.op, p.offset, p.length, p.kind = at.Op, at.Offset, uint32(length), at.Kind
}

func (p *piece) skip(n int) {
	p.offset += uint64(n)
	p.length -= uint32(n)
}

// frameBurst is how many packets a session sends in one turn outside trains.
const frameBurst = 32

// Transmit sends one turn's worth of packets, and reports whether more could go.
func (s *Session) Transmit(now mono.Time) (more bool) {
	s.Settle()
	switch s.state {
	case dialing, ending, ended:
		return false
	}
	s.notePause(now)
	s.window.held = false
	if s.call.request.Op != 0 && s.call.retryAt == 0 {
		s.sendDirect(now)
	}
	if s.mayCarryData() {
		more = s.sendData(now)
	} else if s.path.Reason != netio.NoLease { // whose end is an arrival
		s.life.choreAt = min(s.life.choreAt, now.Add(strictRecheck))
	}
	s.resumeKeepalives(now)
	return s.sendControl(now) || more
}

// sendData sends a short stream first, so that small operations pass long ones.
func (s *Session) sendData(now mono.Time) (more bool) {
	t := turn{now: now, lane: s.small, via: s.small.via(), size: s.packetSize(s.small), packets: frameBurst}
	train := minTrain * t.size
	if n := s.out.unsent(); n > 0 && n < train {
		s.sendStream(&t)
	}
	waiting := s.out.unsent() + backlog(&s.repairs) + backlog(&s.transfers)
	if waiting == 0 {
		return false
	}
	if waiting >= train && s.useTrains(now) {
		l := &s.lanes[wire.KernelLane]
		t = turn{now: now, lane: l, via: netio.Batch, size: s.packetSize(l)}
		t.packets = min(maxTrainPackets, maxTrainBytes/t.size)
	}
	return s.sendBurst(&t)
}

// turn is how a session is sending just now.
type turn struct {
	now  mono.Time
	lane *lane
	via  netio.Via
	// size is that of a full packet, and packets how many more may go: none once the link is full.
	size, packets int
	// blocked is set when the window has ended the turn.
	blocked bool
}

// sendBurst sends repairs, then the stream or the transfer whose turn it is.
func (s *Session) sendBurst(t *turn) (more bool) {
	s.transferTurn = !s.transferTurn
	if s.transfers.Len() > 1 {
		s.transfers.Push(s.transfers.Pop())
	}
	for t.packets > 0 && !t.blocked {
		switch {
		case s.repairs.Len() > 0:
			s.sendQueued(t, &s.repairs)
		case s.transfers.Len() > 0 && (s.transferTurn || s.out.unsent() == 0):
			s.sendQueued(t, &s.transfers)
		case s.out.unsent() > 0:
			s.sendStream(t)
		default:
			return false
		}
	}
	return !t.blocked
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

func (s *Session) sendStream(t *turn) {
	p := wire.Piece{Kind: wire.StreamPiece, Offset: s.out.sent}
	s.out.sent += uint64(s.sendPiece(t, p, s.out.from(p.Offset), false))
}

// sendQueued sends from the front of q, or drops what nobody needs any more.
func (s *Session) sendQueued(t *turn, q *pieces) {
	p := q.At(0)
	data := s.source(p)
	n := s.sendPiece(t, wire.Piece{Kind: p.kind, Op: p.op, Offset: p.offset}, data, q == &s.repairs)
	// Sending may have added a repair, and so moved or lengthened the front.
	if p = q.At(0); len(data) > 0 {
		p.skip(n)
	}
	if p.length == 0 || len(data) == 0 {
		q.Pop()
	}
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

// sendPiece sends as much of data, which lies at p, as the turn and the window
// allow, and returns how much that was.
func (s *Session) sendPiece(t *turn, p wire.Piece, data []byte, repair bool) (sent int) {
	l, now, first := t.lane, t.now, t.lane.next
	trailer := l.sealer.Overhead()
	for ; sent < len(data) && t.packets > 0; t.packets-- {
		// The window could be held by a lane that has died, so two packets may always fly.
		if t.blocked = (l != s.small || l.outstanding >= 2) && !s.window.allows(now); t.blocked {
			break
		}
		b := s.route.Buffer(t.via, t.size)
		if b == nil {
			t.packets = 0
			break
		}
		b = s.appendHeader(b[:0], l)
		// A repair filled its packet before, and would spill over beside acknowledgements.
		if s.ackAt != 0 && !repair {
			b = s.appendAcks(now, b)
		}
		control := b
		b = p.Append(b)
		n := min(len(data)-sent, t.size-len(b)-trailer)
		size := uint16(len(b) + n + trailer)
		if sent += n; s.window.sent(now, charge(size), &l.rtt) || s.out.refused && sent == len(data) {
			wire.AddFlags(b, wire.AckNow)
		}
		if p.Kind == wire.StreamPiece {
			s.route.Commit(l.sealer.SealWith(b, data[sent-n:sent], l.next))
		} else if region.Guard(func() { s.route.Commit(l.sealer.SealWith(b, data[sent-n:sent], l.next)) }) != region.OK {
			// The window has counted the packet, so it leaves as a ping of that size.
			s.route.Commit(len(l.sealer.Seal(wire.AppendPadding(wire.AppendPing(control), int(size)-trailer), l.next)))
			s.remember(now, l, size)
			s.sourceFaulted(&p)
			break
		}
		s.remember(now, l, size).piece.set(&p, n)
		p.Offset += uint64(n)
	}
	if packets := l.next - first; packets > 0 {
		s.noteData(now, t.via, packets)
		if repair {
			s.traffic.Retransmits += packets
			s.host.Traffic.Retransmits += packets
		}
	}
	return sent
}

func (s *Session) noteData(now mono.Time, via netio.Via, packets uint64) {
	s.countSent(via, packets)
	if s.life.worked = true; s.life.stalledSince == 0 {
		s.life.stalledSince = now
	}
}

// sendControl sends the pings, probes and acknowledgements that rode on no data.
func (s *Session) sendControl(now mono.Time) (more bool) {
	for i := range s.lanes {
		l := &s.lanes[i]
		if l.mtu.unsettled {
			if size := l.mtu.nextProbe(s.deviceLimit(l)); l.usable && size > 0 && !s.sendProbe(now, l, size) {
				return true
			}
			l.mtu.unsettled = false
		}
		if (l.ping || l.answer || l == s.small && s.ackDue(now)) && !s.sendSignals(now, l) {
			return true
		}
	}
	return false
}

// sendSignals sends a packet without data on l.
func (s *Session) sendSignals(now mono.Time, l *lane) bool {
	keepalive := l.ping && l.id == wire.KernelLane
	b := s.host.keepalive[:]
	if !keepalive {
		if b = s.route.Buffer(l.via(), floorPacket); b == nil {
			return false
		}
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
	var awaited uint16
	if l.ping {
		b = wire.AppendPing(b)
		awaited = uint16(len(b) + l.sealer.Overhead())
	}
	l.ping, l.answer = false, false
	if keepalive {
		s.sendKeepalive(now, l.sealer.Seal(b, l.next))
	} else {
		s.commit(l, b)
	}
	s.remember(now, l, awaited)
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
	s.commit(l, b)
	s.remember(now, l, uint16(size)).probe = true
	return true
}

func (s *Session) header(l *lane) wire.Header {
	h := wire.Header{Type: wire.Data, Flags: l.id.Flag(), Session: s.id.Other(), Number: uint32(l.next)}
	if s.small.id == wire.FastLane {
		h.Flags |= wire.PrefersFast
	}
	return h
}

func (s *Session) appendHeader(b []byte, l *lane) []byte {
	return wire.AppendReceived(s.header(l).Append(b), s.in.got.whole)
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
func (s *Session) commit(l *lane, b []byte) {
	s.route.Commit(len(l.sealer.Seal(b, l.next)))
	s.countSent(l.via(), 1)
}

func (s *Session) countSent(via netio.Via, packets uint64) {
	if via == netio.Frame && s.path.XDP {
		s.traffic.SentXDP += packets
		s.host.Traffic.SentXDP += packets
	} else {
		s.traffic.SentKernel += packets
		s.host.Traffic.SentKernel += packets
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
