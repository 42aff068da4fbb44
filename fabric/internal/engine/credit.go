package engine

import (
	"math"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
)

// A peer may have only as much in unreceived messages as its window. Half of the
// budget is kept for every possible peer's floor. The other half is lent to peers
// that run short, and recalled when it runs out.
const (
	// overhead is what a message costs beyond its bytes, and all that a rendezvous request costs.
	overhead = 384
	// reserve is credit that eager messages leave, so that a full receiver can
	// still be offered a message that it is waiting for.
	reserve = 8 * overhead
	// remnant is what an ended peer itself costs, with its hello, while it has messages here.
	remnant = 2<<10 + MaxHello

	minFloor    = 4 << 10
	maxFloor    = 64 << 10
	firstWindow = 256 << 10
	maxWindow   = 8 << 20
	fewPeers    = 16
	// maxCredit is the most that a peer may grant.
	maxCredit = math.MaxInt32
	// recallsAtOnce bounds the borrowers that are asked when the spare budget falls short.
	recallsAtOnce = 4
	// catchUpTime is how long a starved sender waits for a receiver to catch up. A
	// wider window or rendezvous requests would only slow down one that is merely busy.
	// It waits longer for one with many peers.
	catchUpTime, catchUpPerPeer = time.Millisecond, 50 * time.Microsecond
)

type budget struct {
	total     int // for messages
	floor     int
	maxPeers  int
	peers     int
	committed int // the windows, and what ended peers have left
	held      int // the cost of the messages that are here
	borrowers container.List[Peer]
}

// newBudget fills in cfg's defaults.
func newBudget(cfg *Config) (budget, error) {
	if cfg.Budget == 0 {
		cfg.Budget = DefaultBudget
	}
	if cfg.Budget < MinBudget {
		return budget{}, transport.Faultf(transport.ErrInvalid, "a Budget of %d bytes is under the least, %d", cfg.Budget, MinBudget).
			Try("raise it, or leave it zero")
	}
	// The transport has a quarter, and buffers are rounded up by as much as an eighth.
	total := cfg.Budget / 4 * 3 / 9 * 8
	most := total / 2 / minFloor
	switch {
	case cfg.MaxPeers == 0:
		cfg.MaxPeers = min(DefaultPeers, most)
	case cfg.MaxPeers < 0:
		return budget{}, transport.Faultf(transport.ErrInvalid, "MaxPeers is negative").Try("leave it zero for the default")
	case cfg.MaxPeers > most:
		return budget{}, transport.Faultf(transport.ErrInvalid, "a Budget of %d bytes is enough for %d peers, not %d",
			cfg.Budget, most, cfg.MaxPeers).Try("raise Budget or lower MaxPeers")
	}
	return budget{total: total, maxPeers: cfg.MaxPeers, floor: min(total/2/cfg.MaxPeers, maxFloor)}, nil
}

func (b *budget) roomForPeer() error {
	switch {
	case b.peers >= b.maxPeers:
		return transport.Faultf(transport.ErrLimit, "the limit of %d peers is reached", b.maxPeers).Try("close some, or raise MaxPeers")
	case b.committed+b.floor > b.total:
		return transport.Faultf(transport.ErrLimit, "messages from past peers fill the limit of %d bytes", b.total).
			Try("receive them or close those peers, or raise Budget")
	}
	return nil
}

// spare is what can be lent.
func (b *budget) spare() int { return max(0, b.total-b.committed-(b.maxPeers-b.peers)*b.floor) }

// receiveCredit is the receiver's account. What the sender has, or has on its
// way, is window - held - owed.
type receiveCredit struct {
	window    int
	held      int    // in messages that are here
	total     uint64 // granted so far
	owed      int    // free, and not yet granted
	recalled  bool   // a recall is unanswered
	need      int    // what the starved sender asked for, until any grant answers it
	stuck     bool   // it was told that we are full, and no eager message was taken since
	refused   bool   // it was told that we are full, and will not ask again before a grant
	feedLater func() // feed, bound once
}

// sendCredit is the sender's account.
type sendCredit struct {
	credit int
	earned uint64 // granted so far
	asked  bool   // we have said that we are starved, and had no grant since
	full   bool   // the answer was no
}

func (p *Peer) granted() int { return p.window - p.held - p.owed }

func (p *Peer) openWindow() {
	b := &p.engine.budget
	if p.remote() {
		b.peers++
	}
	p.resize(b.floor)
	// The first few peers may be all that there are. The others get equal shares.
	shares := b.maxPeers - b.peers + 1
	if b.peers <= fewPeers {
		shares = fewPeers
	}
	p.resize(min(firstWindow, b.spare()/shares))
}

// resize changes the window by n bytes that are not granted.
func (p *Peer) resize(n int) {
	b := &p.engine.budget
	p.window += n
	p.owed += n
	b.committed += n
	p.borrowLink.Remove()
	if p.window > b.floor && p.state != ended {
		b.borrowers.Push(&p.borrowLink, p)
	}
}

