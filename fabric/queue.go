package fabric

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

const maxQueued = 1 << 16

var (
	errQueueClosed    = transport.Faultf(ErrClosed, "the queue is closed")
	errQueueCancelled = fmt.Errorf("%w: %w", context.Canceled, errQueueClosed)
	errQueueFull      = transport.Faultf(ErrLimit, "the limit of %d operations in one queue is reached", maxQueued).
				Try("take completions before posting more")
	errNoRoom = transport.Faultf(ErrInvalid, "there is no room for a completion").Try("pass a slice whose length is not 0")
)

// Queue runs operations without blocking and collects their completions, in the
// order in which they end. A nil or zero Queue acts as a closed one that takes nothing.
type Queue struct {
	endpoint *Endpoint
	sequence uint64

	// The driver's lock covers the rest.
	closed  bool
	pending int
	all     []*posted                // those that are pending, and those in spare
	byID    *container.Index[posted] // kept from the first Cancel on
	done    completions
	waiters container.List[waiter]
	spare   *posted // those that have ended, until the queue is closed
}

// posted is an Op that has not ended.
type posted struct {
	id        uint64
	queue     *Queue
	nextSpare *posted
	op        engine.Op
	idLink    container.Link[posted]
}

// NewQueue returns an empty Queue for operations on this endpoint and its peers.
func (e *Endpoint) NewQueue() *Queue {
	if !e.valid() {
		return &Queue{}
	}
	e.driver.lock()
	defer e.driver.unlock()
	return &Queue{endpoint: e, sequence: e.service.NewSequence()}
}

func (q *Queue) valid() bool { return q != nil && q.endpoint != nil }

// Post starts the operations in order, and never blocks. One batch shares packets
// and system calls. Each Op gives exactly one Completion, which holds any error.
//
// A message, or a write or atomic with Fence, fails unsent, with the write's kind of
// error, if a write or atomic posted before it on this queue to the same peer fails,
// unless that one's Completion had been taken by the time of the later Post.
//
// Beyond Limits.MaxQueued, operations complete with ErrLimit. A queue remembers any
// number of those whose IDs rise by a constant step, and at least MaxQueued others.
// Past that it refuses all, until Wait or Poll has returned ErrLimit with the number
// that have no Completion.
func (q *Queue) Post(ops ...Op) {
	if !q.valid() {
		return
	}
	d := q.endpoint.driver
	d.enter()
	for i := range ops {
		q.post(&ops[i])
	}
	d.unpolled += len(ops)
	if q.done.len() > 0 {
		q.wakeAll()
	}
	d.leave()
}

func (q *Queue) post(op *Op) {
	target, tag := op.Peer, op.Tag
	receives := op.Kind == OpRecv || op.Kind == OpClaim
	if receives {
		target, tag = op.Match.From, op.Match.Tag
	}
	peer, err := q.endpoint.own(target)
	switch {
	case q.closed:
		err = errQueueClosed
	case q.pending+q.done.len() >= maxQueued || q.done.overrun > 0:
		err = errQueueFull
	case len(q.done.failed) > 0 && peer != nil && engine.Kind(op.Kind).Announces(op.Fence):
		err = q.done.afterFailedWrite(peer)
	}
	if err != nil {
		if q.done.refuse(op, target, err); engine.Kind(op.Kind).Writes() && q.done.overrun == 0 {
			q.done.noteFailedWrite(peer, err)
		}
		return
	}
	// A fence holds nothing back when no access is pending, which TrySend requires.
	if op.Kind == OpSend && !op.Sync && op.Pieces == nil && peer != nil && peer.TrySend(tag, op.Data, op.Buf) {
		c := q.done.ended.Extend()
		c.ID, c.Kind = op.ID, OpSend
		return
	}
	p := q.spare
	if p == nil {
		p = &posted{queue: q}
		p.op.Done, p.op.Sequence, q.all = p.complete, q.sequence, append(q.all, p)
	}
	p.id, p.nextSpare, q.spare = op.ID, nil, p.nextSpare
	r := &p.op.Request
	r.Kind, r.Fence, r.Sync, r.Peer, r.Tag, r.Buf = engine.Kind(op.Kind), op.Fence, op.Sync, peer, tag, op.Buf
	r.Unordered = op.Unordered && op.Kind == OpSend && !op.Fence
	if receives {
		r.Ignore, r.Claim = op.Match.Ignore, op.Match.claim
	} else {
		r.Key = region.Key(op.Key)
		r.Data, r.Msg, r.Offset, r.Operand, r.Expect = op.Data, op.Msg, op.Offset, op.Operand, op.Expect
	}
	if op.Pieces != nil {
		p.op.SetPieces(len(op.Pieces), func(i int) region.Piece { return op.Pieces[i].inner() })
	}
	if q.pending++; q.byID != nil {
		q.index(p)
	}
	q.endpoint.service.Post(&p.op)
}

func (q *Queue) index(p *posted) { q.byID.At(container.Key{Value: p.id}).Push(&p.idLink, p) }

