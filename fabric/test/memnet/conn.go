package memnet

import (
	"context"

	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

// maxInFlight bounds the bytes of messages that a connection has on their way.
const maxInFlight = 256 << 10

type eventKind uint8

const (
	dialed eventKind = iota
	connected
	message
	writable
	access
	completed
	hungUp
	ended
)

// event waits in the inbox of the device of its connection. One without a
// connection has been withdrawn.
type event struct {
	kind eventKind
	to   *conn
	data []byte
	op   *transport.RMA
	err  error
}

type conn struct {
	device   *Device
	other    *conn
	events   transport.Events
	inFlight int
	admitted bool
	refused  bool  // Send has returned false
	stopped  bool  // Ended is on its way
	why      error // what Ended says
	over     bool  // Ended has been raised
}

// raise queues ev for c and returns its number.
func (c *conn) raise(ev event) uint64 {
	d := c.device
	ev.to = c
	d.inbox = append(d.inbox, ev)
	if !d.unread.Load() {
		d.unread.Store(true)
		if d.config.Poller != nil {
			d.config.Poller.Wake()
		}
	}
	return d.base + uint64(len(d.inbox)-1)
}

// handle is called with the network's lock, and drops it while the owner runs.
func (c *conn) handle(ev *event) {
	switch {
	case c.over:
	case ev.kind == access:
		switch {
		case c.stopped:
			ev.op.Err = transport.ErrPeerClosed
		case !c.admitted && !lent(c.device.config.Regions.Find(&ev.op.Ref)):
			ev.op.Err = transport.VerdictError(region.BadKey)
		default:
			ev.op.Err = apply(c.device.config.Regions, ev.op)
		}
		c.other.raise(event{kind: completed, op: ev.op})
	case ev.kind == hungUp:
		c.stop(ev.err)
	case ev.kind == message:
		if !c.stopped {
			c.tell(ev)
		}
		c.other.delivered(ev.data)
	case ev.kind == ended && c.completionsLeft():
		c.raise(*ev)
	case ev.kind == ended:
		c.over = true
		delete(c.device.conns, c)
		c.tell(ev)
	case ev.kind == dialed:
		c.tell(ev)
		c.other.raise(event{kind: connected})
	case ev.kind == completed || !c.stopped:
		c.tell(ev)
	}
}

func (c *conn) completionsLeft() bool {
	for _, ev := range c.device.inbox[c.device.taken:] {
		if ev.to == c && ev.kind == completed {
			return true
		}
	}
	return false
}

func (c *conn) tell(ev *event) {
	c.device.net.mu.Unlock()
	defer c.device.net.mu.Lock()
	switch ev.kind {
	case dialed:
		c.events = c.device.config.Accept(c)
	case connected:
		c.events.Connected()
	case message:
		c.events.Received(ev.data)
	case writable:
		c.events.Writable()
	case completed:
		c.events.Completed(ev.op)
	case ended:
		c.events.Ended(c.why)
	}
}

func lent(r *region.Region) bool { return r != nil && r.Lent }

func apply(regions *region.Table, op *transport.RMA) error {
	n := uint64(len(op.Buf))
	if op.Verb.Needs() == region.Atomic {
		n = region.WordSize
	}
	mem, verdict := regions.Resolve(&op.Ref, op.Offset, n, op.Verb.Needs())
	if verdict != region.OK {
		return transport.VerdictError(verdict)
	}
	ours := false // whether it was op.Buf that faulted
	switch op.Verb {
	case transport.Write:
		verdict = region.Copy(mem, op.Buf)
		ours = verdict != region.OK && !region.Readable(op.Buf)
	case transport.Read:
		verdict = region.Copy(op.Buf, mem)
		ours = verdict != region.OK && region.Readable(mem)
	case transport.FetchAdd:
		op.Result, verdict = region.TryFetchAdd(mem, op.Operand)
	case transport.CompareSwap:
		op.Result, verdict = region.TryCompareSwap(mem, op.Expect, op.Operand)
	}
	if op.InDoubt = verdict != region.OK && len(op.Buf) > 0; ours {
		return transport.ErrBuffer
	}
	return transport.VerdictError(verdict)
}

func (c *conn) Admit() { c.admitted = true }

func (c *conn) Send(head, body []byte) bool {
	d := c.device
	d.net.mu.Lock()
	defer d.net.mu.Unlock()
	if c.inFlight >= maxInFlight {
		c.refused = true
		return false
	}
	var data []byte
	if n := len(d.spares); n > 0 {
		data, d.spares = d.spares[n-1], d.spares[:n-1]
	}
	data = append(append(data, head...), body...)
	c.inFlight += len(data)
	c.other.raise(event{kind: message, data: data})
	return true
}

func (c *conn) delivered(data []byte) {
	c.inFlight -= len(data)
	if d := c.device; len(d.spares) < maxSpares {
		d.spares = append(d.spares, data[:0])
	}
	if c.refused && c.inFlight < maxInFlight/2 {
		c.refused = false
		c.raise(event{kind: writable})
	}
}

func (c *conn) Post(op *transport.RMA) bool {
	c.device.net.mu.Lock()
	defer c.device.net.mu.Unlock()
	op.Err, op.InDoubt = nil, false
	if c.stopped {
		c.fail(op)
	} else {
		op.Scratch = c.other.raise(event{kind: access, op: op})
	}
	return true
}

func (c *conn) fail(op *transport.RMA) {
	if op.Err = c.why; op.Err == nil {
		op.Err = transport.ErrClosed
	}
	c.raise(event{kind: completed, op: op})
}

func (c *conn) Cancel(op *transport.RMA) {
	c.device.net.mu.Lock()
	defer c.device.net.mu.Unlock()
	d := c.other.device
	i := op.Scratch - d.base
	if i >= uint64(d.taken) && i < uint64(len(d.inbox)) && d.inbox[i].kind == access && d.inbox[i].op == op {
		d.inbox[i] = event{}
		op.Err = context.Canceled
		c.raise(event{kind: completed, op: op})
	}
}

func (c *conn) Close() { c.lockAndHangUp(transport.ErrPeerClosed) }

func (c *conn) Abort() {
	c.lockAndHangUp(transport.Faultf(transport.ErrPeerLost, "the peer cut the connection"))
}

func (c *conn) lockAndHangUp(why error) {
	c.device.net.mu.Lock()
	defer c.device.net.mu.Unlock()
	c.hangUp(why)
}

func (c *conn) hangUp(why error) {
	if !c.stopped {
		c.stop(nil)
		c.other.raise(event{kind: hungUp, err: why})
	}
}

// stop takes back the accesses that the other end has not served, and queues Ended.
func (c *conn) stop(why error) {
	if c.stopped {
		return
	}
	c.stopped, c.why = true, why
	d := c.other.device
	for i := d.taken; i < len(d.inbox); i++ {
		if ev := d.inbox[i]; ev.kind == access && ev.to == c.other {
			d.inbox[i] = event{}
			c.fail(ev.op)
		}
	}
	c.raise(event{kind: ended})
}

func (c *conn) Info() transport.ConnInfo {
	name := c.device.config.Name
	return transport.ConnInfo{Remote: c.other.device.addr, Send: name, Receive: name, Bulk: name}
}
