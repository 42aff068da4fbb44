package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"sync/atomic"

	"github.com/xfab-io/xfab/fabric"
)

const (
	defaultMaxCalls = 4096
	// A reply takes up to two of a Queue's 65,536 places, and refusals and other notices have most of the rest.
	mostCalls, mostNotices = 16 << 10, 30 << 10
	// spareNotices serve the other clients while the one that has the most is being closed.
	spareNotices = 1 << 10
	// maxLongBytes bounds the long requests in flight.
	maxLongBytes = 1 << 30
)

// Handler answers one call. It appends its reply to reply, which is empty, and returns
// that or any other slice that will not change. It must keep neither request nor reply.
// from is for reads and writes, not messages, with any keys that the request holds.
//
// ctx ends at the caller's deadline, when the caller gives up or is lost, when the
// server stops, and when the handler returns.
type Handler func(ctx context.Context, from *fabric.Peer, request, reply []byte) ([]byte, error)

// Server runs handlers for clients' calls, concurrently.
type Server struct {
	// MaxCalls bounds the calls in flight, of all clients together. More are refused
	// with fabric.ErrLimit. It is 4,096 if zero, at most 16,384, and must be set before Serve.
	MaxCalls int

	ep      *fabric.Endpoint
	queue   *fabric.Queue
	methods atomic.Pointer[map[string]*method] // replaced, never changed
	clients sync.Map                           // of each *fabric.Peer, the context that ends with it

	started, draining atomic.Bool
	// stop ends running, which is the parent of every handler's context.
	running context.Context
	stop    context.CancelCauseFunc
	closed  chan struct{}
}

var (
	errDrained = errors.New("the server has shut down")
	errServed  = explained{fabric.ErrInvalid, "Serve has been called before"}
)

// NewServer opens the service of that name on ep, which must have been opened with
// a Listen address. Calls wait for Serve. The endpoint's Admit is not asked, so only
// its Secret keeps strangers from calling. No client reaches the endpoint's regions.
func NewServer(ep *fabric.Endpoint, service string) (*Server, error) {
	if service == "" {
		return nil, &fabric.OpError{Op: "service", Err: errNoService}
	}
	s := &Server{closed: make(chan struct{})}
	s.running, s.stop = context.WithCancelCause(context.Background())
	s.methods.Store(&map[string]*method{})
	var err error
	if s.ep, err = ep.Service(service, s.admit); err != nil {
		return nil, err
	}
	s.ep.CountWithParent()
	s.queue = s.ep.NewQueue()
	return s, nil
}

func (s *Server) admit(p *fabric.Peer) ([]byte, error) {
	if string(p.Hello()) != greeting {
		return nil, errors.New("this service takes calls of version 1; connect with rpc.NewClient")
	}
	if s.draining.Load() {
		return []byte{draining}, fabric.ErrMessagesOnly // An error would reach it only as text.
	}
	ctx, cancel := context.WithCancel(s.running)
	s.clients.Store(p, ctx)
	go func() {
		<-p.Done()
		cancel()
		s.clients.Delete(p)
		_ = p.Close() // Nobody is left to miss its replies.
	}()
	return []byte(greeting), fabric.ErrMessagesOnly
}

// Handle sets the handler of a method, at any time. A nil one removes the method.
func (s *Server) Handle(name string, h Handler) {
	for {
		old := s.methods.Load()
		methods := maps.Clone(*old)
		if delete(methods, name); h != nil {
			methods[name] = newMethod(name, h)
		}
		if s.methods.CompareAndSwap(old, &methods) {
			return
		}
	}
}

// Serve answers calls, and returns nil once Shutdown has drained them. If ctx ends
// or the endpoint closes, it cancels the handlers and returns why, without waiting
// for them. Either way the service is closed, and its name is free again.
func (s *Server) Serve(ctx context.Context) error {
	var err error
	switch {
	case ctx == nil:
		err = errNilContext
	case s.MaxCalls < 0 || s.MaxCalls > mostCalls:
		err = explained{fabric.ErrInvalid, fmt.Sprintf("MaxCalls is %d, and must be from 1 to %d", s.MaxCalls, mostCalls)}
	case !s.started.Swap(true):
		defer context.AfterFunc(ctx, func() { s.stop(ctx.Err()) })()
		r := newReceiver(s, cmp.Or(s.MaxCalls, defaultMaxCalls))
		go r.run()
		r.watch()
		s.close()
		if err = context.Cause(s.running); errors.Is(err, errDrained) {
			return nil
		}
	case s.draining.Load():
		return nil
	default:
		err = errServed
	}
	return &fabric.OpError{Op: "serve", Err: err}
}

// Shutdown refuses new calls, waits until those in flight have been answered, and
// closes the service. If ctx ends first, it cancels their handlers and returns the
// error of ctx, and those calls end in doubt. The endpoint stays open.
func (s *Server) Shutdown(ctx context.Context) error {
	if ctx == nil {
		return &fabric.OpError{Op: "shutdown", Err: errNilContext}
	}
	s.draining.Store(true)
	if s.started.Swap(true) {
		s.queue.Cancel(0) // a receive, whose end makes the receiver look
	} else {
		go func() {
			s.finishDrain()
			s.close()
		}()
	}
	select {
	case <-s.closed:
		return nil
	case <-ctx.Done():
		s.stop(ctx.Err())
		return &fabric.OpError{Op: "shutdown", Err: ctx.Err()}
	}
}

// finishDrain stops a server that has answered all the calls that it will ever run.
func (s *Server) finishDrain() {
	for _, p := range s.ep.Peers() {
		_ = p.Send(s.running, closeTag, nil) // Without it, that client's last calls are in doubt.
	}
	s.stop(errDrained)
}

func (s *Server) close() {
	_ = s.ep.Close() // A client that misses its reply knows that.
	close(s.closed)
}
