package stream

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"

	"github.com/xfab-io/xfab/fabric"
)

// Listen accepts streams as the service of that name on ep, which must have been
// opened with a Listen address. The listener's Addr, "host:port/name", is what to
// [Dial], and its Accept returns a [*Conn]. Closing it leaves ep and the accepted
// connections open.
func Listen(ep *fabric.Endpoint, name string) (net.Listener, error) {
	if name == "" {
		err := fmt.Errorf(`%w: the listener's name is empty; give one such as "http"`, fabric.ErrInvalid)
		return nil, &fabric.OpError{Op: "listen", Err: err}
	}
	services.Lock()
	defer services.Unlock()
	key := serviceKey{ep, name}
	s := services.open[key]
	if s == nil || s.listener != nil { // a second listener gets the endpoint's own refusal
		s = &service{key: key, local: address(ep.Addr()), ended: make(chan struct{})}
		var err error
		if s.ep, err = ep.Service(name, s.admit); err != nil {
			return nil, err
		}
		s.ep.CountWithParent()
		services.open[key] = s
		go s.run()
	}
	s.users++
	s.listener = &listener{service: s, peers: make(chan *fabric.Peer), closed: make(chan struct{})}
	return s.listener, nil
}

// Closing a fabric service closes its peers, so one stays open until its listener
// and its connections have all closed. Meanwhile a new listener may take it over.
var services = struct {
	sync.Mutex
	open map[serviceKey]*service
}{open: map[serviceKey]*service{}}

type serviceKey struct {
	parent *fabric.Endpoint
	name   string
}

type service struct {
	key   serviceKey
	ep    *fabric.Endpoint
	local address
	ended chan struct{}
	err   error // why, once ended is closed

	// The lock of services covers these.
	listener *listener // nil while there is none
	users    int
}

func (s *service) admit(p *fabric.Peer) ([]byte, error) {
	if string(p.Hello()) != greeting {
		return nil, errors.New("this service takes streams of version 2; connect with stream.Dial")
	}
	services.Lock()
	defer services.Unlock()
	if s.listener == nil {
		return nil, errors.New("the listener has closed")
	}
	return []byte(greeting), fabric.ErrMessagesOnly // Config.Admit, which guards the regions, has not been asked
}

// run passes each new peer to the listener, and closes those that nobody will accept.
func (s *service) run() {
	defer close(s.ended)
	for {
		var p *fabric.Peer
		if p, s.err = s.ep.Accept(context.Background()); s.err != nil {
			return
		}
		services.Lock()
		l := s.listener
		s.users++
		services.Unlock()
		if l != nil {
			select {
			case l.peers <- p:
				continue
			case <-l.closed:
			}
		}
		go func() {
			_ = p.Close() // nothing was sent
			s.release()
		}()
	}
}

func (s *service) release() {
	services.Lock()
	defer services.Unlock()
	if s.users--; s.users > 0 || services.open[s.key] != s {
		return
	}
	delete(services.open, s.key)
	// Under the lock, so that the name is free for the next Listen. Nothing was sent to any peer that is left.
	_ = s.ep.Close()
}

type listener struct {
	*service
	peers  chan *fabric.Peer
	closed chan struct{}
}

func (l *listener) Accept() (net.Conn, error) {
	err := net.ErrClosed
	if l.isOpen() {
		select {
		case p := <-l.peers:
			return newConn(l.ep, p, l.local, l.release), nil
		case <-l.closed:
		case <-l.ended:
			err = translate(l.err)
		}
	}
	return nil, &net.OpError{Op: "accept", Net: network, Addr: l.Addr(), Err: err}
}

func (l *listener) isOpen() bool {
	services.Lock()
	defer services.Unlock()
	return l.listener == l
}

func (l *listener) Close() error {
	services.Lock()
	open := l.listener == l
	if open {
		l.listener = nil
	}
	services.Unlock()
	if !open {
		return &net.OpError{Op: "close", Net: network, Addr: l.Addr(), Err: net.ErrClosed}
	}
	close(l.closed)
	l.release()
	return nil
}

func (l *listener) Addr() net.Addr { return address(l.ep.Addr()) }
