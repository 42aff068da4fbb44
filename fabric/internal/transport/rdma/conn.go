package rdma

import (
	"slices"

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
	closing // one side has begun the close handshake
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

	timers
	moved mono.Time // when a transfer last ended, which takes only the peer's device

	transcript  []byte   // Hello and Challenge, which the proofs cover
	backlog     [][]byte // control frames; messages wait behind them
	wantsRoom   bool     // Send has returned false
	framesFirst bool     // before transfers, at the last Writable

	// Our accesses to the peer's memory.
	keys      map[region.Ref]*remoteKey
	ready     accessList    // have their key and more to post
	posted    accessList    // wait only for transfers
	finished  accessList    // wait for their Completed event
	inFlight  int           // bytes
	offloaded region.Access // the rights that the peer's device serves
	limited   error         // why the device could not fetch the last long message

	// The peer's to ours.
	admitted bool
	grants   map[region.Ref]*grant
	holding  int                      // grants, counting those that the device has yet to revoke
	recalled map[region.Ref]mono.Time // by when each must be back

	closed, acked bool // our Close frame was sent, and answered
	peerClosed    bool
	owesAck       bool

	scheduled bool  // it is in e.scheduled
	why       error // for Ended
}

func (c *conn) Send(head, body []byte) bool {
	if c.state > open {
		return true // as with any message that a lost peer does not get, Ended says so
	}
	if c.state == open && len(c.backlog) == 0 {
		c.e.scratch = append(append(c.e.scratch[:0], byte(kindMessage)), head...)
		if c.link.Send(c.e.scratch, body) {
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
	c.e.scratch = f.append(c.e.scratch[:0])
	if len(c.backlog) > 0 || !c.link.Send(c.e.scratch, nil) {
		c.backlog = append(c.backlog, slices.Clone(c.e.scratch))
	}
}

// linkEvents is a conn as its device sees it.
type linkEvents conn

func (l *linkEvents) Connected() { (*conn)(l).sendHello() }

func (l *linkEvents) Frame(b []byte) {
	c := (*conn)(l)
	c.heard = c.e.now
	if len(b) > 1 && kind(b[0]) == kindMessage && c.state == open {
		c.ev.Received(b[1:])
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
	case kindMessage: // it gets here only during the close handshake
	case kindKeepalive:
		c.control(&frame{kind: kindKeepaliveAck})
	case kindKeepaliveAck:
		c.asked = mono.Never
	case kindAsk:
		c.onAsk(f.ref)
	case kindGrant, kindDeny:
		c.onAnswer(f)
	case kindRecall:
		c.onRecall(f.ref)
	case kindReturn:
		c.onReturn(f.ref)
	case kindClose:
		c.peerClosed, c.owesAck = true, true
		c.beginClosing(c.peerClosedFault())
	case kindCloseAck:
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
	// They take turns to be first, or a flood of one would stop the other.
	if c.framesFirst = !c.framesFirst; c.framesFirst {
		c.raiseWritable()
	}
	c.pump()
	c.raiseWritable()
}

func (c *conn) raiseWritable() {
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
	var kind error = transport.LostProtocol
	if c.state < open {
		kind = transport.ErrRefused
	}
	c.cut(transport.Faultf(kind, "%v sent %s", c.link.Info().Remote, what).Try("check that it runs xfab with the %s back end", c.e.cfg.Name))
}

var errClosed = transport.Faultf(transport.ErrClosed, "the connection was closed")

// Close begins the close handshake. The peer answers once it has every frame before that and
// its own transfers have ended, so the link is idle when it is cut.
func (c *conn) Close() {
	switch {
	case c.state < open:
		c.cut(nil)
	case c.state == ended:
	case !c.closed:
		c.closed = true
		c.control(&frame{kind: kindClose})
		c.beginClosing(errClosed)
	}
}

func (c *conn) beginClosing(why error) {
	if c.state == open {
		c.state, c.deadline = closing, c.e.clock().Add(c.e.cfg.PeerTimeout)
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
		c.control(&frame{kind: kindCloseAck})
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
	for _, g := range c.grants {
		if g.sent { // the others are with the worker, and grant.send revokes them
			c.revoke(g)
		}
	}
	c.schedule()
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

// schedule has raiseEvents called at the end of this Poll or the next.
func (c *conn) schedule() {
	if !c.scheduled {
		c.scheduled = true
		c.e.scheduled = append(c.e.scheduled, c)
	}
}

func (c *conn) raiseEvents() {
	for a := c.finished.First(); a != nil; a = c.finished.First() {
		c.ev.Completed(c.e.recycle(a))
	}
	c.scheduled = false
	if ev := c.ev; c.state == ended && c.holding == 0 && ev != nil {
		c.ev = nil
		ev.Ended(c.why)
	}
}

func (c *conn) Info() transport.ConnInfo {
	info := c.link.Info()
	info.Silence = c.e.clock().Sub(max(c.heard, c.moved))
	if c.limited != nil {
		info.Why = "long messages are copied by the processes: " + c.limited.Error()
	}
	return info
}
