//go:build provider

package provider

import (
	"context"
	"time"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/directory"
	"github.com/xfab-io/xfab/fabric"
)

// A channel is a domain's use of a host. Its endpoints share its queues, so
// that a poll costs the same however many connections there are.
type channel struct {
	domain    *Domain
	host      *host
	queues    []*queue // see queueFor
	directory *directory.Table
	users     int // endpoints
	reserved  int // places in the queue

	batch    []fabric.Op // not yet posted, because of FI_MORE or to share packets
	batchFor *queue
	sleepers int // threads that wait, and others who will not poll

	accesses int  // reads, writes and atomics in the queues
	attended bool // attend runs
}

type queue struct {
	*fabric.Queue
	pending int
	ended   [64]fabric.Completion
	// While threads sleep, one goroutine waits on the queue for them all. Nobody
	// else polls then, so completions stay in order.
	stopPump func() // nil unless that goroutine runs
}

// queueFor returns the queue that carries o. A failed write fails the messages
// behind it in its queue. Under the program's keys a write may fail only to be
// repeated (see retryStale), so there accesses have a second queue.
func (c *channel) queueFor(o *operation) *queue {
	if c.domain.ownKeys || !o.isAccess() {
		return c.queues[0]
	}
	if len(c.queues) == 1 {
		c.queues = append(c.queues, &queue{Queue: c.host.NewQueue()})
		c.addSleepers(0)
	}
	return c.queues[1]
}

// hasRoom reports whether the queue would take another operation. It has more
// than one endpoint's limits need, but connections share it.
func (c *channel) hasRoom() bool { return c.reserved+sendParts <= c.host.limits.MaxQueued }

// add puts a part of o in the batch.
func (c *channel) add(o *operation, part *fabric.Op) {
	q := c.queueFor(o)
	if q != c.batchFor {
		c.flush()
		c.batchFor = q
	}
	part.ID = o.id
	q.pending++
	o.parts++
	o.endpoint.posted++
	if o.isAccess() {
		c.accesses++
		mayRepeat := !c.domain.ownKeys || o.route.exclusive == o
		if mayRepeat && !c.attended && !c.domain.ManualProgress {
			c.attended = true
			go c.attend()
		}
	}
	if c.batch = append(c.batch, *part); len(c.batch) == len(q.ended) {
		c.flush()
	}
}

// attend polls now and then until no access is left, since only a poll repeats one or
// starts what waits for it. A pump would slow the program that does poll.
func (c *channel) attend() {
	for more := true; more; {
		time.Sleep(time.Millisecond)
		c.domain.mu.Lock()
		c.progress()
		more = c.accesses > 0
		c.attended = more
		c.domain.mu.Unlock()
	}
}

func (c *channel) flush() {
	if len(c.batch) > 0 {
		c.batchFor.Post(c.batch...)
		c.batch = c.batch[:0]
	}
}

// progress polls once, and moves what has ended to the completion queues.
func (c *channel) progress() {
	c.flush()
	for i, q := range c.queues {
		if q.stopPump == nil && (i == 0 || q.pending > 0) {
			n, _ := q.Poll(q.ended[:]) // fails only once closed and empty
			c.complete(q, n)
		}
	}
}

func (c *channel) complete(q *queue, n int) {
	q.pending -= n
	for i := range q.ended[:n] {
		c.domain.ops[q.ended[i].ID].complete(&q.ended[i])
	}
	c.flush() // what those have set off
}

// addSleepers counts threads that start or stop sleeping on the channel.
func (c *channel) addSleepers(n int) {
	c.sleepers += n
	for _, q := range c.queues {
		switch {
		case c.sleepers > 0 && q.stopPump == nil:
			ctx, stop := context.WithCancel(context.Background())
			q.stopPump = stop
			go c.pump(ctx, q)
		case c.sleepers == 0 && q.stopPump != nil:
			q.stopPump()
		}
	}
}

func (c *channel) pump(ctx context.Context, q *queue) {
	mu := &c.domain.mu
	for {
		n, err := q.Wait(ctx, q.ended[:])
		mu.Lock()
		c.complete(q, n)
		if stopped := ctx.Err() != nil; stopped || err != nil {
			q.stopPump()
			if q.stopPump = nil; stopped {
				c.addSleepers(0) // a thread may have gone to sleep meanwhile
			}
			mu.Unlock()
			return
		}
		mu.Unlock()
	}
}

// close takes the channel out of its domain. Its operations end with its host or their peers.
func (c *channel) close() {
	c.flush()
	c.directory.Close()
	delete(c.domain.channels, c.host)
	if c.domain.dialer == c.host {
		c.domain.dialer = nil
	}
}
