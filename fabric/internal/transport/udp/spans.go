package udp

import (
	"slices"
	"sort"
)

// span is the offsets from start up to, and without, end.
type span struct{ start, end uint64 }

// maxGaps bounds the gaps that a stream may have.
const maxGaps = 1024

// progress records which bytes of a stream have arrived.
type progress struct {
	// whole is the length of the part without gaps.
	whole uint64
	// beyond holds the rest, in order and apart.
	beyond []span
}

// has tells whether all of s has arrived.
func (p *progress) has(s span) bool {
	i := p.firstReaching(s.end)
	return s.end <= p.whole || i < len(p.beyond) && p.beyond[i].start <= s.start
}

// addBeyond records s, which follows a gap, unless that would make one gap too many.
func (p *progress) addBeyond(s span) bool {
	first := p.firstReaching(s.start)
	last := first
	for ; last < len(p.beyond) && p.beyond[last].start <= s.end; last++ {
		s = span{min(s.start, p.beyond[last].start), max(s.end, p.beyond[last].end)}
	}
	if first == last && len(p.beyond) == maxGaps {
		return false
	}
	p.beyond = slices.Replace(p.beyond, first, last, s)
	return true
}

// dropReached forgets the spans that whole has come to include.
func (p *progress) dropReached() {
	if p.beyond = slices.Delete(p.beyond, 0, p.firstReaching(p.whole+1)); len(p.beyond) == 0 {
		p.beyond = nil
	}
}

// firstReaching finds the first span that ends at or after n.
func (p *progress) firstReaching(n uint64) int {
	return sort.Search(len(p.beyond), func(i int) bool { return p.beyond[i].end >= n })
}
