package stream_test

import (
	"cmp"
	"context"
	"net"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/fabric/stream"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

// hangTimeout bounds every wait that should end at once.
const hangTimeout = time.Minute

var must = labtest.Must

// A rig is two endpoints, and a listener on one of them.
type rig struct {
	server, client *fabric.Endpoint
	listener       net.Listener
}

func open(t testing.TB, cfg fabric.Config) *fabric.Endpoint {
	t.Helper()
	cfg.Backend, cfg.Listen = cmp.Or(cfg.Backend, "udp"), "127.0.0.1:0"
	if cfg.PeerTimeout == 0 {
		cfg.PeerTimeout = hangTimeout
	}
	ep, err := fabric.Open(cfg)
	must(t, err)
	t.Cleanup(func() { _ = ep.Close() })
	return ep
}

func loopback(t testing.TB, cfg fabric.Config) *rig {
	t.Helper()
	return listen(t, open(t, cfg), open(t, cfg))
}

func listen(t testing.TB, server, client *fabric.Endpoint) *rig {
	t.Helper()
	l, err := stream.Listen(server, "test")
	must(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return &rig{server, client, l}
}

func (r *rig) dial(ctx context.Context, _, _ string) (net.Conn, error) {
	return stream.Dial(ctx, r.client, r.listener.Addr().String())
}

// pipe is a nettest.MakePipe.
func (r *rig) pipe() (dialed, accepted net.Conn, stop func(), err error) {
	if dialed, err = r.dial(context.Background(), "", ""); err != nil {
		return nil, nil, nil, err
	}
	if accepted, err = r.listener.Accept(); err != nil {
		return nil, nil, nil, err
	}
	return dialed, accepted, func() { _, _ = dialed.Close(), accepted.Close() }, nil
}

func (r *rig) pair(t testing.TB) (dialed, accepted *stream.Conn) {
	t.Helper()
	a, b, stop, err := r.pipe()
	must(t, err)
	t.Cleanup(stop)
	must(t, a.SetDeadline(time.Now().Add(5*hangTimeout)))
	must(t, b.SetDeadline(time.Now().Add(5*hangTimeout)))
	return a.(*stream.Conn), b.(*stream.Conn)
}

// start runs f meanwhile, and returns a function that waits for it to succeed.
func start(t testing.TB, f func() error) (wait func()) {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return func() {
		t.Helper()
		must(t, <-done)
	}
}

func eventually(t testing.TB, what string, ok func() bool) {
	t.Helper()
	for end := time.Now().Add(hangTimeout); !ok(); time.Sleep(time.Millisecond) {
		if time.Now().After(end) {
			t.Fatal("waited in vain until " + what)
		}
	}
}
