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
func run(t *testing.T, s *server) (shutDown func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() {
		s.serve(ctx)
		if err := s.ep.Close(); err != nil {
			t.Log(err)
		}
	})
	shutDown = func() { cancel(); running.Wait() }
	t.Cleanup(shutDown)
	return shutDown
}

func TestManyClients(t *testing.T) {
	s, ep := newServer(open(t, "127.0.0.1:0")), open(t, "")
	run(t, s)
	var clients sync.WaitGroup
	for i := range 2 * workers {
		clients.Go(func() {
			c, name := &client{ep: ep, addr: s.ep.Addr()}, fmt.Sprint("blob ", i)
			want := bytes.Repeat([]byte(name), i*i*50)
			err := c.put(t.Context(), name, want)
			if got, again := c.get(t.Context(), name); err != nil || again != nil || !bytes.Equal(got, want) {
				t.Errorf("%s: %d of %d bytes, %v, %v", name, len(got), len(want), err, again)
			}
		})
	}
	clients.Wait()

	c := &client{ep: ep, addr: s.ep.Addr()}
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

func TestALateReplyDoesNotAnswerTheNextRequest(t *testing.T) {
	s := newServer(open(t, "127.0.0.1:0"))
	c := &client{ep: open(t, ""), addr: s.ep.Addr()}
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if _, err := c.get(ctx, "none"); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("a server that does not answer: %v", err)
	}
	run(t, s)
	must(t, c.put(t.Context(), "a", []byte("blob")))
}

func TestShutdownFinishesWhatIsInHand(t *testing.T) {
	s := newServer(open(t, "127.0.0.1:0"))
	shutDown := run(t, s)
	c := &client{ep: open(t, ""), addr: s.ep.Addr()}
	s.mu.Lock() // holds the request between its pull and its reply
	go func() {
		for s.ep.Stats().Accesses == 0 {
			time.Sleep(time.Millisecond)
		}
		time.AfterFunc(50*time.Millisecond, s.mu.Unlock)
		shutDown()
	}()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	must(t, c.put(ctx, "a", []byte("blob")))
}

func TestAClientOutlastsARestart(t *testing.T) {
	first := newServer(open(t, "127.0.0.1:0"))
	shutDown := run(t, first)
	c := &client{ep: open(t, ""), addr: first.ep.Addr()}
	must(t, c.put(t.Context(), "a", []byte("before")))
	shutDown()

	done := make(chan error)
	go func() { done <- c.put(t.Context(), "a", []byte("after")) }()
	time.Sleep(50 * time.Millisecond) // for some attempts to be refused
	run(t, newServer(open(t, c.addr)))
	must(t, <-done)
	if got, err := c.get(t.Context(), "a"); string(got) != "after" {
		t.Errorf("got %q, %v", got, err)
	}
}
