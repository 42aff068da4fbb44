package rdma

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

// access is an RMA under way. It passes through the lists remoteKey.waiting,
// conn.ready, conn.posted and conn.finished, and is always in one of them.
type access struct {
	op        *transport.RMA
	key       *remoteKey
	sent      int // bytes handed to the device
	transfers int // in flight

	list *accessList
	link container.Link[access]
}

var (
	accessPool   = sync.Pool{New: func() any { return new(access) }}
	transferPool = sync.Pool{New: func() any { return new(Transfer) }}
)

// size is the number of bytes that op touches at the peer.
func size(op *transport.RMA) int {
	if op.Verb.Needs() == region.Atomic {
		return region.WordSize
	}
	return len(op.Buf)
}

func (t *Transfer) size() int { return cmp.Or(len(t.Buf), region.WordSize) }

// weight is what t takes of the window.
func (t *Transfer) weight() int { return max(len(t.Buf), region.WordSize) }

// Post leaves to the engine's frames what the peer's device does not serve, and a
// short message, which is not worth a registration and the exchange of a key.
func (c *conn) Post(op *transport.RMA) bool {
	if c.offloaded&op.Verb.Needs() == 0 || op.Once && len(op.Buf) <= transport.MaxFrame {
		return false
	}
	a := accessPool.Get().(*access)
	a.op, c.e.accesses[op] = op, a
	op.Result, op.Err, op.InDoubt = 0, nil, false
	c.start(a)
	return true
}

func (c *conn) start(a *access) {
	op := a.op
	if c.state != open {
		c.stop(a, c.stoppedBy())
		return
	}
	k := c.keyFor(op.Ref)
	if k == nil {
		c.stop(a, errTooManyKeys)
		return
	}
	a.key = k
	k.users++
	k.once = k.once || op.Once
	if !k.granted {
		a.moveTo(&k.waiting)
		return
	}
	c.check(a)
	c.pump()
}

// check makes the checks that the device cannot.
func (c *conn) check(a *access) {
	op, k := a.op, a.key
	verdict := region.Check(k.length, k.rights, op.Offset, uint64(size(op)), op.Verb.Needs())
	switch {
	case k.recalled:
		c.stop(a, transport.VerdictError(region.BadKey))
	case verdict != region.OK || size(op) == 0:
		c.stop(a, transport.VerdictError(verdict))
	default:
		a.moveTo(&c.ready)
	}
}

// pump posts transfers while the window and the device have room. Accesses take
// turns, so that a short one does not wait for the whole of a long one.
func (c *conn) pump() {
	for a := c.ready.First(); a != nil && c.inFlight < c.e.limits.Window; a = c.ready.First() {
		if a.key.recalled {
			c.stop(a, transport.VerdictError(region.BadKey))
			continue
		}
		t := a.nextTransfer(c.e.limits.MaxTransfer)
		if ok, err := c.link.Post(t); err != nil || !ok {
			t.free()
			if err == nil {
				return
			}
			c.stop(a, err)
			continue
		}
		c.inFlight += t.weight()
		a.key.transfers++
		a.transfers++
		if a.sent += t.size(); a.sent < size(a.op) {
			a.moveTo(&c.ready)
		} else {
			a.moveTo(&c.posted)
		}
	}
}

func (l *linkEvents) Done(t *Transfer) {
	c, a := (*conn)(l), t.of
	c.inFlight -= t.weight()
	c.moved = c.e.now
	a.op.Result = t.Result
	if t.Err != nil && a.op.Err == nil {
		c.stop(a, t.Err)
	}
	t.free()
	a.key.transfers--
	if a.transfers--; a.transfers == 0 && a.list == &c.posted {
		c.finish(a)
	} else {
		c.returnIfDue(a.key)
	}
	c.pump()
	c.continueClosing()
}

// Cancel stops what has not been posted. A transfer cannot be taken back, so an
// access that is posted whole runs to its end.
func (c *conn) Cancel(op *transport.RMA) {
	if a := c.e.accesses[op]; a != nil && a.list != &c.posted && a.list != &c.finished {
		c.stop(a, context.Canceled)
	}
}

// stop posts no more of a, which ends with err once its transfers have.
func (c *conn) stop(a *access, err error) {
	a.op.Err, a.op.InDoubt = err, a.sent > 0
	if a.transfers > 0 {
		a.moveTo(&c.posted)
	} else {
		c.finish(a)
	}
}

func (c *conn) finish(a *access) {
	if a.op.Once {
		if c.limited = nil; errors.Is(a.op.Err, transport.ErrLimit) {
			c.limited = a.op.Err
		}
	}
	a.moveTo(&c.finished)
	c.schedule()
	if k := a.key; k != nil {
		k.users--
		c.returnIfDue(k)
	}
}

func (c *conn) stopAll(l *accessList, err error) {
	for l.First() != nil {
		c.stop(l.First(), err)
	}
}

// stopAccesses stops every access that has more to post.
func (c *conn) stopAccesses(err error) {
	for _, k := range c.keys {
		c.stopAll(&k.waiting, err)
	}
	c.stopAll(&c.ready, err)
}

// abandonAccesses ends every access, once the device has let go of the transfers.
func (c *conn) abandonAccesses(err error) {
	c.stopAccesses(err)
	for a := c.posted.First(); a != nil; a = c.posted.First() {
		a.transfers = 0
		c.stop(a, err)
	}
	c.keys, c.inFlight = nil, 0
}

// recycle frees a finished access and returns its operation.
func (e *endpoint) recycle(a *access) *transport.RMA {
	op := a.op
	a.link.Remove()
	delete(e.accesses, op)
	*a = access{}
	accessPool.Put(a)
	return op
}

// nextTransfer returns the next piece of a, which has at most limit bytes.
func (a *access) nextTransfer(limit int) *Transfer {
	t, op := transferPool.Get().(*Transfer), a.op
	t.of, t.Verb = a, op.Verb
	t.Addr, t.Key = a.key.Base+op.Offset+uint64(a.sent), a.key.Value
	if op.Verb.Needs() == region.Atomic {
		t.Operand, t.Expect = op.Operand, op.Expect
	} else {
		t.Buf = op.Buf[a.sent:min(len(op.Buf), a.sent+limit)]
	}
	return t
}

func (t *Transfer) free() {
	*t = Transfer{}
	transferPool.Put(t)
}

type accessList = container.List[access]

// moveTo takes a out of its list and appends it to l.
func (a *access) moveTo(l *accessList) {
	a.link.Remove()
	l.Push(&a.link, a)
	a.list = l
}
