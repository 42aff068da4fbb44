package rpc

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

var must = labtest.Must

func open(t *testing.T, backend, listen string) *fabric.Endpoint {
	t.Helper()
	ep, err := fabric.Open(fabric.Config{Backend: backend, Listen: listen, PeerTimeout: time.Minute})
	must(t, err)
	t.Cleanup(func() { ep.Close() })
	return ep
}

func echo(_ context.Context, _ *fabric.Peer, request, reply []byte) ([]byte, error) {
	return append(reply, request...), nil
}

// pair is a server that has "echo", and its client.
type pair struct {
	*Server
	client *Client
	// near is the client's endpoint, and far the server's.
	near, far *fabric.Endpoint
	served    chan error
}

func newPair(t *testing.T, backend string, maxCalls int) *pair {
	t.Helper()
	p := &pair{near: open(t, backend, ""), far: open(t, backend, "127.0.0.1:0")}
	p.client = NewClient(p.near, p.far.Addr(), "test")
	p.serve(t, maxCalls, echo)
	return p
}

func (p *pair) serve(t *testing.T, maxCalls int, echo Handler) {
	t.Helper()
	s, err := NewServer(p.far, "test")
	must(t, err)
	served := make(chan error, 1)
	p.Server, p.served, s.MaxCalls = s, served, maxCalls
	s.Handle("echo", echo)
	go func() { served <- s.Serve(t.Context()) }()
}

func (p *pair) call(ctx context.Context, method, request string) error {
	_, err := p.client.Call(ctx, method, []byte(request), nil)
	return err
}

func (p *pair) start(ctx context.Context, method, request string) <-chan error {
	done := make(chan error, 1)
	go func() { done <- p.call(ctx, method, request) }()
	return done
}

// handleQuickly has the receiver run the method itself, as if it had proved quick.
func (p *pair) handleQuickly(name string, h Handler) {
	p.Handle(name, h)
	(*p.methods.Load())[name].mean.Store(0)
}

// holder returns a handler that sends its context on entered, and then waits for release or for that.
func holder() (h Handler, entered chan context.Context, release chan struct{}) {
	entered, release = make(chan context.Context, 64), make(chan struct{})
	return func(ctx context.Context, _ *fabric.Peer, _, reply []byte) ([]byte, error) {
		entered <- ctx
		select {
		case <-release:
		case <-ctx.Done():
		}
		return reply, ctx.Err()
	}, entered, release
}

var errHandler = errors.New("a HandlerError")

// expect checks that err is of just that one of the three outcomes, and has the causes.
func expect(t *testing.T, err, outcome error, causes ...error) {
	t.Helper()
	_, failed := errors.AsType[*HandlerError](err)
	for kind, is := range map[error]bool{errHandler: failed, ErrNotRun: errors.Is(err, ErrNotRun), fabric.ErrInDoubt: errors.Is(err, fabric.ErrInDoubt)} {
		if is != errors.Is(kind, outcome) {
			t.Errorf("got %v, want only %q", err, outcome)
			return
		}
	}
	for _, cause := range causes {
		if !errors.Is(err, cause) {
			t.Errorf("got %v, want %q", err, cause)
		}
	}
}

func eventually(t *testing.T, check func() error) {
	t.Helper()
	for deadline := time.Now().Add(20 * time.Second); check() != nil; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal(check())
		}
	}
}
