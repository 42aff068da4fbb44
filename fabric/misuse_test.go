package fabric

import (
	"context"
	"errors"
	"math"
	"strings"
	"testing"

	"github.com/xfab-io/xfab/rma"
)

func second[T any](_ T, err error) error { return err }

func TestBadConfigNamesItsCause(t *testing.T) {
	for says, cfg := range map[string]Config{
		"use auto, xdp":               {Backend: "sctp"},
		"xfab/fabric/verbs\" and bui": {Backend: "verbs"},
		"-tags ofi":                   {Backend: " OFI:cxi"},
		"1048576":                     {Budget: 256},
		"not 4096":                    {Budget: 1 << 20, MaxPeers: 4096},
		"negative":                    {MaxPeers: -1},
		"5*time.Second":               {PeerTimeout: 5},
		"Secret is empty":             {Secret: []byte{}},
		"call Service":                {Listen: ":1/db"},
		"blank":                       {Listen: " "},
		`"7640" is not an address`:    {Listen: "7640"},
	} {
		_, err := Open(cfg)
		if _, ok := errors.AsType[*OpError](err); !ok || !strings.Contains(err.Error(), says) {
			t.Errorf("%+v gives %v, which should say %q", cfg, err, says)
		}
	}
}

func TestNilAndZeroValuesFailAndNeverPanic(t *testing.T) {
	pair, ctx := connect(t, Config{}), testContext(t)
	var key rma.Key
	for _, p := range []*Peer{nil, {}} {
		for _, err := range []error{
			p.Send(ctx, 0, nil), p.Write(ctx, key, 0, nil), p.WriteNotify(ctx, key, 0, nil, 0, nil), p.Read(ctx, key, 0, nil),
			second(p.FetchAdd(ctx, key, 0, 0)), second(p.CompareSwap(ctx, key, 0, 0, 0)), p.Flush(ctx), p.Close(), p.Err(),
		} {
			wantError(t, err, ErrInvalid)
		}
		if <-p.Done(); p.Hello() != nil || p.String() != "" || p.Path() != (Path{}) || p.Stats() != (PeerStats{}) {
			t.Error("a zero Peer has something to tell")
		}
	}
	for _, e := range []*Endpoint{nil, {}} {
		_, _, probed := e.Probe(Match{})
		for _, err := range []error{
			second(e.Connect(ctx, "a", nil)), second(e.Accept(ctx)), second(e.Recv(ctx, Match{}, nil)), second(e.Claim(ctx, Match{})),
			second(e.Register(nil, rma.Read)), second(e.Alloc(1, rma.Read)), second(e.Service("a", nil)), probed,
		} {
			wantError(t, err, ErrInvalid)
		}
		if e.Close() != nil || e.Addr() != "" || e.Self() != nil || e.Peers() != nil || e.Limits() != (Limits{}) || e.Stats().Backend != "" {
			t.Error("a zero Endpoint has something to tell")
		}
	}
	for _, q := range []*Queue{nil, {}, new(Endpoint).NewQueue()} {
		q.Post(Op{Kind: OpRecv})
		wantError(t, second(q.Wait(ctx, make([]Completion, 1))), ErrClosed)
		wantError(t, second(q.Poll(nil)), ErrClosed)
		if q.Cancel(0) || q.Close() != nil {
			t.Error("a zero Queue holds something")
		}
	}
	var noContext context.Context
	wantError(t, pair.toServer.Send(noContext, 0, nil), ErrInvalid)
	wantError(t, pair.toServer.Write(ctx, key, 0, nil), rma.ErrBadKey)
}

func TestWhatCanNeverWorkFailsAtOnce(t *testing.T) {
	p, ctx := connect(t, Config{}), testContext(t)
	q, done := p.client.NewQueue(), make([]Completion, 8)
	q.Post(Op{}, Op{Kind: 99, Peer: p.toServer}, Op{Kind: OpSend}, Op{Kind: OpSend, Peer: p.toClient}, Op{Kind: OpRecv, Match: Match{From: &Peer{}}})
	n, err := q.Poll(done)
	if must(t, err); n != 5 {
		t.Fatalf("%d of 5 operations ended", n)
	}
	for _, c := range done[:n] {
		wantError(t, c.Err, ErrInvalid)
	}
	wantError(t, second(p.client.Alloc(math.MaxInt, rma.Read)), ErrLimit)
	for _, err := range []error{
		second(q.Wait(ctx, nil)),
		second(p.client.Recv(ctx, Match{From: p.toClient}, nil)),
		second(p.client.Accept(ctx)),
		second(p.client.Service("db", nil)),
		second(p.server.Service("no spaces", nil)),
		second(p.client.Connect(ctx, "", nil)),
		second(p.client.Connect(ctx, p.server.Addr()+"/a/b", nil)),
		second(p.client.Register(make([]byte, 8), 0)),
		second(p.client.Register(make([]byte, 16)[1:], rma.Atomic)),
		second(p.client.Alloc(-1, rma.Read)),
	} {
		wantError(t, err, ErrInvalid)
	}
}
