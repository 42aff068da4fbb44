package sim

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

// connection is the model of two peers.
type connection struct {
	ends [2]*end
	// excused is set once either end may lose the other without fault.
	excused bool
}

// end is one side of a connection, with what it has done to the other.
type end struct {
	*randomRun
	*connection
	actor   *actor
	name    string
	far     *end
	peer    *engine.Peer
	closing bool
	// assured is whether Close has said that every completed send was delivered.
	assured bool

	messages []*message
	// expected is the least tag that may arrive next.
	expected uint64
	// accesses holds the RMA that this end has posted, in order.
	accesses []*access

	counter         *region.Region
	fetched         map[uint64]bool
	added, mayAdded uint64
}

func (s *randomRun) connect(dialer, listener *actor) {
	if dialer.Dead() || listener.Dead() {
		return
	}
	c := &connection{}
	for i, a := range []*actor{dialer, listener} {
		c.ends[i] = &end{randomRun: s, connection: c, actor: a, name: fmt.Sprintf("%s/%d", a.name, len(s.links)), fetched: map[uint64]bool{}}
	}
	c.ends[0].far, c.ends[1].far = c.ends[1], c.ends[0]
	hello := binary.LittleEndian.AppendUint32(nil, uint32(len(s.links)))
	s.links = append(s.links, c)

	done, addr := s.begin(dialer, "connect"), listener.Host.Addr
	dialer.Do(func() {
		dialer.Root().Connect([]netip.AddrPort{addr}, "", hello, func(p *engine.Peer, err error) {
			done()
			s.logf("%s connects to %s: %v", c.ends[0].name, listener.name, err)
			switch {
			case err == nil:
				c.ends[0].join(p)
			case errors.Is(err, transport.ErrUnsupported) && (dialer.lacksXDP() || listener.lacksXDP()):
				c.excused = true
			case !c.ends[0].mayFail() && addr == listener.Host.Addr:
				s.failf("%s could not connect: %v", c.ends[0].name, err)
			default:
				c.excused = true
			}
		})
	})
}

func (s *randomRun) admit(a *actor, p *engine.Peer) {
	e := s.links[binary.LittleEndian.Uint32(p.Hello())].ends[1]
	if e.peer != nil {
		s.failf("%s was admitted twice", e.name)
	}
	// The dialer may have reached a successor of the process that it meant.
	e.actor = a
	e.join(p)
	a.Do(func() { p.Admit(nil, nil) })
}

func (e *end) join(p *engine.Peer) {
	e.peer, p.Owner = p, e
	e.actor.Do(e.receive)
}

func (e *end) usable() bool {
	return e.peer != nil && e.far.peer != nil && !e.closing && !e.actor.Dead() && e.peer.Err() == nil
}

// mayFail tells whether a fault excuses the loss of the connection.
func (e *end) mayFail() bool {
	e.excused = e.excused || e.Now() <= max(e.actor.troubledUntil, e.far.actor.troubledUntil)
	return e.excused
}

func (s *randomRun) ended(p *engine.Peer) {
	e, ok := p.Owner.(*end)
	if !ok {
		return
	}
	err := p.Err()
	s.logf("%s ends: %v", e.name, err)
	switch {
	case errors.Is(err, transport.ErrClosed) && e.closing, errors.Is(err, transport.ErrPeerClosed) && e.far.closing:
		s.happened["closed"]++
	case errors.Is(err, transport.ErrPeerLost) && e.mayFail():
		s.happened["peer lost"]++
	case e.far.peer == nil && e.mayFail():
	default:
		s.failf("%s ended without cause: %v", e.name, err)
	}
	// Nothing more lands here. Nor there, if that end is asleep: it must ask first.
	e.far.freezeTargets("its target's peer had ended")
	if e.far.actor.Paused() && errors.Is(err, transport.ErrPeerLost) {
		e.freezeTargets("its initiator had given up the paused target")
	}
}

// expectEnds checks that the peers of a, or only b if that is set, give it up
// in time, if it stays silent that long.
func (s *randomRun) expectEnds(a, b *actor, silence time.Duration) {
	// What was already under way still arrives. The timeout starts with the next keepalive, and ends with a last one.
	limit := peerTimeout*4/3 + s.Weather.Delay + s.Weather.Jitter
	if s.Weather.Echo > 0 {
		limit += time.Second
	}
	if silence <= limit {
		return
	}
	for _, c := range s.links {
		for _, e := range c.ends {
			if e.far.actor == a && e.actor != a && (b == nil || e.actor == b) && e.usable() {
				s.After(limit, func() {
					if e.peer.Err() == nil {
						s.failf("%s still waits for %s", e.name, a.name)
					}
				})
			}
		}
	}
}

func (e *end) close() {
	if e.peer == nil || e.closing || e.actor.Dead() {
		if far := e.far; far.usable() || far.peer != nil && !far.closing && !far.actor.Dead() {
			far.close()
		}
		return
	}
	e.closing = true
	done := e.begin(e.actor, "close")
	e.actor.Do(func() {
		wasOpen := e.peer.Err() == nil
		e.peer.Close(func(err error) {
			done()
			e.logf("%s closes: %v", e.name, err)
			if e.assured = err == nil && wasOpen; err != nil && !e.mayFail() && !e.far.closing {
				e.failf("%s could not close: %v", e.name, err)
			}
		})
	})
}

// audit checks, when all is over, what became of this end's operations.
func (e *end) audit() {
	if e.peer != nil && !e.actor.Dead() && e.peer.Err() == nil {
		e.failf("%s has not ended", e.name)
	}
	// A receiver that closes drops what it has not taken.
	owed := (e.assured || !e.excused) && !e.far.closing && !e.far.actor.Dead()
	for tag, m := range e.messages {
		switch {
		case m.delivered && m.void:
			e.failf("%s's message %d failed without doubt, and was delivered", e.name, tag)
		case m.sent && !m.delivered && owed:
			e.failf("%s's message %d was lost", e.name, tag)
		}
	}
	if e.counter != nil {
		if count := binary.LittleEndian.Uint64(e.counter.Bytes); count < e.added || count > e.added+e.mayAdded {
			e.failf("%s added %d, and perhaps %d more, but the counter is at %d", e.name, e.added, e.mayAdded, count)
		}
	}
	for _, a := range e.accesses {
		a.auditTarget(e.randomRun)
	}
}
