package udp

import (
	"slices"
	"sort"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

const (
	// maxStream is how far a stream may reach beyond its first gap, and maxEarly
	// in how many packets.
	maxStream = 16 << 20
	maxEarly  = 1 << 14
	// earlyOverhead is what the budget is charged for a packet beyond its buffer.
	earlyOverhead = 128
)

// receiveStream is the bytes from the peer. What comes in order goes to the engine
// straight from its packet. Only what is ahead of a gap is copied.
type receiveStream struct {
	received progress
	early    []earlyPacket // by start
	held     int           // what they take of the budget
	// duplicate is wire.Options.Duplicate, until it has been sent.
	duplicate uint64
	// hasNews is whether the next acknowledgement needs options.
	hasNews bool
}

// earlyPacket has no buffer if its bytes are skipped.
type earlyPacket struct {
	span
	buffer *container.Buffer
	cause  region.Verdict
}

// takeData joins the bytes at part to the stream. data is nil if they are skipped.
// What cannot be taken is not acknowledged, and so comes again.
func (s *session) takeData(now mono.Time, part span, data []byte, cause region.Verdict) {
	in := &s.in
	switch {
	case s.state >= ending:
		return
	case s.life.challengedAt != 0:
		s.t.drops[dropPaused]++
		return
	case part.end-part.start > transport.MaxData:
		s.violate("it skipped more than a frame holds")
		return
	}
	s.life.work(now)
	s.grant.used = true
	if part.start <= in.received.whole && in.received.whole < part.end {
		s.deliver(part, data, cause)
		if len(in.early) == 0 {
			s.ackAt = min(s.ackAt, now.Add(ackDelay))
			return
		}
		s.deliverEarly()
	} else if in.received.has(part) {
		s.t.drops[dropDuplicate]++
		if in.duplicate == 0 {
			in.duplicate = uint64(uint32(part.start)) + 1
		}
	} else if !s.keepEarly(part, data, cause) {
		s.t.drops[dropNoRoom]++
	}
	s.ackAt, in.hasNews = now, true
}

// deliver hands the engine what is new of part, which starts within the stream so far.
func (s *session) deliver(part span, data []byte, cause region.Verdict) {
	whole := s.in.received.whole
	s.in.received.whole = part.end
	switch {
	case data == nil && cause == region.OK:
		s.end(errPeerClosed, 0)
	case s.state != open: // After Close, the stream is only acknowledged.
	case data == nil:
		s.events.Skipped(int(part.end-whole), cause)
	default:
		s.t.frames += s.events.Received(data[whole-part.start:])
	}
}

// keepEarly reports whether there was room.
func (s *session) keepEarly(part span, data []byte, cause region.Verdict) bool {
	in, t := &s.in, s.t
	// A gap may stay open. So all get half the budget, and each no more than it leaves the others.
	cost := len(data) + len(data)/8 + earlyOverhead
	if part.end > in.received.whole+maxStream || len(in.early) == maxEarly || in.held+t.early+cost > t.cfg.Budget/2 ||
		t.buffered+cost > t.cfg.Budget || !in.received.addBeyond(part) {
		return false
	}
	defer s.countEarly(t.buffered)
	p := earlyPacket{span: part, cause: cause}
	if t.buffered += earlyOverhead; data != nil {
		p.buffer = t.newBuffer(len(data))
		p.buffer.Bytes = append(p.buffer.Bytes, data...)
	}
	at := sort.Search(len(in.early), func(i int) bool { return in.early[i].start > part.start })
	in.early = slices.Insert(in.early, at, p)
	return true
}

// deliverEarly hands over the packets whose gap has closed.
func (s *session) deliverEarly() {
	in := &s.in
	for len(in.early) > 0 && in.early[0].start <= in.received.whole {
		if p := &in.early[0]; p.end > in.received.whole && s.state < ending {
			var data []byte
			if p.buffer != nil {
				data = p.buffer.Bytes
			}
			s.deliver(p.span, data, p.cause)
		}
		s.dropFirstEarly()
	}
	in.received.dropReached()
}

func (s *session) dropFirstEarly() {
	in := &s.in
	defer s.countEarly(s.t.buffered)
	if s.t.buffered -= earlyOverhead; in.early[0].buffer != nil {
		s.t.freeBuffer(in.early[0].buffer)
	}
	if in.early[0], in.early = (earlyPacket{}), in.early[1:]; len(in.early) == 0 {
		in.early = nil
	}
}

// countEarly puts a change in the budget's use, since before, down to early packets.
func (s *session) countEarly(before int) {
	s.in.held += s.t.buffered - before
	s.t.early += s.t.buffered - before
}

// ackOptions starts the options of a packet with what the Ack field cannot say.
// Of many ranges it names the lowest, which repairs change, and the newest.
func (s *session) ackOptions() *wire.Options {
	in, o := &s.in, &s.t.sending
	*o = wire.Options{Ranges: o.Ranges[:0], Duplicate: in.duplicate}
	in.duplicate, in.hasNews = 0, false
	whole, beyond := in.received.whole, in.received.beyond
	for i := range min(len(beyond), wire.MaxRanges) {
		if i >= wire.MaxRanges/2 {
			i += len(beyond) - min(len(beyond), wire.MaxRanges)
		}
		o.Ranges = append(o.Ranges, wire.Range{Start: uint32(beyond[i].start - whole), End: uint32(beyond[i].end - whole)})
	}
	return o
}