func (p *Peer) closeWindow() {
	if p.remote() {
		p.engine.budget.peers--
	}
	p.resize(min(p.held+remnant-p.window, 0))
	p.owed = 0
}

// charge takes the cost of a message that arrives with size bytes from the sender's credit.
func (p *Peer) charge(size int) bool {
	cost := size + overhead
	if cost > p.granted() || size > MaxEager {
		p.violated("it sent more than its credit or the eager limit")
		return false
	}
	p.held += cost
	p.engine.budget.held += cost
	p.unreported++
	p.counts.Received++
	p.counts.BytesReceived += uint64(size)
	return true
}

// refund frees the cost of a message that is gone. The grant waits, unless it is
// large or the sender has stopped asking.
func (p *Peer) refund(cost int) {
	p.held -= cost
	p.engine.budget.held -= cost
	if p.state == ended {
		p.window -= cost
		p.engine.budget.committed -= cost
		p.leaveIfDrained()
		return
	}
	p.stuck = p.stuck && cost == overhead
	switch p.owed += cost; {
	case p.state != open:
	case p.need > 0 && p.held == 0:
		p.feed()
	case p.refused || p.owed >= p.window/4 && p.owed >= min(p.window*3/4, maxFloor):
		p.grantCredit()
	}
}

// grantCredit tells the peer the totals of its credit, and of its messages that have arrived.
func (p *Peer) grantCredit() {
	if p.owed > 0 {
		p.need, p.refused = 0, false
	}
	p.total, p.owed, p.unreported = p.total+uint64(p.owed), 0, 0
	p.queueAnswer(&frame{kind: frameCredit, number: p.total, code: p.counts.Received})
}

func (p *Peer) onCredit(f *frame) {
	switch more := f.number - p.earned; {
	case more > uint64(maxCredit-p.credit):
		p.violated("it granted more credit than there can be")
	case p.confirm(f.code) && more > 0:
		if p.sendCredit = (sendCredit{credit: p.credit + int(more), earned: f.number}); p.observations != nil && p.credit >= p.wanted {
			p.reported = 0
		}
	}
}

// confirm takes the peer's word of how many of our messages have arrived.
func (p *Peer) confirm(arrived uint64) bool {
	if arrived > p.counts.Sent {
		p.violated("it counts messages that were never sent")
		return false
	}
	p.confirmed = arrived
	return true
}

// starve asks, once, for credit to reach need.
func (p *Peer) starve(need int) {
	if !p.asked {
		p.observe()
		p.asked, p.wanted = true, need
		p.counts.Stalls++
		p.control(frame{kind: frameStarved, number: uint64(need)})
	}
}

func (p *Peer) onStarved(f *frame) {
	p.need = int(max(1, min(f.number, maxWindow)))
	if p.held <= p.window/4 || p.stuck {
		p.feed()
		return
	}
	if p.feedLater == nil {
		p.feedLater = p.feed
	}
	p.engine.startTimer(&p.timer, catchUpTime+time.Duration(p.engine.budget.peers)*catchUpPerPeer, p.feedLater)
}

// feed answers a starved sender, from a wider window if the budget allows.
func (p *Peer) feed() {
	b, need := &p.engine.budget, p.need
	if need == 0 {
		return
	}
	want := min(max(4*p.window, p.held+need), maxWindow, b.total/4) - p.window
	// A recall costs packets, which pays only for a peer that sends much or is stuck.
	if want > b.spare() && (p.total > 2*firstWindow || p.window-p.held < need) {
		b.recall(p)
	}
	p.resize(max(0, min(want, b.spare())))
	if p.need = 0; p.window-p.held < need {
		p.refuse(need)
	} else if p.owed > 0 {
		p.grantCredit()
	}
}

// recall asks those who borrowed longest ago for the credit that they are not using.
func (b *budget) recall(needy *Peer) {
	for range min(recallsAtOnce, b.borrowers.Len()) {
		p := b.borrowers.First()
		if p == needy || p.state != open {
			p.resize(0)
			continue
		}
		p.resize(-min(p.owed, p.window-b.floor))
		if !p.recalled && p.granted() > b.floor {
			p.recalled = true
			p.control(frame{kind: frameRecall, number: uint64(b.floor)})
		}
	}
}

func (p *Peer) onRecall(f *frame) {
	surplus := p.credit - int(min(f.number, uint64(p.credit)))
	p.credit -= surplus
	p.control(frame{kind: frameRelease, number: uint64(surplus)})
}

func (p *Peer) onRelease(f *frame) {
	if f.number > uint64(p.granted()) {
		p.violated("it gave back more credit than it had")
		return
	}
	p.recalled = false
	p.owed += int(f.number)
	p.resize(-min(int(f.number), p.window-p.engine.budget.floor))
	if p.owed >= p.window/4 {
		p.grantCredit()
	}
}
