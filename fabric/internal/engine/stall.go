package engine

import (
	"cmp"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/internal/mono"
)

// A peer that dies or stops after offering a message would hold the receive that
// fetches it until PeerTimeout. So a peer that is silent during a fetch counts as
// stalled until it is heard again. Receives from any peer then prefer the messages
// of others, and one that is fetching gives its message back as soon as another waits.

// stallTimeout is the least silence that makes a stall. It doubles with each stall
// until a fetch ends, so that a transfer gets through however slow it is.
const stallTimeout = 100 * time.Millisecond

// fetchState is what a peer knows of the fetches of its unclaimed messages.
type fetchState struct {
	fetches   container.List[Op] // in the order of their messages
	stallLink container.Link[Peer]
	stalls    int
	lastFetch uint64 // the engine's counter when the latest fetch began
	// unanswered is the same for the first since the peer owed nothing. It outlasts
	// a cancelled fetch, so that receives with short deadlines find a stall too.
	unanswered uint64
	watch      timer
	watched    uint64 // the engine's counter when watch last fired
	watchedAt  mono.Time
	passed     filter // covers the receives that have ended during the fetches
	passedAt   uint64 // the newest message that one of them took
	silent     bool   // what suspect found, which holds until judgeAt
	judgeAt    mono.Time
}

// filter is what a receive matches.
type filter struct{ tag, ignore uint64 }

func (f filter) matches(tag uint64) bool { return (tag^f.tag)&^f.ignore == 0 }

func (op *Op) filter() filter { return filter{op.Tag, op.Ignore} }

func (p *Peer) stalled() bool { return p.stallLink.Linked() }

// suspect tells whether a long message of p's is unlikely to come: p is stalled, or
// has been silent for longer than its keepalives explain.
func (p *Peer) suspect() bool {
	if p.stalled() || len(p.rendezvous) == 0 || p.state != open {
		return p.stalled()
	}
	if now := p.engine.now; now >= p.judgeAt {
		left := min(p.timeout()/16, time.Second) + stallTimeout - p.silence()
		p.silent, p.judgeAt = left <= 0, now.Add(max(left, stallTimeout/10))
	}
	return p.silent
}

func (p *Peer) silence() time.Duration {
	return min(p.conn.Info().Silence, p.engine.now.Sub(p.chunkAt))
}

func (p *Peer) stallTimeout() time.Duration { return stallTimeout << min(p.stalls, 16) }

// watchFetch notes that op has begun to fetch.
func (p *Peer) watchFetch(op *Op) {
	p.lastFetch = p.engine.next()
	p.unanswered = cmp.Or(p.unanswered, p.lastFetch)
	p.fetches.Insert(&op.queueLink, op, func(a, b *Op) bool { return a.fetching.order < b.fetching.order })
	if p.watch.Item == nil {
		p.engine.startTimer(&p.watch, 0, p.checkStall)
	}
}

func (p *Peer) checkStall() {
	overdue := p.unanswered != 0 && p.unanswered <= p.watched // it has had a whole period
	if overdue && p.fetches.Len() == 0 {
		p.unanswered = 0
	}
	switch {
	case (overdue || p.stalled()) && p.silence() >= p.engine.now.Sub(p.watchedAt):
		if !p.stalled() {
			p.service.stalled.Push(&p.stallLink, p)
		}
		p.service.yieldFetches()
	case p.stalled():
		p.stallLink.Remove()
		p.stalls++
	case p.unanswered == 0 && p.lastFetch <= p.watched:
		return
	}
	p.watched, p.watchedAt = p.engine.counter, p.engine.now
	p.engine.startTimer(&p.watch, p.stallTimeout(), p.checkStall)
}

// answered notes that a fetch has succeeded.
func (p *Peer) answered() {
	p.stallLink.Remove()
	if p.stalls = 0; p.fetches.Len() == 0 {
		p.unanswered = 0
	}
}

// pass notes that op has taken p's message with the given order.
func (p *Peer) pass(op *Op, order uint64) {
	first := p.fetches.First()
	switch {
	case first == nil || order < first.fetching.order:
		return
	case p.passedAt < first.fetching.order:
		p.passed = op.filter()
	default:
		p.passed.ignore |= op.Ignore | (op.Tag ^ p.passed.tag)
	}
	p.passedAt = max(p.passedAt, order)
}

// overtaken tells whether a receive that matches m may have got a later message
// of p. To give m back would then change their order.
func (p *Peer) overtaken(m *message) bool {
	for op := p.fetches.Last(); op != nil && op.fetching.order > m.order; op = op.queueLink.Prev() {
		if op.filter().matches(m.tag) {
			return true
		}
	}
	return p.passedAt > m.order && p.passed.matches(m.tag)
}

// findUnstalled returns the oldest waiting message that matches and whose sender is not suspect.
func (x *matcher) findUnstalled(f filter) *message {
	for m := x.findMessage(nil, f.tag, f.ignore); m != nil; {
		if f.matches(m.tag) && !m.from.suspect() {
			return m
		}
		if f.ignore == 0 {
			m = m.tagLink.Next()
		} else {
			m = m.allLink.Next()
		}
	}
	return nil
}

// yieldFetches cancels, for each stalled peer, the newest fetch whose receive
// has another message to go to. fetched does the rest.
func (s *Service) yieldFetches() {
	for p := range s.stalled.All {
		for op := p.fetches.Last(); op != nil && !op.yielding; op = op.queueLink.Prev() {
			if op.Peer == nil && !p.overtaken(op.fetching) && s.findUnstalled(op.filter()) != nil {
				op.yielding = true
				p.cancelAccess(op)
				break
			}
		}
	}
}
