package fabric

import (
	"context"
	"log/slog"
	"strings"
	"sync"
	"testing"
)

// callback is a handler that gives each record to a function.
type callback func(slog.Record)

func (callback) Enabled(context.Context, slog.Level) bool { return true }
func (c callback) WithAttrs([]slog.Attr) slog.Handler     { return c }
func (c callback) WithGroup(string) slog.Handler          { return c }

func (c callback) Handle(_ context.Context, r slog.Record) error {
	c(r)
	return nil
}

func TestLoggerMayCallTheEndpointAndBlock(t *testing.T) {
	var p pair
	ctx, ready, called := testContext(t), make(chan struct{}), make(chan error)
	blocked, unblock := context.WithCancel(ctx)
	defer unblock()
	p = connect(t, Config{Logger: slog.New(callback(func(r slog.Record) {
		if strings.Contains(r.Message, "peer lost") {
			<-ready
			called <- p.server.Self().Send(ctx, 1, nil)
			<-blocked.Done()
		}
	}))})
	close(ready)
	p.client.driver.lock()
	must(t, p.client.driver.network.Close())
	p.client.driver.unlock()
	select {
	case err := <-called:
		must(t, err)
	case <-ctx.Done():
		t.Fatal("the loss was not logged, or the logger's call never returned")
	}
	_, err := p.server.Recv(ctx, Match{Tag: 1}, nil)
	must(t, err)
	_, err = open(t, Config{}).Connect(ctx, p.server.Addr(), nil)
	must(t, err)
}

func TestASlowLoggerIsToldWhatItMissed(t *testing.T) {
	var q logQueue
	var got, dropped int64
	entered, proceed, told := make(chan struct{}), make(chan struct{}), make(chan struct{})
	stall := sync.OnceFunc(func() {
		close(entered)
		<-proceed
	})
	log := q.logger(slog.New(callback(func(r slog.Record) {
		if stall(); r.Level == slog.LevelInfo {
			got++
			return
		}
		for a := range r.Attrs {
			dropped = a.Value.Int64()
		}
		close(told)
	})))
	log.Info("first")
	<-entered
	for range maxLogQueue + 5 {
		log.Info("more")
	}
	close(proceed)
	select {
	case <-told:
	case <-testContext(t).Done():
	}
	if got != maxLogQueue+1 || dropped != 5 {
		t.Errorf("got %d records, and was told of %d more", got, dropped)
	}
}
