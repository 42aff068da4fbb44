package rdma

import (
	"slices"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// state is where a connection stands.
type state uint8

const (
	dialing state = iota
	awaitChallenge
	awaitWelcome
	awaitHello
	awaitProof
	refusing // until the dialer has read why, and cuts the link
	open
	closing // one side has said goodbye
	ended
)

// maxBacklog bounds the control frames that wait for room on one link. It is
// more than the asks, answers, recalls and returns of maxKeys keys each way.
const maxBacklog = 4*maxKeys + 16

// conn is a Link as a transport.Conn.
type conn struct {
	e     *endpoint
	link  Link
	ev    transport.Events // nil until an incoming link is accepted
	state state

	period   time.Duration // between sweeps, short enough for both sides' timeouts
	heard    mono.Time
	deadline mono.Time // of the handshake or the goodbye, else mono.Never
	spoke    bool      // since the last sweep

	transcript []byte   // Hello and Challenge, which the proofs cover
	backlog    [][]byte // control frames; messages wait behind them
	wantsRoom  bool     // Send has returned false

	// Our accesses to the peer's memory.
	keys     map[region.Ref]*remoteKey
	ready    accessList // have their key and more to post
	posted   accessList // wait only for transfers
	finished accessList // wait for their Completed event
	inFlight int        // bytes

	// The peer's to ours.
	admitted bool
	lent     map[region.Ref]*region.Region
	recalled map[region.Ref]mono.Time // by when each must be back

	closed, acked bool // our goodbye was sent, and answered
	peerClosed    bool
	owesAck       bool

	noticed bool  // it is in e.noticed
	why     error // for Ended
}

func (c *conn) Send(head, body []byte) bool {
	if c.state > open {
		return true // as with any message that a lost peer does not get, Ended says so
	}
	if c.state == open && len(c.backlog) == 0 {
		c.e.scratch = append(append(c.e.scratch[:0], byte(kindMessage)), head...)
		if c.link.Send(c.e.scratch, body) {
			c.spoke = true
			return true
		}
	}
	c.wantsRoom = true
	return false
}

// control sends a frame of this package's own, now or when there is room.
func (c *conn) control(f *frame) {
	if c.state == ended {
		return
	}
	c.spoke = true
	c.e.scratch = f.append(c.e.scratch[:0])
	if len(c.backlog) > 0 || !c.link.Send(c.e.scratch, nil) {
		c.backlog = append(c.backlog, slices.Clone(c.e.scratch))
	}
}

// linkEvents is a conn as its device sees it.
type linkEvents conn

func (l *linkEvents) Connected() { (*conn)(l).sayHello() }

func (l *linkEvents) Frame(b []byte) {
	c := (*conn)(l)
	c.heard = c.e.now
	if len(b) > 1 && kind(b[0]) == kindMessage && c.state == open {
		c.ev.Message(b[1:])
		return
	}
	f, err := parseFrame(b)
	switch {
	case err != nil:
		c.violated(err.Error())
	case len(c.backlog) > maxBacklog:
		c.violated("requests without reading the answers")
	case c.state < open:
		c.handshake(&f, b)
	default:
		c.dispatch(&f)
	}
}

func (c *conn) dispatch(f *frame) {
	switch f.kind {
	case kindMessage, kindKeepalive: // a message gets here only after a goodbye
	case kindAsk:
		c.lend(f.ref)
	case kindGrant, kindDeny:
		c.answered(f)
	case kindRecall:
		c.surrender(f.ref)
	case kindReturn:
		c.takeBack(f.ref)
	case kindGoodbye:
		c.peerClosed, c.owesAck = true, true
		c.beginClosing(c.peerClosedFault())
	case kindGoodbyeAck:
		c.acked = c.closed
		c.continueClosing()
	default:
		c.violated("a handshake frame after the handshake")
	}
}

func (l *linkEvents) Writable() {
	c := (*conn)(l)
	for len(c.backlog) > 0 && c.link.Send(c.backlog[0], nil) {
		c.backlog[0] = nil
		c.backlog = c.backlog[1:]
	}
	c.pump()
	c.offerRoom()
}

func (c *conn) offerRoom() {
	if c.wantsRoom && c.state == open && len(c.backlog) == 0 {
		c.wantsRoom = false
		c.ev.Writable()
	}
}

func (l *linkEvents) Failed(why error) {
	c := (*conn)(l)
	switch {
	case c.closed && (c.acked || c.peerClosed):
		why = nil
	case c.peerClosed:
		why = c.peerClosedFault()
	}
	c.cut(why)
}

func (c *conn) peerClosedFault() error {
	return transport.Faultf(transport.ErrPeerClosed, "%v closed the connection", c.link.Info().Remote)
}

// violated cuts off a peer that does not follow the protocol.
func (c *conn) violated(what string) {
	kind := transport.ErrPeerLost
	if c.state < open {
		kind = transport.ErrRefused
	}
	c.cut(transport.Faultf(kind, "%v sent %s", c.link.Info().Remote, what).Try("check that it runs xfab with the %s back end", c.e.cfg.Name))
}

var errClosed = transport.Faultf(transport.ErrClosed, "the connection was closed")

// Close says goodbye. The peer answers once it has every frame before that and
// its own transfers have ended, so the link is idle when it is cut.
func (c *conn) Close() {
	switch {
	case c.state < open:
		c.cut(nil)
	case c.state == ended:
	case !c.closed:
		c.closed = true
		c.control(&frame{kind: kindGoodbye})
		c.beginClosing(errClosed)
	}
}

func (c *conn) beginClosing(why error) {
	if c.state == open {
		c.state, c.deadline = closing, c.e.deadlineFrom(c.e.clock())
		c.stopAccesses(why)
	}
	c.continueClosing()
}

func (c *conn) continueClosing() {
	if c.state != closing || c.inFlight > 0 {
		return
	}
	if c.owesAck {
		c.owesAck = false
		c.control(&frame{kind: kindGoodbyeAck})
	}
	if c.acked {
		c.cut(nil)
	}
}

func (c *conn) Abort() { c.cut(nil) }

// cut ends the connection now. Only its events are left to raise.
func (c *conn) cut(why error) {
	if c.state == ended {
		return
	}
	c.state, c.why, c.backlog = ended, why, nil
	c.link.Close()
	delete(c.e.conns, c)
	c.abandonAccesses(c.stoppedBy())
	for ref := range c.lent {
		c.takeBack(ref)
	}
	c.notice()
}

// stoppedBy is the error of an access on a connection that is no longer open.
func (c *conn) stoppedBy() error {
	switch {
	case c.why != nil:
		return c.why
	case c.peerClosed && !c.closed:
		return c.peerClosedFault()
	}
	return errClosed
}

// notice has raiseEvents called at the end of this Poll or the next.
func (c *conn) notice() {
	if !c.noticed {
		c.noticed = true
		c.e.noticed = append(c.e.noticed, c)
	}
}

func (c *conn) raiseEvents() {
	for a := c.finished.First(); a != nil; a = c.finished.First() {
		c.ev.Completed(c.e.recycle(a))
	}
	c.noticed = false
	if ev := c.ev; c.state == ended && ev != nil {
		c.ev = nil
		ev.Ended(c.why)
	}
}

// setTimeout makes keepalives frequent enough for a side with that timeout.
func (c *conn) setTimeout(timeout time.Duration) {
	c.period = max(min(timeout, c.e.cfg.PeerTimeout)/sweepsPerTimeout, time.Millisecond)
	c.e.nextSweep = min(c.e.nextSweep, c.e.clock().Add(c.period))
}

// sweep runs the timers. The time for which this process was paused counts against nobody.
func (c *conn) sweep(paused time.Duration) {
	now, timeout := c.e.now, c.e.cfg.PeerTimeout
	c.heard = min(c.heard.Add(paused), now)
	if c.deadline != mono.Never {
		c.deadline = min(c.deadline.Add(paused), c.e.deadlineFrom(now))
	}
	overdue := false
	for ref, by := range c.recalled {
		by = min(by.Add(paused), c.e.deadlineFrom(now))
		c.recalled[ref] = by
		overdue = overdue || now >= by
	}
	switch {
	case c.state < open:
		if now >= c.deadline {
			c.cut(transport.Faultf(transport.ErrUnreachable, "%v did not answer within %v", c.link.Info().Remote, timeout).
				Try("check the address, the firewall, and that both hosts are on one %s network", c.e.cfg.Name))
		}
	case now >= c.deadline:
		(*linkEvents)(c).Failed(transport.Faultf(transport.ErrPeerLost, "%v did not confirm the close within %v", c.link.Info().Remote, timeout))
	case now >= c.e.deadlineFrom(c.heard):
		(*linkEvents)(c).Failed(transport.Faultf(transport.ErrPeerLost, "%v has been silent for %v", c.link.Info().Remote, now.Sub(c.heard).Round(time.Millisecond)).
			Try("check that its process runs and the network is up, or raise PeerTimeout"))
	case overdue:
		c.cut(transport.Faultf(transport.ErrPeerLost, "%v did not give back the key of a closed region within %v", c.link.Info().Remote, timeout))
	case !c.spoke && len(c.backlog) == 0:
		c.control(&frame{kind: kindKeepalive})
	default:
		c.spoke = false
	}
}

func (c *conn) Info() transport.ConnInfo {
	info := c.link.Info()
	info.Silence = c.e.clock().Sub(c.heard)
	return info
}
