package fabric

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/fabric/test/memnet"
	"github.com/xfab-io/xfab/rma"
)

func init() { transport.Register("loop", new(memnet.Network).Open) }

func testContext(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t testing.TB, err, kind error) {
	t.Helper()
	if _, ok := errors.AsType[*OpError](err); !ok || !errors.Is(err, kind) {
		t.Fatalf("got %v, want an OpError that is %q", err, kind)
	}
}

func open(t testing.TB, cfg Config) *Endpoint {
	t.Helper()
	if cfg.Backend == "" {
		cfg.Backend = "loop"
	}
	e, err := Open(cfg)
	must(t, err)
	t.Cleanup(func() { e.Close() })
	return e
}

// pair is two connected endpoints.
type pair struct {
	client, server     *Endpoint
	toServer, toClient *Peer
}

func connect(t testing.TB, cfg Config) (p pair) {
	t.Helper()
	p.client = open(t, cfg)
	cfg.Listen = "127.0.0.1:0"
	p.server = open(t, cfg)
	var err error
	p.toServer, err = p.client.Connect(testContext(t), p.server.Addr(), nil)
	must(t, err)
	p.toClient, err = p.server.Accept(testContext(t))
	must(t, err)
	return p
}

func pattern(n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(i ^ i>>8 ^ n)
	}
	return b
}

func TestEverySizeToPeerAndSelf(t *testing.T) {
	p, ctx := connect(t, Config{}), testContext(t)
	for _, to := range []*Peer{p.toServer, p.server.Self()} {
		for _, n := range []int{0, 1, 64, 65, 4096, 16 << 10, 16<<10 + 1, 1 << 20} {
			data, buf, sent := pattern(n), make([]byte, n), make(chan error)
			go func() { sent <- to.Send(ctx, 7, data) }()
			m, err := p.server.Recv(ctx, Match{Tag: 7}, buf)
			must(t, errors.Join(err, <-sent))
			if m.Len != n || !bytes.Equal(buf, data) {
				t.Fatalf("sent %d bytes, got %d or others", n, m.Len)
			}

			r, err := p.server.Alloc(n, rma.Read|rma.Write)
			must(t, err)
			must(t, to.WriteNotify(ctx, r.Key(), 0, data, 8, nil))
			_, err = p.server.Recv(ctx, Match{Tag: 8}, nil)
			must(t, err)
			clear(buf)
			must(t, to.Read(ctx, r.Key(), 0, buf))
			if !bytes.Equal(buf, data) || !bytes.Equal(r.Bytes(), data) {
				t.Fatalf("a write of %d bytes was not read back", n)
			}
			must(t, r.Close())
			wantError(t, to.Read(ctx, r.Key(), 0, buf), rma.ErrBadKey)
		}
	}
	must(t, p.client.Close())
	_, err := p.server.Recv(ctx, Match{From: p.toClient}, nil)
	wantError(t, err, ErrPeerClosed)
	must(t, p.server.Close())
}
