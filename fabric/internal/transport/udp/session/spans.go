package session

import (
	"slices"
	"sort"
)

// span is the numbers from start up to, and without, end.
type span struct{ start, end uint64 }

// maxSpans bounds the gaps that a stream or transfer may have.
const maxSpans = 256

// progress records which bytes of a stream or transfer have arrived.
type progress struct {
	// whole is the length of the part without gaps.
	whole uint64
	// beyond holds the rest, in order and apart.
	beyond []span
}

// reset forgets all, and keeps the memory.
func (p *progress) reset() { p.whole, p.beyond = 0, p.beyond[:0] }

func (p *progress) begun() bool { return p.whole > 0 || len(p.beyond) > 0 }

// has tells whether all of s has arrived.
func (p *progress) has(s span) bool {
	if s.end <= p.whole || len(p.beyond) == 0 {
		return s.end <= p.whole
	}
	i := p.firstReaching(s.end)
	return i < len(p.beyond) && p.beyond[i].start <= s.start
}

// add records s, unless that would make one gap too many.
func (p *progress) add(s span) bool {
	if s.start <= p.whole && len(p.beyond) == 0 {
		p.whole = max(p.whole, s.end)
		return true
	}
	first := p.firstReaching(s.start)
	last := first
	for ; last < len(p.beyond) && p.beyond[last].start <= s.end; last++ {
		s = span{min(s.start, p.beyond[last].start), max(s.end, p.beyond[last].end)}
	}
	switch {
	case s.start <= p.whole:
		p.whole = max(p.whole, s.end)
		p.beyond = slices.Delete(p.beyond, 0, last)
	case first == last && len(p.beyond) == maxSpans:
		return false
	default:
		p.beyond = slices.Replace(p.beyond, first, last, s)
	}
	return true
}

// firstReaching finds the first span that ends at or after n.
func (p *progress) firstReaching(n uint64) int {
	return sort.Search(len(p.beyond), func(i int) bool { return p.beyond[i].end >= n })
}
