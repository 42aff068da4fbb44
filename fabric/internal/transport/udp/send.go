package udp

import (
	"math"

	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// transmit sends one turn's worth of packets, and reports whether more could go.
func (s *session) transmit(now mono.Time) (more bool) {
	if s.state != open && s.state != closing {
		return false
	}
	s.notePause(now)
	more = s.call.retryAt <= now && !s.sendDirect(now)
	s.window.heldUntil = mono.Never
	if waiting := s.waiting(); waiting > 0 {
		more = s.sendData(now, waiting) || more
	}
	if !s.hasLink() && s.unsent() > 0 && s.life.offXDPSince == 0 {
		s.life.work(now)
		s.life.upkeepAt = now // to ask for the lease, and wait for it
	}
	if s.signals.pending || s.ackAt <= now {
		more = !s.sendSignals(now) || more
	}
	return more
}

// waiting is how many bytes are ready to be sent, or sent again.
func (s *session) waiting() int {
	if !s.hasLink() || s.call.holdsStream {
		return 0
	}
	return s.unsent()
}

func (s *session) unsent() int { return s.out.unsent() + s.flight.lostBytes }

// sendData cuts packets from the stream, repairs first, as far as the congestion
// window and the peer's grant allow.
func (s *session) sendData(now mono.Time, waiting int) (more bool) {
	via, size, packets := s.chooseLink(now, waiting)
	f := s.fields(now)
	for ; packets > 0; packets-- {
		if !s.window.allows(now) {
			return false
		}
		if s.next >= s.granted {
			// One small packet may go unasked. It tells the peer of the rest.
			if s.window.inFlight > 0 || s.asked {
				return false
			}
			if size = min(size, unaskedSize); via == netio.Frame && s.life.peerInterval > ringSessions*keepaliveGap {
				if via = netio.Single; s.t.strict {
					g := s.signal()
					g.keepalive, g.bySocket, s.asked = true, true, true
					return false
				}
			}
		}
		b := s.route.Buffer(via, size)
		if b == nil {
			return true
		}
		s.sendPacket(now, via, b, f)
		if s.waiting() == 0 {
			return false
		}
	}
	return true
}

// fields returns what the packets of one turn have in common.
func (s *session) fields(now mono.Time) wire.Fields {
	return wire.Fields{Offset: uint32(s.out.sent), Ack: uint32(s.in.received.whole), Grant: s.renewGrant(now)}
}

// backlog is how many packets of that size so many waiting bytes need, as far as
// the congestion window will soon let them go.
func (s *session) backlog(waiting, size int) uint16 {
	if waiting += s.out.coming; waiting <= 0 {
		return 0
	}
	payload := size - wire.DataSize - s.sealer.Overhead()
	return uint16(min((min(waiting, 2*s.window.size)+payload-1)/payload, math.MaxUint16))
}

// sendPacket fills b with the next data and commits it.
func (s *session) sendPacket(now mono.Time, via netio.Via, b []byte, f wire.Fields) {
	o, flags := &s.out, s.flags(via)
	part, repair := s.nextPart()
	first := o.find(part.start)
	g := o.segments.At(first)

	packet := b[:wire.DataSize]
	if g.data == nil || s.in.hasNews {
		options := s.ackOptions()
		if g.data == nil {
			part.end = min(part.end, g.end)
			options.Skip, options.SkipCause = part.end-part.start, uint64(g.cause)
		}
		packet, flags = options.Append(packet), flags|wire.HasOptions
	}
	last, overhead := first, len(packet)+s.sealer.Overhead()
	if g.data != nil {
		// The data ends with the packet, or before a segment that is skipped.
		part.end = min(part.end, part.start+uint64(len(b)-overhead))
		for o.segments.At(last).end < part.end && o.segments.At(last+1).data != nil {
			last++
		}
		part.end = min(part.end, o.segments.At(last).end)
	}
	length, size := int(part.end-part.start), overhead
	if g.data != nil {
		size += length
	}

	f.Offset, f.Backlog = uint32(part.start), s.backlog(s.waiting()-length, len(b))
	// A short burst that leaves half the window free is acknowledged by the reply.
	long := s.window.inFlight+s.waiting()+o.coming > min(s.window.size/2, ackEvery)
	if long && s.window.wantsAck(charge(size)) || s.grantRunsOut(f.Backlog) || o.refusedFrame && length == o.unsent() {
		flags |= wire.AckNow
	}
	wire.PutData((*[wire.DataSize]byte)(b), flags, s.id.Other(), s.next, f)
	if !s.seal(packet, part, first, last) {
		return
	}
	if s.route.Commit(size); f.Backlog == 0 && s.t.ready.Len() == 0 {
		s.t.port.Flush() // The last packet need not wait for the accounts.
	}
	s.sentData(now, via, part, size, repair)
	s.asked = f.Backlog > 0
	s.sent(now, via)
}

// seal appends part, which lies in the segments from first to last, and protects
// the packet. If the program's memory faults, that segment is skipped from now on.
func (s *session) seal(packet []byte, part span, first, last int) (ok bool) {
	for i := first; ; i++ {
		g := s.out.segments.At(i)
		var data []byte
		if g.data != nil {
			data = g.data[max(part.start, g.start)-g.start : min(part.end, g.end)-g.start]
		}
		add := func() {
			if i == last {
				s.sealer.SealWith(packet, data, s.next)
			} else {
				packet = append(packet, data...)
			}
		}
		if g.owner == nil {
			add()
		} else if verdict := region.Guard(add); verdict != region.OK {
			g.skip(verdict)
			return false
		}
		if i == last {
			return true
		}
	}
}

// sent accounts for any packet that has been committed, and so has acknowledged all.
func (s *session) sent(now mono.Time, via netio.Via) {
	s.next++
	s.ackAt, s.life.sentAt = mono.Never, now
	s.countSent(via, 1)
}
