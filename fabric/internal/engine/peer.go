package engine

import (
	"slices"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
)

// maxBacklog bounds the control frames that wait for room. Credit keeps an
// honest peer from asking for as many.
const maxBacklog = 4 * maxWindow / overhead

type peerState uint8

const (
	dialing   peerState = iota // the back end is connecting
	greeting                   // the hello has gone out, and the answer is awaited
	listening                  // the dialer's hello is awaited
	admitting                  // Admit's answer is awaited
	open
	leaving // our farewell is on its way, and the peer's is awaited
	closing // the back end's Ended is awaited
	ended
)

// Peer is one connection.
type Peer struct {
	// Owner is the driver's.
	Owner any

	engine   *Engine
	service  *Service // nil until the hello
	conn     transport.Conn
	id       uint64
	state    peerState
	isSelf   bool
	welcomed bool  // it has been open
	hungUp   bool  // the back end has been told to end the connection
	closed   bool  // this side has called Close
	sawBye   bool  // the peer has answered our farewell
	err      error // why it is ending
	hello    []byte
	info     transport.ConnInfo // as last seen
	dial     *Dial
	timer    timer
	closers  []func(error)

	serviceLink, acceptLink, borrowLink container.Link[Peer]

	pending container.List[Op] // every operation on this peer, oldest first
	counts  Counts

	// Sending.
	blocked    bool    // the back end has no room
	backlog    []frame // control frames that wait for room
	outbox     container.List[Op]
	accesses   container.List[Op] // RMA that has not ended, oldest first
	fenced     *Op                // the first of accesses that a fence holds back
	fence      uint64             // later accesses wait for those older than this
	notifying  *Op                // the write that is on its way in a notify frame
	flushes    container.List[Op]
	flushCount uint64
	offered    map[uint64]*Op
	lastEager  uint64 // the number of the last message whose send completed on leaving
	confirmed  uint64 // how many messages the peer is known to have
	doubted    bool   // it counts among the service's doubtful
	sendCredit

	// Receiving.
	unreceived container.List[message]
	claimed    container.List[message]
	offers     map[uint64]*message
	unreported uint64 // messages that no receipt has counted
	receiveCredit
	fetchState
}

func (e *Engine) newPeer() *Peer { return &Peer{engine: e, id: e.next()} }

// join makes p a peer of s, with its share of the budget.
func (p *Peer) join(s *Service) {
	p.service = s
	s.peers.Push(&p.serviceLink, p)
	p.info = p.conn.Info()
	p.openWindow()
}

// Service returns the service that p belongs to.
func (p *Peer) Service() *Service { return p.service }

// Hello returns what the other side said on connecting.
func (p *Peer) Hello() []byte { return p.hello }

// Err is nil until the connection has ended, and then says why.
func (p *Peer) Err() error {
	if p.state != ended {
		return nil
	}
	return p.err
}

// Info describes the connection, or what it was when it ended.
func (p *Peer) Info() transport.ConnInfo {
	if p.state != ended {
		p.info = p.conn.Info()
	}
	return p.info
}

// receipt returns what the next frame can tell the peer.
func (p *Peer) receipt() receipt { return receipt{credit: uint64(p.owed), messages: p.unreported} }

// put hands the back end a frame, which carries p.receipt, if it has room.
func (p *Peer) put(head, body []byte) bool {
	if !p.conn.Send(head, body) {
		p.blocked = true
		return false
	}
	if p.owed > 0 {
		p.need, p.refused = 0, false
	}
	p.owed, p.unreported = 0, 0
	p.engine.queued = true
	return true
}

func (p *Peer) putFrame(f *frame) bool {
	f.receipt = p.receipt()
	p.engine.head = f.appendHead(p.engine.head[:0])
	return p.put(p.engine.head, f.body)
}

// control sends a frame that needs no credit, now or when there is room.
func (p *Peer) control(f frame) {
	if p.hungUp || !p.blocked && p.putFrame(&f) {
		return
	}
	last := len(p.backlog) - 1
	switch {
	case last >= 0 && f.kind == frameReceipt: // any frame carries the receipt
	case last >= 0 && f.kind == frameFlushed && p.backlog[last].kind == frameFlushed:
		p.backlog[last] = f
	case last >= maxBacklog:
		p.violated("it asks for answers and does not take them")
	default:
		p.backlog = append(p.backlog, f)
	}
}

// events is a Peer as the back end sees it.
type events Peer

func (ev *events) Connected() { (*Peer)(ev).connected() }

func (ev *events) Completed(op *transport.RMA) {
	ev.engine.events++
	(*Peer)(ev).completed(op.Owner.(*Op))
}

func (ev *events) Ended(why error) { (*Peer)(ev).end(why) }

func (ev *events) Writable() {
	p := (*Peer)(ev)
	p.blocked = false
	sent := 0
	for !p.hungUp && sent < len(p.backlog) && p.putFrame(&p.backlog[sent]) {
		sent++
	}
	if p.backlog = slices.Delete(p.backlog, 0, sent); len(p.backlog) > 0 {
		return
	}
	p.backlog = nil
	if p.state == closing {
		p.hangUp()
	}
	p.pump()
}

func (ev *events) Message(b []byte) {
	p := (*Peer)(ev)
	p.engine.events++
	switch {
	case p.state >= closing:
		return
	case p.state == open && len(b) > 0 && frameKind(b[0]&kindMask) == frameEager:
		r, tag, data, body := parseEager(b)
		if body == nil {
			p.violated(cutShort)
		} else if (r == receipt{} || p.takeReceipt(r)) && p.admitEager(len(body)) {
			p.deliver(tag, data, body)
		}
	default:
		p.onFrame(b)
	}
	if p.outbox.Len() > 0 {
		p.pump()
	}
}

const cutShort = "a message is cut short"

func (p *Peer) onFrame(b []byte) {
	var f frame
	switch {
	case !f.parse(b):
		p.violated(cutShort)
	case !p.takeReceipt(f.receipt):
	case f.kind >= firstOptional:
	case p.state == open:
		p.handle(&f)
	case p.state == leaving:
		if f.kind == frameBye {
			p.sawBye = true
			p.windDown(p.err)
		}
	default:
		p.handshake(&f)
	}
}

func (p *Peer) handle(f *frame) {
	switch f.kind {
	case frameOffer:
		p.onOffer(f)
	case frameNotify:
		p.onNotify(f)
	case frameTaken:
		p.onTaken(f)
	case frameWithdraw:
		p.onWithdraw(f)
	case framePlaced:
		p.onPlaced(f)
	case frameFlush:
		p.control(frame{kind: frameFlushed, number: f.number})
	case frameFlushed:
		p.onFlushed(f)
	case frameReceipt:
	case frameStarved:
		p.onStarved(f)
	case frameFull:
		p.full = true
	case frameRecall:
		p.onRecall(f)
	case frameRelease:
		p.onRelease(f)
	case frameBye:
		p.control(frame{kind: frameBye})
		p.windDown(errPeerClosed)
	default:
		p.violated("it sent a kind of message that does not belong here")
	}
}

// violated cuts off a peer that has broken the protocol.
func (p *Peer) violated(how string) {
	p.abort(transport.Faultf(transport.ErrPeerLost, "the peer broke the protocol: %s", how).
		Try("check that both sides run a released version of xfab"))
}
