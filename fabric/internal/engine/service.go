package engine

import (
	"strings"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/internal/transport/self"
)

var errServiceClosed = transport.Faultf(transport.ErrClosed, "the endpoint is closed")

// Service is a set of peers with its own matching and admission.
type Service struct {
	// Owner is the driver's.
	Owner any
	// OnAdmit is told of each dialer, and must lead to one call of its Admit.
	// If nil, all are admitted.
	OnAdmit func(*Peer)
	// OnAccept is told that Accept has a peer, and OnEnd that a peer has ended.
	// Either may be nil.
	OnAccept, OnEnd func(*Peer)
	// OnClose, which may be nil, is told when the service begins to close.
	OnClose func()

	engine  *Engine
	name    string
	listens bool
	closed  bool
	link    container.Link[Service]

	self       *Peer
	peers      container.List[Peer] // from the hello until they have ended and left nothing
	unaccepted container.List[Peer]
	dials      container.List[Dial]
	pending    container.List[Op]  // receives from any peer
	followers  container.Index[Op] // messages behind accesses, by sequence and peer
	stalled    container.List[Peer]
	matcher
	discards container.List[discard]
	past     Counts // of the peers that have ended

	// doubtful counts the ended peers that may have missed a message, and whose own
	// Close has not said so. doubt is the latest one's error.
	doubtful int
	doubt    error
}

func (e *Engine) newService(name string, listens bool) *Service {
	s := &Service{engine: e, name: name, listens: listens}
	s.posted.Seed, s.byTag.Seed = e.salt, e.salt
	e.services.Push(&s.link, s)
	if listens {
		e.named[name] = s
	}
	return s
}

// NewService adds a service. One with an empty name only dials.
func (e *Engine) NewService(name string) (*Service, error) {
	if err := CheckName(name); err != nil {
		return nil, err
	}
	switch {
	case e.root.closed:
		return nil, errServiceClosed
	case name != "" && !e.config.Listen:
		return nil, transport.Faultf(transport.ErrInvalid, "nobody could reach service %q, since the endpoint does not listen", name).
			Try("set Config.Listen")
	case name != "" && e.named[name] != nil:
		return nil, transport.Faultf(transport.ErrInvalid, "service %q is already open", name).Try("close it, or choose another name")
	}
	return e.newService(name, name != ""), nil
}

// CheckName tells whether name can name a service.
func CheckName(name string) error {
	foreign := func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && r != '.' && r != '-' && r != '_'
	}
	if len(name) > MaxName || strings.ContainsFunc(name, foreign) {
		return transport.Faultf(transport.ErrInvalid, "%.80q is not a service name", name).
			Try("use up to %d letters, digits, '.', '-' and '_'", MaxName)
	}
	return nil
}

// Err is nil until Close is called.
func (s *Service) Err() error {
	if s.closed {
		return errServiceClosed
	}
	return nil
}

// Accept returns the next admitted peer, or nil if there is none yet.
func (s *Service) Accept() (*Peer, error) {
	switch {
	case s.closed:
		return nil, errServiceClosed
	case !s.listens:
		return nil, transport.Faultf(transport.ErrInvalid, "this endpoint only dials").Try("set Config.Listen, and give a Service a name")
	}
	p := s.unaccepted.First()
	if p != nil {
		p.acceptLink.Remove()
	}
	return p, nil
}

// Peers returns the connected peers, oldest first, without Self.
func (s *Service) Peers() []*Peer {
	var peers []*Peer
	for p := range s.peers.All {
		if p.welcomed && p.state != ended && p.remote() {
			peers = append(peers, p)
		}
	}
	return peers
}

// remote is false for Self, which counts as no peer of its service.
func (p *Peer) remote() bool { return p != p.service.self }

// Self returns the peer that leads to s itself. One that was closed is replaced.
func (s *Service) Self() *Peer {
	e := s.engine
	if s.self != nil && (s.self.state != ended || s.closed) {
		return s.self
	}
	p := e.newPeer()
	s.self, p.service = p, s
	if s.closed {
		p.state, p.err = ended, errServiceClosed
		return p
	}
	if e.self == nil {
		e.self = new(self.Transport)
		e.transports = append(e.transports, e.self)
	}
	conn, _ := e.self.Dial(e.network.Addr(), (*events)(p)) // never fails
	p.attach(e.self, conn)
	p.join(s)
	p.grantCredit()
	p.becomeOpen()
	e.self.Poll() // so that the first Send finds that credit
	return p
}

// Close closes every peer, and calls done when they have ended: with an error
// if a completed send may not have been delivered.
func (s *Service) Close(done func(error)) {
	again := s.closed
	s.closed = true
	if !again && s.OnClose != nil {
		s.OnClose()
	}
	if s.engine.named[s.name] == s {
		delete(s.engine.named, s.name)
	}
	for d := range s.dials.All {
		d.Cancel(errServiceClosed)
	}
	for op := s.pending.Last(); op != nil; {
		// A receive that is fetching ends when its peer does.
		older := op.pendingLink.Prev()
		s.engine.Cancel(op, errServiceClosed)
		op = older
	}
	all := gather{left: 1, done: func(err error) {
		s.link.Remove()
		if again {
			err = nil
		}
		done(err)
	}}
	if s.doubtful > 0 {
		all.err = s.doubt
	}
	for p := range s.peers.All {
		all.left++
		p.close(errServiceClosed, all.one)
	}
	all.one(nil)
}