func (p *posted) complete(op *engine.Op) {
	q, e := p.queue, p.queue.endpoint
	c := q.done.ended.Extend()
	c.ID, c.Kind, c.Value = p.id, OpKind(op.Kind), op.Value
	if op.Message.From != nil {
		e.describe(&c.Message, &op.Message)
	}
	if op.Err != nil {
		c.Err = q.failure(op)
	}
	if q.pending--; q.byID != nil {
		p.idLink.Remove()
	}
	op.Forget()
	if p.nextSpare, q.spare = q.spare, p; q.waiters.Len() > 0 {
		q.wakeAll()
	}
}

func (q *Queue) failure(op *engine.Op) error {
	if op.WriteFailed() {
		q.done.noteFailedWrite(op.Peer, op.Err)
	}
	return opError(op.Kind, q.endpoint.peer(cmp.Or(op.Message.From, op.Peer)), op.Err, op.InDoubt)
}

func (q *Queue) wakeAll() {
	for w := q.waiters.First(); w != nil; w = q.waiters.First() {
		w.queueLink.Remove()
		w.wake()
	}
}

// take moves completions to into. It fails if none is there and none can come.
func (q *Queue) take(into []Completion) (int, error) {
	switch {
	case q.done.len()+q.pending > 0 || q.done.overrun > 0:
	case q.closed:
		q.done.ended.Trim()
		return 0, errQueueClosed
	default:
		return 0, q.endpoint.service.Err()
	}
	return q.done.take(into)
}

// Wait waits for at least one completion, fills into with as many as are ready,
// and returns their number. The end of ctx ends the wait and not the operations.
// Once the queue or its endpoint is closed and every completion has been taken,
// it returns ErrClosed.
func (q *Queue) Wait(ctx context.Context, into []Completion) (int, error) {
	var err error
	switch {
	case !q.valid():
		err = errQueueClosed
	case ctx == nil:
		err = errNilContext
	case len(into) == 0:
		err = errNoRoom
	default:
		var n int
		q.endpoint.driver.enter()
		for n == 0 && err == nil {
			if n, err = q.take(into); n == 0 && err == nil {
				err = q.awaitChange(ctx)
			}
		}
		q.endpoint.driver.leave()
		if err == nil {
			return n, nil
		}
	}
	return 0, &OpError{Op: "wait", Err: err}
}

// awaitChange waits until an operation ends, or the queue or its endpoint closes.
func (q *Queue) awaitChange(ctx context.Context) error {
	e := q.endpoint
	w := e.driver.newWaiter()
	q.waiters.Push(&w.queueLink, w)
	e.waiting.Push(&w.endpointLink, w)
	err := e.driver.wait(ctx, w)
	if err != nil {
		err = q.explain(err)
	}
	w.queueLink.Remove()
	w.endpointLink.Remove()
	w.free()
	return err
}

// explain adds to the error of a wait if a send is held up by unreceived messages.
func (q *Queue) explain(cause error) error {
	for _, p := range q.all {
		if p.op.HeldUp() {
			return waitedFor(cause, p.op.Waiting())
		}
	}
	return cause
}

// Poll is Wait without the waiting: it may return 0.
func (q *Queue) Poll(into []Completion) (int, error) {
	n, err := 0, error(errQueueClosed)
	if q.valid() {
		d := q.endpoint.driver
		d.lock()
		if q.done.len() == 0 {
			d.pollOnce()
		}
		n, err = q.take(into)
		d.leaveEmpty(n == 0)
	}
	if err != nil {
		return 0, &OpError{Op: "poll", Err: err}
	}
	return n, nil
}

// Cancel asks every pending operation with this ID to end early, and reports
// whether there was one. Each still gives its Completion: with context.Canceled,
// or with its own outcome if it was too late.
func (q *Queue) Cancel(id uint64) bool {
	if !q.valid() {
		return false
	}
	d := q.endpoint.driver
	d.enter()
	defer d.leave()
	if q.byID == nil {
		q.byID = new(container.Index[posted])
		for _, p := range q.oldestFirst() {
			q.index(p)
		}
	}
	var ops []*posted
	for p := q.byID.First(container.Key{Value: id}); p != nil; p = p.idLink.Next() {
		ops = append(ops, p)
	}
	q.cancel(ops, context.Canceled)
	return len(ops) > 0
}

// Close cancels the pending operations and returns once they have ended, so that
// their buffers are free. Their completions can still be taken.
func (q *Queue) Close() error {
	if !q.valid() {
		return nil
	}
	d := q.endpoint.driver
	d.enter()
	defer d.leave()
	q.closed = true
	q.cancel(q.oldestFirst(), errQueueCancelled)
	q.wakeAll()
	for q.pending > 0 {
		_ = q.awaitChange(context.Background()) // fails only when its context ends
	}
	q.spare, q.all = nil, nil
	return nil
}

// oldestFirst returns the pending operations.
func (q *Queue) oldestFirst() []*posted {
	ops := slices.DeleteFunc(slices.Clone(q.all), func(p *posted) bool { return !p.op.Pending() })
	slices.SortFunc(ops, func(a, b *posted) int { return cmp.Compare(a.op.Order(), b.op.Order()) })
	return ops
}

// cancel ends ops newest first, so that none sets off a later one by getting out
// of its way.
func (q *Queue) cancel(ops []*posted, why error) {
	for _, p := range slices.Backward(ops) {
		cause := why
		if p.op.HeldUp() {
			cause = waitedFor(why, p.op.Waiting())
		}
		q.endpoint.driver.engine.Cancel(&p.op, cause)
	}
}
