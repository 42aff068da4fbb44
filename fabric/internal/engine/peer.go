package engine

import (
	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
)

type peerState uint8

const (
	dialing   peerState = iota // the transport is connecting
	greeting                   // the hello has gone out, and the answer is awaited
	listening                  // the dialer's hello is awaited
	admitting                  // Admit's answer is awaited
	open
	leaving // our close frame is on its way, and the peer's is awaited
	closing // the transport's Ended is awaited
	ended
)

// Peer is one connection.
type Peer struct {
	// Owner is the driver's.
	Owner any

	engine    *Engine
	service   *Service // nil until the hello
	transport transport.Transport
	conn      transport.Conn
	data      transport.DataConn // conn, if it is one
	offload   transport.RMAConn  // the same
	id        uint64
	state     peerState
	dialed    bool  // by this side
	welcomed  bool  // it has been open
	hungUp    bool  // the transport has been told to end the connection
	closed    bool  // this side has called Close
	sawClose  bool  // the peer has answered our close frame
	err       error // why it is ending
	hello     []byte
	info      transport.ConnInfo // as last seen
	dial      *Dial
	timer     timer
	closers   []func(error)

	messagesOnly bool // it was admitted to no region

	serviceLink, acceptLink, borrowLink container.Link[Peer]

	pending container.List[Op] // every operation on this peer, oldest first
	counts  Counts

	// Sending.
	writer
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
	initiator
	transfers transfers
	bulkState
	pushState

	// Receiving.
	reader     reader
	serving    []*transfer // the long accesses of the peer, by slot
	unreceived container.List[message]
	claimed    container.List[message]
	rendezvous map[uint64]*message
	unreported uint64 // messages whose arrival the peer has not been told of
	receiveCredit
	fetchState

	// For those who watch.
	remoteService string
	*observations // nil until needed
}

func (e *Engine) newPeer() *Peer { return &Peer{engine: e, id: e.next()} }

// attach gives p its connection.
func (p *Peer) attach(t transport.Transport, conn transport.Conn) {
	p.transport, p.conn = t, conn
	p.data, _ = conn.(transport.DataConn)
	p.offload, _ = conn.(transport.RMAConn)
}

// join makes p a peer of s, with its share of the budget.
func (p *Peer) join(s *Service) {
	p.service = s
	s.peers.Push(&p.serviceLink, p)
	p.info = p.conn.Info()
	p.openWindow()
}

// Service returns the service that p belongs to.
func (p *Peer) Service() *Service { return p.service }

// RemoteService returns the name of the service that this side dialled, if any.
func (p *Peer) RemoteService() string { return p.remoteService }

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
		if p.info = p.conn.Info(); p.bulk != nil {
			p.bulk.Describe(&p.info)
		}
	}
	return p.info
}

// events is a Peer as the transport sees it.
type events Peer

func (ev *events) Connected() { (*Peer)(ev).connected() }

func (ev *events) Move(to transport.Conn) { (*Peer)(ev).attach(ev.transport, to) }

func (ev *events) Completed(op *transport.RMA) {
	ev.engine.events++
	if op.Err == nil && !op.Once {
		(*Peer)(ev).noteOffloaded(op.Verb, len(op.Buf))
	}
	(*Peer)(ev).completed(op.Owner.(*Op))
}

func (ev *events) Ended(why error) { (*Peer)(ev).end(why) }
