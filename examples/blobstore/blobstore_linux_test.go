package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

var must = labtest.Must

func open(t *testing.T, listen string) *fabric.Endpoint {
	t.Helper()
	ep, err := fabric.Open(fabric.Config{Listen: listen, PeerTimeout: time.Minute})
	must(t, err)
	t.Cleanup(func() { ep.Close() })
	return ep
}

// run serves until shutDown, which returns once the endpoint is closed.
func run(t *testing.T, ep *fabric.Endpoint) (s *server, shutDown func()) {
	s, err := newServer(ep)
	must(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() {
		if err := errors.Join(s.serve(ctx), ep.Close()); err != nil {
			t.Error(err)
		}
	})
	shutDown = func() { cancel(); running.Wait() }
	t.Cleanup(shutDown)
	return s, shutDown
}

func TestManyClients(t *testing.T) {
	far, ep := open(t, "127.0.0.1:0"), open(t, "")
	run(t, far)
	var clients sync.WaitGroup
	for i := range 2 * transfers {
		clients.Go(func() {
			c, name := newClient(ep, far.Addr()), fmt.Sprint("blob ", i)
			want := bytes.Repeat([]byte(name), i*i*50)
			err := c.put(t.Context(), name, want)
			if got, again := c.get(t.Context(), name); err != nil || again != nil || !bytes.Equal(got, want) {
				t.Errorf("%s: %d of %d bytes, %v, %v", name, len(got), len(want), err, again)
			}
		})
	}
	clients.Wait()

	c := newClient(ep, far.Addr())
	_, missing := c.get(t.Context(), "none")
	for want, err := range map[string]error{
		"no blob":        missing,
		"at most 64 MiB": c.put(t.Context(), "long", make([]byte, maxBlob+1)),
		"UTF-8":          c.put(t.Context(), "\xff", nil),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestShutdownFinishesWhatIsInHand(t *testing.T) {
	far := open(t, "127.0.0.1:0")
	s, shutDown := run(t, far)
	c, arrived := newClient(open(t, ""), far.Addr()), make(chan struct{})
	s.rpc.Handle("put", handler(func(ctx context.Context, client *fabric.Peer, req request) (int, error) {
		close(arrived)
		return s.pull(ctx, client, req)
	}))
	s.mu.Lock() // holds the request between its pull and its reply
	go func() {
		<-arrived
		time.AfterFunc(50*time.Millisecond, s.mu.Unlock)
		shutDown()
	}()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	must(t, c.put(ctx, "a", []byte("blob")))
}

func TestAClientOutlastsARestart(t *testing.T) {
	first := open(t, "127.0.0.1:0")
	_, shutDown := run(t, first)
	c := newClient(open(t, ""), first.Addr())
	must(t, c.put(t.Context(), "a", []byte("before")))
	shutDown()

	done := make(chan error)
	go func() { done <- c.put(t.Context(), "a", []byte("after")) }()
	time.Sleep(50 * time.Millisecond) // for some attempts to be refused
	run(t, open(t, first.Addr()))
	must(t, <-done)
	if got, err := c.get(t.Context(), "a"); string(got) != "after" {
		t.Errorf("got %q, %v", got, err)
	}
}
