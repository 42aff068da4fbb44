package session

import (
	"slices"

	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

const (
	// maxSeenRuns bounds the runs that are remembered. A packet older than all
	// of them is dropped as a duplicate, and the sender repairs it.
	maxSeenRuns = 64
	// maxAckRuns bounds the runs in one acknowledgement.
	maxAckRuns = 32
	// ackRepeats is how many acknowledgements name a run after it last grew.
	ackRepeats = 3
)

// seen is the packet numbers that have arrived on a lane. It is the replay
// window, and what acknowledgements are made from.
type seen struct {
	runs []seenRun // ascending
	// floor is the least number that can still be new, and next follows the largest.
	floor, next uint64
	largestAt   mono.Time
	// owed is whether the peer awaits an acknowledgement.
	owed bool
	// stale is set while no run but the last has repeats left.
	stale bool
}

type seenRun struct {
	span
	repeats int
}

func (s *seen) has(n uint64) bool {
	if n >= s.next {
		return false
	}
	i := s.runAbove(n)
	return n < s.floor || i > 0 && n < s.runs[i-1].end
}

// runAbove finds the first run that starts above n. Most packets are recent.
func (s *seen) runAbove(n uint64) int {
	i := len(s.runs)
	for i > 0 && s.runs[i-1].start > n {
		i--
	}
	return i
}

// add records a new number, and reports whether it came in order.
func (s *seen) add(now mono.Time, n uint64) (inOrder bool) {
	inOrder = n == s.next
	if n >= s.next {
		s.next, s.largestAt = n+1, now
	}
	if last := len(s.runs) - 1; inOrder && last >= 0 {
		s.runs[last].end, s.runs[last].repeats = n+1, ackRepeats
		return true
	}
	s.insert(n)
	return inOrder
}

// extend records the n numbers after the largest, which has only just come.
func (s *seen) extend(n uint64) {
	s.next += n
	s.runs[len(s.runs)-1].end = s.next
}

func (s *seen) insert(n uint64) {
	run := seenRun{span{n, n + 1}, ackRepeats}
	first := s.runAbove(n)
	last := first
	if first > 0 && s.runs[first-1].end == n {
		first--
		run.start = s.runs[first].start
	}
	if last < len(s.runs) && s.runs[last].start == n+1 {
		run.end = s.runs[last].end
		last++
	}
	s.runs, s.stale = slices.Replace(s.runs, first, last, run), false
	if len(s.runs) > maxSeenRuns {
		s.floor = s.runs[0].end
		s.runs = slices.Delete(s.runs, 0, 1)
	}
}

// appendAck acknowledges the latest run, and those back to the oldest that
// still has repeats left. After a loss the frame thus soon shrinks again.
func (s *seen) appendAck(b []byte, lane wire.Lane, now mono.Time) []byte {
	s.owed = false
	last := len(s.runs) - 1
	first := last
	for i := last - 1; !s.stale && i >= 0 && last-i < maxAckRuns; i-- {
		if above := s.runs[i+1]; above.end-s.runs[i].end > wire.MaxRun {
			break
		}
		if s.runs[i].repeats > 0 {
			first = i
		}
	}
	s.stale = first == last
	b = wire.AppendAck(b, lane, last-first+1, s.next-1, now.Sub(s.largestAt))
	for i, above := last, s.next; i >= first; i-- {
		run := &s.runs[i]
		b = wire.AppendRun(b, above-run.end, min(run.end-run.start, wire.MaxRun))
		above, run.repeats = run.start, max(run.repeats-1, 0)
	}
	return b
}
