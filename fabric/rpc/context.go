package rpc

import (
	"context"
	"sync"
	"time"

	"github.com/xfab-io/xfab/fabric"
)

// callContext is a handler's context. A real one costs as much as the rest of a
// call, so it is made only for a handler that looks.
type callContext struct {
	server   *Server
	from     *fabric.Peer
	deadline time.Duration // by now, or 0

	mu     sync.Mutex
	ended  bool
	real   context.Context
	cancel context.CancelFunc
}

func newCallContext(s *Server, from *fabric.Peer, start, timeout time.Duration) *callContext {
	const century = 100 * 365 * 24 * time.Hour // more could overflow
	c := &callContext{server: s, from: from}
	if timeout > 0 {
		c.deadline = start + min(timeout, century)
	}
	return c
}

func (c *callContext) Deadline() (time.Time, bool) { return c.get().Deadline() }
func (c *callContext) Done() <-chan struct{}       { return c.get().Done() }
func (c *callContext) Err() error                  { return c.get().Err() }
func (c *callContext) Value(key any) any           { return c.get().Value(key) }

func (c *callContext) get() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.real != nil {
		return c.real
	}
	parent := c.server.running
	client, connected := c.server.clients.Load(c.from)
	if connected {
		parent = client.(context.Context)
	}
	if c.deadline == 0 {
		c.real, c.cancel = context.WithCancel(parent)
	} else {
		c.real, c.cancel = context.WithTimeout(parent, c.deadline-now())
	}
	if c.ended || !connected {
		c.cancel()
	}
	return c.real
}

func (c *callContext) end() {
	c.mu.Lock()
	if c.ended = true; c.cancel != nil {
		c.cancel()
	}
	c.mu.Unlock()
}
