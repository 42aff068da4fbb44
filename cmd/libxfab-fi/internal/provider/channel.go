//go:build provider

package provider

import (
	"context"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/directory"
	"github.com/xfab-io/xfab/fabric"
)

// A channel is a domain's use of a host. Its endpoints share one fabric.Queue, so
// that a poll costs the same however many connections there are.
type channel struct {
	domain    *Domain
	host      *host
	queue     *fabric.Queue
	directory *directory.Table
	users     int // endpoints
	reserved  int // places in the queue

	batch []fabric.Op // not yet posted, because of FI_MORE or to share packets
	ended [64]fabric.Completion

	// While threads sleep in fi_cq_sread, one goroutine waits on the queue for
	// them all. Nobody else polls then, so completions stay in order.
	sleepers int
	stopPump func() // nil unless that goroutine runs
}

// hasRoom reports whether the queue would take another operation. It has more
// than one endpoint's limits need, but connections share it.
func (c *channel) hasRoom() bool { return c.reserved+sendParts <= c.host.limits.MaxQueued }

// add puts a part of o in the batch.
func (c *channel) add(o *operation, part *fabric.Op) {
	part.ID = o.id
	o.parts++
	o.endpoint.posted++
	if c.batch = append(c.batch, *part); len(c.batch) == len(c.ended) {
		c.flush()
	}
}

func (c *channel) flush() {
	if len(c.batch) > 0 {
		c.queue.Post(c.batch...)
		c.batch = c.batch[:0]
	}
}

// progress polls once, and moves what has ended to the completion queues.
func (c *channel) progress() {
	c.flush()
	if c.stopPump == nil {
		n, _ := c.queue.Poll(c.ended[:]) // fails only once closed and empty
		c.complete(c.ended[:n])
	}
}

func (c *channel) complete(ended []fabric.Completion) {
	for i := range ended {
		c.domain.ops[ended[i].ID].complete(&ended[i])
	}
}

// addSleepers counts threads that start or stop sleeping on the channel.
func (c *channel) addSleepers(n int) {
	c.sleepers += n
	switch {
	case c.sleepers > 0 && c.stopPump == nil:
		ctx, stop := context.WithCancel(context.Background())
		c.stopPump = stop
		go c.pump(ctx)
	case c.sleepers == 0 && c.stopPump != nil:
		c.stopPump()
	}
}

func (c *channel) pump(ctx context.Context) {
	mu := &c.domain.mu
	for {
		n, err := c.queue.Wait(ctx, c.ended[:])
		mu.Lock()
		c.complete(c.ended[:n])
		if stopped := ctx.Err() != nil; stopped || err != nil {
			c.stopPump()
			if c.stopPump = nil; stopped {
				c.addSleepers(0) // a thread may have gone to sleep meanwhile
			}
			mu.Unlock()
			return
		}
		mu.Unlock()
	}
}

// Close takes the channel out of its domain. Its operations end with its host or their peers.
func (c *channel) Close() {
	c.flush()
	c.directory.Close()
	delete(c.domain.channels, c.host)
	if c.domain.dialer == c.host {
		c.domain.dialer = nil
	}
}
