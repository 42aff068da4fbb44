package fabric

import (
	"context"
	"log/slog"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/xfab-io/xfab/internal/host/status"
)

// lineWriter passes on what a log handler writes.
type lineWriter chan string

func (w lineWriter) Write(b []byte) (int, error) {
	w <- string(b)
	return len(b), nil
}

func statusOf(e *Endpoint, name string) status.Endpoint {
	all := status.Local()
	return all[slices.IndexFunc(all, func(s status.Endpoint) bool { return s.Name == name && s.Addr == e.Addr() })]
}

func TestAHeldUpSenderIsToldAndDiscardFreesIt(t *testing.T) {
	t.Parallel()
	log := make(lineWriter, 16)
	p, ctx := connect(t, Config{Name: t.Name(), Logger: slog.New(slog.NewTextHandler(log, nil))}), testContext(t)
	const sent = 1100 // more than any window holds
	data, q := make([]byte, 8<<10), p.client.NewQueue()
	for range sent {
		q.Post(Op{Kind: OpSend, Peer: p.toServer, Tag: 1, Buf: data})
	}
	var line string
	select {
	case line = <-log:
	case <-ctx.Done():
		t.Fatal("the receiver has logged nothing")
	}
	held := p.server.Stats().Unreceived
	if !strings.Contains(line, "messages="+strconv.Itoa(held)) || !strings.Contains(line, "oldest=") {
		t.Errorf("with %d unreceived the log says %s", held, line)
	}
	for side, b := range map[string]*status.Backlog{
		"sender": statusOf(p.client, t.Name()).Peers[0].HeldUp, "receiver": statusOf(p.server, t.Name()).Peers[0].HoldsUp,
	} {
		if b == nil || b.Messages != held || b.AgeSeconds < 0.9 {
			t.Errorf("with %d unreceived for a second, the %s's status has %+v", held, side, b)
		}
	}

	briefly := func(f func(context.Context) error) error {
		ctx, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
		defer cancel()
		return f(ctx)
	}
	done := make([]Completion, sent)
	ended, err := q.Wait(ctx, done)
	must(t, err)
	q.Post(Op{ID: 1, Kind: OpSend, Peer: p.toServer, Buf: data})
	q.Cancel(1)
	_, err = q.Wait(ctx, done)
	must(t, err)
	told := regexp.MustCompile(`\(` + strconv.Itoa(held) + ` unreceived, the oldest for [0-9.]+m?s\)`)
	for _, err := range []error{
		done[0].Err,
		briefly(func(ctx context.Context) error { return p.toServer.Send(ctx, 1, data) }),
		briefly(func(ctx context.Context) error { _, err := q.Wait(ctx, done); return err }),
		briefly(func(ctx context.Context) error { _, err := p.server.Recv(ctx, Match{Tag: 2}, nil); return err }),
	} {
		if err == nil || !told.MatchString(err.Error()) {
			t.Errorf("with %d unreceived the error is: %v", held, err)
		}
	}

	// Most of the messages have arrived, and the last have not.
	for range sent {
		must(t, p.server.Discard(Match{From: p.toClient, Tag: 1}))
	}
	for ended < sent {
		n, err := q.Wait(ctx, done)
		must(t, err)
		for _, c := range done[:n] {
			must(t, c.Err)
		}
		ended += n
	}
	must(t, p.toServer.Send(ctx, 1, []byte("wanted")))
	if m, err := p.server.Recv(ctx, Match{Tag: 1}, data); err != nil || m.Len != len("wanted") {
		t.Errorf("after the discards came %+v, %v", m, err)
	}
	if s := statusOf(p.server, t.Name()); s.Unreceived != 0 || s.Peers[0].HoldsUp != nil || statusOf(p.client, t.Name()).Peers[0].HeldUp != nil || len(log) > 0 {
		t.Errorf("a backlog is left: %+v", s)
	}
}
