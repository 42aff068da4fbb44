package udp

import (
	"time"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/netio"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

// reorderThreshold is how many later packets show a loss on a path that keeps order.
const reorderThreshold = 3

// sentPacket is what is kept of a packet of data until its fate is known.
type sentPacket struct {
	span
	number uint64
	at     mono.Time
	// size is zero once the packet has been acknowledged or given up.
	size uint16
	via  netio.Via
}

// link tells the two apart on which packets keep their order: AF_XDP overtakes the socket.
func (p *sentPacket) link() int { return int(min(p.via, netio.Single)) }

// flight is the data that is on its way, and the data that was lost.
type flight struct {
	// Both are in the order of sending, which for originals is that of the stream.
	originals, repairs container.Queue[sentPacket]
	lost               container.Queue[span]
	lostBytes          int

	// delivered follows, for each link, the number of the latest packet known to have arrived.
	delivered [2]uint64
	// since is when the peer last acknowledged something new, or when the wait for that began.
	since mono.Time
	// lossAt is when an overtaken packet will count as lost, and probeAt when silence earns a probe.
	lossAt, probeAt mono.Time

	// slack is the extra time that an overtaken packet gets, once the path has reordered.
	slack time.Duration
	// suspect is the data whose loss last cut the window, until that proves false.
	suspect       span
	suspectResent bool
}

// nextPart returns the bytes to send next, and whether they were sent before.
func (s *session) nextPart() (part span, repair bool) {
	if f := &s.flight; f.lost.Len() > 0 {
		return *f.lost.At(0), true
	}
	return span{s.out.sent, s.out.end}, false
}

// sentData remembers a packet that carries part, which starts as nextPart's does.
func (s *session) sentData(now mono.Time, via netio.Via, part span, size int, repair bool) {
	f := &s.flight
	queue := &f.originals
	if repair {
		queue = &f.repairs
		f.dropLostBelow(part.end)
		f.suspectResent = f.suspectResent || part.start == f.suspect.start
		s.countRetransmit()
	} else {
		s.out.sent = part.end
	}
	*queue.Extend() = sentPacket{part, s.next, now, uint16(size), via}
	if via == netio.Batch {
		s.link.batchEnd = max(s.link.batchEnd, part.end)
	}
	if f.since == 0 {
		f.since = now
	}
	if f.probeAt == mono.Never {
		f.probeAt = now.Add(s.probeTimeout())
	}
	s.window.sent(now, charge(size), &s.rtt)
	s.life.work(now)
}

// dropLostBelow drops what the first span of lost data has below end.
func (f *flight) dropLostBelow(end uint64) {
	first := f.lost.At(0)
	end = min(max(end, first.start), first.end)
	f.lostBytes -= int(end - first.start)
	if first.start = end; end == first.end {
		f.lost.Drop()
	}
}

// acknowledged applies the peer's word of what has arrived: all below ack, and the ranges.
func (s *session) acknowledged(now mono.Time, ack uint64, ranges []wire.Range) {
	f, inFlight := &s.flight, s.window.inFlight
	top := ack
	if len(ranges) > 0 {
		top += uint64(ranges[len(ranges)-1].End)
	}
	var newest *sentPacket
	for i := 0; i < f.originals.Len() && f.originals.At(i).start < top; i++ {
		if p := f.originals.At(i); p.size != 0 && covers(ack, ranges, p.span) {
			newest = p
			s.arrived(p)
		}
	}
	if newest != nil {
		f.delivered[newest.link()] = max(f.delivered[newest.link()], newest.number+1)
		s.rtt.sample(now.Sub(newest.at), s.t.cfg.PeerTimeout)
	}
	for i := range f.repairs.Len() {
		if p := f.repairs.At(i); p.size != 0 && covers(ack, ranges, p.span) {
			// What is acknowledged sooner than a round trip was the original, arriving late.
			if s.arrived(p); now.Sub(p.at) >= s.rtt.least {
				f.delivered[p.link()] = max(f.delivered[p.link()], p.number+1)
			}
		}
	}
	if f.suspect.end != 0 && !f.suspectResent && covers(ack, ranges, f.suspect) {
		s.undoLoss()
	}

	if ack > s.out.acked || s.window.inFlight < inFlight {
		f.since, f.probeAt = now, now.Add(s.probeTimeout())
	}
	if ack > s.out.acked {
		s.release(ack)
		for n := f.lost.Len(); n > 0; n-- {
			part := f.lost.Pop()
			f.lostBytes -= int(part.end - part.start)
			f.addLost(span{max(part.start, ack), part.end})
		}
	}
	s.detectLoss(now, 0)
	if s.state == closing && s.out.acked == s.out.end {
		s.end(nil, 0)
	} else if s.out.refusedFrame || s.out.refusedData {
		s.raiseWritable()
	}
}

func covers(ack uint64, ranges []wire.Range, part span) bool {
	for _, r := range ranges {
		if ack+uint64(r.Start) <= part.start && part.end <= ack+uint64(r.End) {
			return true
		}
	}
	return part.end <= ack
}

func (s *session) arrived(p *sentPacket) {
	s.link.mtu.arrived(int(p.size))
	s.window.acked(charge(int(p.size)), p.at)
	p.size = 0
}

func (f *flight) addLost(part span) {
	if part.start >= part.end {
		return
	}
	f.lostBytes += int(part.end - part.start)
	if n := f.lost.Len(); n > 0 && f.lost.At(n-1).end == part.start {
		f.lost.At(n - 1).end = part.end
	} else {
		f.lost.Push(part)
	}
}

// undoLoss takes back the last cut of the window, whose packet had only been overtaken.
func (s *session) undoLoss() {
	f := &s.flight
	f.suspect, f.slack = span{}, min(max(2*f.slack, s.rtt.smoothed/4), 2*s.rtt.probeTimeout())
	s.window.undo()
}

// detectLoss gives up the packets that were overtaken by enough packets or time,
// and all that were sent by probedAt, which the answer to a probe has left out.
func (s *session) detectLoss(now, probedAt mono.Time) {
	f := &s.flight
	f.lossAt = mono.Never
	var largest sentPacket
	for _, queue := range [...]*container.Queue[sentPacket]{&f.repairs, &f.originals} {
		for ; queue.Len() > 0; queue.Drop() {
			p := queue.At(0)
			if p.size == 0 {
				continue
			}
			if at := s.lostAt(p); p.at > probedAt && at > now {
				f.lossAt = min(f.lossAt, at)
				break
			}
			if p.size >= largest.size {
				largest = *p
			}
			s.lose(now, p)
		}
	}
	if s.window.inFlight == 0 {
		if f.probeAt = mono.Never; f.lostBytes == 0 {
			f.since = 0
		}
	}
	if largest.size > 0 {
		s.noteLostSize(now, &largest)
	}
}

// lostAt is when p will count as lost, going by the packets that have overtaken it.
func (s *session) lostAt(p *sentPacket) mono.Time {
	f := &s.flight
	switch same, other := f.delivered[p.link()], f.delivered[p.link()^1]; {
	case p.number+reorderThreshold < same && f.slack == 0:
		return p.at
	case p.number < same:
		return p.at.Add(max(s.rtt.latest, s.rtt.least)*9/8 + f.slack)
	case p.number < other:
		return p.at.Add(s.probeTimeout() + f.slack)
	}
	return mono.Never
}

// lose queues p's data to be sent again.
func (s *session) lose(now mono.Time, p *sentPacket) {
	f := &s.flight
	if s.window.lost(now, charge(int(p.size)), p.at, &s.rtt) {
		f.suspect, f.suspectResent = p.span, false
	}
	f.addLost(span{max(p.start, s.out.acked), p.end})
	s.asked = false // It may be this packet that told of the backlog.
}
