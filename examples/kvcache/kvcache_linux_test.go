package main

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

var must = labtest.Must

// start returns a server and its client. After stop, no code of the server's runs.
func start(t *testing.T, slots int) (s *server, c *client, stop func()) {
	t.Helper()
	var eps [2]*fabric.Endpoint
	for i := range eps {
		ep, err := fabric.Open(fabric.Config{Listen: "127.0.0.1:0", PeerTimeout: time.Minute})
		must(t, err)
		t.Cleanup(func() { ep.Close() })
		eps[i] = ep
	}
	s, err := newServer(eps[0], slots)
	must(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	var serving sync.WaitGroup
	serving.Go(func() { _ = s.serve(ctx) })
	stop = func() { cancel(); serving.Wait() }
	t.Cleanup(stop)
	c, err = dial(t.Context(), eps[1], eps[0].Addr())
	must(t, err)
	return s, c, stop
}

func TestGetsNeedNoServerCode(t *testing.T) {
	_, c, stop := start(t, 64)
	entries := map[string]string{"colour": "green", "empty": "", "k": strings.Repeat("v", maxEntry-1)}
	for key, value := range entries {
		must(t, c.set(t.Context(), key, value))
	}
	if c.set(t.Context(), "kk", entries["k"]) == nil || c.set(t.Context(), "", "v") == nil {
		t.Error("a long entry or an empty key was taken")
	}
	stop()
	for key, want := range entries {
		if got, err := c.get(t.Context(), key); got != want || err != nil {
			t.Errorf("%s is %q, %v", key, got, err)
		}
	}
	for _, key := range []string{"", "absent"} {
		if got, err := c.get(t.Context(), key); !errors.Is(err, errMiss) {
			t.Errorf("%q is %q, %v", key, got, err)
		}
	}
}

func TestTheXDPProgramAnswersGets(t *testing.T) {
	hosts := labtest.Pair(t, lab.LinkOptions{}).Hosts
	var eps [2]*fabric.Endpoint
	for i, h := range hosts {
		must(t, h.Do(func() (err error) {
			eps[i], err = fabric.Open(fabric.Config{Backend: "xdp", Listen: h.IPv4.String() + ":0", PeerTimeout: time.Minute})
			return err
		}))
		t.Cleanup(func() { eps[i].Close() })
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	s, err := newServer(eps[0], 64)
	must(t, err)
	go func() { _ = s.serve(ctx) }()
	c, err := dial(ctx, eps[1], eps[0].Addr())
	must(t, err)
	must(t, c.set(ctx, "colour", "green"))
	for c.server.Stats().Direct < 100 {
		if got, err := c.get(ctx, "colour"); got != "green" || err != nil {
			t.Fatalf("got %q, %v", got, err)
		}
	}
}

func TestAKeyEvictsAnother(t *testing.T) {
	_, c, _ := start(t, 1)
	must(t, errors.Join(c.set(t.Context(), "a", "1"), c.set(t.Context(), "b", "2")))
	if got, err := c.get(t.Context(), "a"); !errors.Is(err, errMiss) {
		t.Errorf("a is %q, %v", got, err)
	}
}

func TestEveryTearIsNoticed(t *testing.T) {
	old, fresh := pack("k", strings.Repeat("o", maxEntry-1)), pack("k", strings.Repeat("f", maxEntry-1))
	for from := range slotSize {
		for to := from; to <= slotSize; to++ {
			torn := old
			copy(torn[from:to], fresh[from:to])
			if _, _, whole := torn.unpack(); whole != (torn == old || torn == fresh) {
				t.Fatalf("with bytes %d to %d replaced, whole is %v", from, to, whole)
			}
		}
	}
}

func TestGetReadsATornSlotAgain(t *testing.T) {
	s, c, stop := start(t, 1)
	must(t, c.set(t.Context(), "k", "old"))
	stop()
	fresh := pack("k", "new")
	copy(s.table[header:], fresh[header:]) // a set that has stopped half-way
	s.ep.Stats()                           // The race detector sees the endpoint's lock, but not that a packet comes later.
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		for c.server.Stats().Accesses < 3 && ctx.Err() == nil {
			time.Sleep(time.Millisecond)
		}
		cancel()
	}()
	if got, err := c.get(ctx, "k"); !errors.Is(err, context.Canceled) {
		t.Errorf("got %q, %v", got, err)
	}
}
