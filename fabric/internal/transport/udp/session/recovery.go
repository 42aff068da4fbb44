package session

import (
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

const (
	// overtakenBy is how many later packets show a loss on a lane that keeps order.
	overtakenBy = 3
	// maxSent bounds a lane's memory of packets. The window stays far below it.
	maxSent = 1 << 14
)

// reordering is what a lane has learnt of packets that overtake each other.
type reordering struct {
	// slack is the extra time that an overtaken packet is given.
	slack time.Duration
	// suspect follows the number whose loss last cut the window, or is zero.
	suspect uint64
}

// remember keeps the packet just sent until its fate is known. size is zero if it
// asks for no acknowledgement. Otherwise its entry is returned, to be completed.
func (s *Session) remember(now mono.Time, l *lane, size uint16) (p *sentPacket) {
	l.sentAt, s.life.sentAt = now, now
	if size != 0 {
		if l.outstanding++; l.outstanding == 1 && l.probeAt <= now {
			l.waitingSince, l.probeAt = now, now.Add(l.rtt.patience())
		}
		if s.life.unansweredSince == 0 && (l.usable || l == s.small) {
			s.life.unansweredSince = now
		}
	}
	if l.outstanding > 0 {
		if l.sent.Len() == maxSent {
			s.loseOldest(now, l)
			l.sent.Drop()
		}
		p = l.sent.Extend()
		p.at, p.size = now, size
	}
	l.next++
	return p
}

// acknowledged applies the peer's Ack of a lane's packets.
func (s *Session) acknowledged(now mono.Time, l *lane, ack wire.Ack) {
	top := wire.Expand(ack.Largest(), l.next) + 1
	if top > l.next {
		s.violate("it acknowledged a packet that was never sent")
		return
	}
	oldest := l.oldest()
	if top > l.acked {
		if top > oldest {
			if p := l.sent.At(int(top - 1 - oldest)); p.size != 0 {
				l.rtt.sample(now.Sub(p.at), ack.Delay(), s.host.PeerTimeout)
			}
		}
		s.advanced(now, l, top)
	}
	for i, end := 0, top; i < ack.Runs(); i++ {
		gap, length := ack.Run(i)
		if gap+length > end {
			break
		}
		end -= gap
		start := end - length
		for n := max(start, oldest); n < end; n++ {
			s.arrived(l, l.sent.At(int(n-oldest)))
		}
		if start < l.reorder.suspect && l.reorder.suspect <= end {
			l.reorder = reordering{slack: min(max(2*l.reorder.slack, l.rtt.smoothed/4), 2*l.rtt.patience())}
			s.window.undo()
		}
		end = start
	}
	s.detectLoss(now, l)
}

// advanced notes that the peer has had a later packet of l than any before.
func (s *Session) advanced(now mono.Time, l *lane, top uint64) {
	l.acked, l.outrun, l.answered = top, 0, true
	l.waitingSince, l.probeAt = now, now.Add(l.rtt.patience())
	s.life.answered(l.id, top)
	if !l.usable {
		l.usable, l.mtu.unsettled = true, true
		s.chooseLane()
	}
}

func (s *Session) arrived(l *lane, p *sentPacket) {
	if p.size == 0 {
		return
	}
	l.mtu.acked(p)
	if p.piece.length > 0 {
		s.window.acked(charge(p.size), p.at)
		s.life.stalledSince = 0
	}
	p.size = 0
	l.outstanding--
}

// detectLoss gives up the packets that were overtaken by enough packets or time.
func (s *Session) detectLoss(now mono.Time, l *lane) {
	var largest uint16
	var largestAt mono.Time
	l.lossAt = 0
	for l.sent.Len() > 0 {
		if p := l.sent.At(0); p.size != 0 {
			n := l.oldest()
			if n >= l.acked {
				break
			}
			if l.reorder.slack > 0 || n+overtakenBy >= l.acked {
				if at := p.at.Add(max(l.rtt.latest, l.rtt.least)*9/8 + l.reorder.slack); at > now {
					l.lossAt = at
					break
				}
			}
			if !p.probe && p.size >= largest {
				largest, largestAt = p.size, p.at
			}
			s.loseOldest(now, l)
		}
		l.sent.Drop()
	}
	if l.outstanding == 0 {
		l.probeAt = 0
	}
	if largest > 0 && l.mtu.dataLost(now, int(largest), largestAt) && l.id == wire.KernelLane {
		// It may be trains, not their packets' size, that the path drops.
		s.trains.suspend(now)
	}
}

// writeOff gives up all that a lane has in flight.
func (s *Session) writeOff(now mono.Time, l *lane) {
	for l.sent.Len() > 0 {
		s.loseOldest(now, l)
		l.sent.Drop()
	}
	l.lossAt = 0
}

// loseOldest gives up the first packet in l.sent, and queues its data for repair.
func (s *Session) loseOldest(now mono.Time, l *lane) {
	p := l.sent.At(0)
	if p.size == 0 {
		return
	}
	l.outstanding--
	switch {
	case p.probe:
		l.mtu.probeLost(now, int(p.size))
	case p.piece.length > 0:
		if s.window.lost(now, charge(p.size), p.at, &l.rtt) {
			l.reorder.suspect = l.oldest() + 1
		}
		if n := s.repairs.Len(); n == 0 || !s.repairs.At(n-1).extend(p.piece) {
			s.repairs.Push(p.piece)
		}
	}
}
