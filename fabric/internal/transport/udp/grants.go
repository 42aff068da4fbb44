package udp

import (
	"time"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport/udp/wire"
	"github.com/xfab-io/xfab/internal/mono"
)

// The receiver schedules. Every packet tells its sender's backlog, and grants the
// other end the packet numbers that it may use for data. All grants together stay
// below what the socket or ring holds, so that nothing is dropped there however
// many peers send at once, and however long this process takes to read it.

const (
	// unaskedSize is the longest packet that may be sent without a grant.
	unaskedSize = 1500 - 28
	// ringSessions is how many unasked packets an AF_XDP ring has room for. An end with
	// more sessions is asked through its socket, and by a strict session without data.
	ringSessions = 256
	// spareGrant is the most packets that one of many peers gets without asking.
	spareGrant = 8
	// newPackets is more than a session takes to connect.
	newPackets = 32
	// turnBytes is what a waiting peer is granted at least, when its turn comes.
	turnBytes = 128 << 10
	// maxGrant, in packets, keeps a grant within its field.
	maxGrant = 1 << 13
	// grantSlack allows for the packets without data, which take numbers too.
	grantSlack = 2
	// grantLife is how much longer than two round trips a grant may lie unused.
	grantLife = 20 * time.Millisecond
)

// scheduler shares an endpoint's budget, in bytes, among its peers.
type scheduler struct {
	budget, granted int
	// backlogged counts the sessions with a backlog, and waiting lists those whose turn is to come.
	backlogged int
	waiting    container.List[session]
}

// resize fits the budget to the bytes that can arrive unread. The rest is for
// unasked packets and acknowledgements.
func (c *scheduler) resize(capacity int) { c.budget = max(capacity-capacity/8, 8*maxPacket) }

// grant is the receiver's account of one peer.
type grant struct {
	// limit is the first packet number that is not granted, and charged what the
	// unused ones take of the budget, at packetSize each.
	limit               uint64
	charged, packetSize int
	backlog             int
	// size is how many packets the peer had after its last turn.
	size int
	// expiry is when the grant of a backlogged peer is taken back, unless it is used, for data.
	expiry mono.Time
	used   bool
	turn   container.Link[session]
}

func (s *session) unusedGrant() int { return int(max(s.grant.limit, s.seen) - s.seen) }

// setGrant leaves the peer so many packets from now on.
func (s *session) setGrant(now mono.Time, packets int) {
	g := &s.grant
	s.t.scheduler.granted += packets*g.packetSize - g.charged
	g.limit, g.charged = s.seen+uint64(packets), packets*g.packetSize
	if g.backlog == 0 || packets == 0 {
		g.expiry = mono.Never
	} else if g.used || g.expiry == mono.Never {
		g.used, g.expiry = false, now.Add(grantLife+2*s.probeTimeout())
	}
}

// noteBacklog takes what the peer's latest packet, of that size, says.
func (s *session) noteBacklog(backlog, size int) {
	g, c := &s.grant, &s.t.scheduler
	g.packetSize = max(g.packetSize, size)
	if (backlog > 0) != (g.backlog > 0) {
		if c.backlogged++; backlog == 0 {
			c.backlogged -= 2
			g.turn.Remove()
		}
	}
	g.backlog = backlog
}

// reviewGrant follows a batch of packets. It frees what they used, and puts a peer
// in line that has used half of its grant and has more to send.
func (s *session) reviewGrant(now mono.Time) {
	g, unused := &s.grant, s.unusedGrant()
	if unused*g.packetSize != g.charged {
		s.setGrant(now, unused)
	}
	if g.backlog > unused && unused <= g.size/2 && !g.turn.Linked() {
		s.t.scheduler.waiting.Push(&g.turn, s)
	}
}

// ready tells whether a peer waits, and the budget has room for its turn.
func (c *scheduler) ready() bool {
	if c.waiting.Len() == 0 {
		return false
	}
	g := &c.waiting.First().grant
	return c.budget-c.granted >= max(min(g.backlog*g.packetSize, turnBytes, c.budget/4), g.packetSize)
}

// serve gives the waiting peers their turns, while the budget lasts.
func (c *scheduler) serve(now mono.Time) {
	for c.ready() {
		s := c.waiting.First()
		s.grant.turn.Remove()
		s.grantShare(now)
		s.ackAt = now
		s.schedule()
	}
}

// grantShare grants a backlogged peer what it needs, up to its share of the budget.
func (s *session) grantShare(now mono.Time) {
	g, c := &s.grant, &s.t.scheduler
	share := min(max(c.budget/c.backlogged, turnBytes), c.budget-c.granted+g.charged)
	if packets := min(g.backlog+grantSlack, share/g.packetSize, maxGrant); packets > s.unusedGrant() {
		g.size = packets
		s.setGrant(now, packets)
	}
}

// grantSpare grants a peer without a backlog a part of the budget that is spare, so that it need not ask.
func (s *session) grantSpare(now mono.Time) {
	g, c := &s.grant, &s.t.scheduler
	kept, most := c.budget/2, maxGrant
	if s.life.idle {
		kept += c.budget / 4 // for the peers that are at work
	}
	if len(s.t.sessions) > fewSessions {
		// New and idle peers would take it all from those at work.
		if most = spareGrant; s.life.idle || s.seen < newPackets {
			most = 0
		}
	}
	spare := max(c.budget-c.granted+g.charged-kept, 0)
	g.size = min(int(uint32(spare/4+g.packetSize-1)/uint32(g.packetSize)), most)
	s.setGrant(now, g.size)
}

// renewGrant returns the Grant field for a packet that is leaving.
func (s *session) renewGrant(now mono.Time) uint16 {
	g, othersWait := &s.grant, s.t.scheduler.waiting.Len() > 0
	switch {
	case g.backlog > 0 && !othersWait:
		s.grantShare(now)
	case g.backlog == 0 && (othersWait || s.life.idle || s.unusedGrant() <= max(g.size*7/8, spareGrant)):
		s.grantSpare(now)
	}
	return uint16(max(g.limit, s.seen))
}

// Expect implements transport.Scheduler.
func (s *session) Expect(n int) {
	if packets := n/(s.grant.packetSize-wire.DataSize-s.sealer.Overhead()) + 1; s.state == open && packets > max(s.grant.backlog, s.unusedGrant(), 1) {
		s.noteBacklog(min(packets, maxGrant), 0)
	}
}

// withdrawGrant frees the budget that a peer holds and does not use.
func (s *session) withdrawGrant(now mono.Time) {
	s.noteBacklog(0, 0)
	s.setGrant(now, 0)
}

// grantRunsOut tells whether the packet that is leaving should ask for a new grant:
// only a few more are granted, or it is the last and has more behind it.
func (s *session) grantRunsOut(backlog uint16) bool {
	const early = 4
	return s.next+early == s.granted || backlog > 0 && s.next+1 >= s.granted
}
