//go:build provider

package provider

import (
	"errors"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/fi"
	"github.com/xfab-io/xfab/fabric"
)

// An operation lives from its call until the program has read its completion.
type operation struct {
	id    uint64 // its index in domain.ops, and its fabric.Op's ID
	spare []byte // holds injected data
	operationState
}

type operationState struct {
	endpoint *Endpoint // nil while idle
	route    *route    // nil for a receive from any sender
	op       fabric.Op
	multi    *multiRecv // of a buffer for many messages, and of each of those

	addr, key uint64 // libfabric's names for the remote memory
	atomic    Atomic
	result    []byte // where an atomic's old value goes
	report    bool   // success gives a completion
	confirm   bool   // a flush follows, so that it completes when the peer has it
	discard   bool   // a receive that drops its message
	canceled  bool   // perhaps too late for the part in the queue, but not for its repeat
	retried   bool
	ended     bool
	parts     int // how many fabric.Ops of it are in the queue

	entry    fi.CQEntry
	from     *fabric.Peer
	overflow int // bytes that did not fit
	err      error
	next     *operation // in a completion queue
}

func (e *Endpoint) newOperation(req *Request, r *route) *operation {
	d := e.domain
	var o *operation
	if last := len(d.idle) - 1; last >= 0 {
		o, d.idle = d.idle[last], d.idle[:last]
	} else {
		o = &operation{id: uint64(len(d.ops))}
		d.ops = append(d.ops, o)
	}
	o.endpoint, o.route, o.report = e, r, req.Flags&fi.Completion != 0
	o.entry.Context, o.entry.Flags = req.Context, req.What
	if o.count(+1); !o.inbound() && !o.report {
		e.unreported++
	}
	return o
}

// sendParts is the most fabric.Ops that one operation needs: a send and a flush.
const sendParts = 2

// count charges the operation to the limits, or with -1 refunds it.
func (o *operation) count(n int) {
	switch e := o.endpoint; {
	case o.isNotice():
		e.channel.reserved += n
	case o.inbound():
		e.channel.reserved += n
		e.receiving += n
	default:
		e.channel.reserved += n * sendParts
		e.sending += n
	}
}

func (o *operation) inbound() bool  { return o.entry.Flags&(fi.Recv|fi.RemoteWrite) != 0 }
func (o *operation) isNotice() bool { return o.entry.Flags&fi.RemoteWrite != 0 }
func (o *operation) isAtomic() bool { return o.entry.Flags&fi.Atomic != 0 }
func (o *operation) needsKey() bool { return o.op.Kind != fabric.OpSend }
func (o *operation) isAccess() bool { return !o.inbound() && o.needsKey() }

// complete takes the completion of one of the operation's parts.
func (o *operation) complete(c *fabric.Completion) {
	if o.endpoint.posted--; o.isAccess() {
		o.endpoint.channel.accesses--
	}
	if o.err == nil {
		o.err = c.Err
	}
	if o.parts--; o.parts > 0 {
		return
	}
	switch {
	case c.Kind == fabric.OpClaim:
		if o.err == nil {
			o.multi.place(&c.Message)
			return
		}
	case c.Kind == fabric.OpRecv:
		o.received(&c.Message)
	case o.err != nil && !o.needsKey() && refusedAccess(o.err):
		o.err = errAfterFailedWrite
	case o.err != nil:
		if o.needsKey() && o.retryStale() {
			return
		}
	case o.isAtomic():
		if o.continueAtomic(c.Value) {
			return
		}
	}
	r, err := o.route, o.err
	exclusive := r != nil && r.exclusive == o
	if o.finish(); exclusive {
		r.endExclusive(err)
	}
}

func (o *operation) received(m *fabric.Message) {
	truncated := o.err != nil && errors.Is(o.err, fabric.ErrTruncated)
	if o.err != nil && !truncated {
		return
	}
	o.describe(m)
	switch {
	case o.isNotice():
		o.entry.Len = uintptr(m.Tag & noticeSize)
	case o.discard:
		o.err = nil
	case truncated:
		o.entry.Len, o.overflow = uintptr(len(o.op.Buf)), m.Len-len(o.op.Buf)
	}
}

func (o *operation) describe(m *fabric.Message) {
	o.from, o.entry.Len, o.entry.Buf = m.From, uintptr(m.Len), uintptr(fi.AddressOf(o.op.Buf))
	if o.entry.Flags&fi.Tagged != 0 {
		o.entry.Tag = m.Tag & tagMask
	}
	if m.Tag&tagHasData != 0 {
		o.entry.Flags |= fi.RemoteCQData
		o.entry.Data = m.Data
	}
}

func (o *operation) fail(err error) {
	o.err = err
	o.finish()
}

// inBuffer reports whether o is one message of a multi-receive buffer.
func (o *operation) inBuffer() bool { return o.multi != nil && o.multi.posted != o }

func (o *operation) finish() {
	if o.inBuffer() {
		o.multi.finish(o)
	} else {
		o.deliver()
	}
}

// deliver counts the operation, and queues its completion if it is to have one.
func (o *operation) deliver() {
	e, cq := o.endpoint, o.endpoint.rx
	o.ended = true
	if !o.inbound() {
		if cq = e.tx; !o.report {
			e.unreported--
		}
	}
	if o.op.Kind != 0 && !o.isNotice() && !e.closed { // a peek has no kind
		if c := *e.counters.of(o.entry.Flags); c != nil {
			c.add(o.err != nil, 1)
		}
	}
	if e.closed || o.err == nil && !o.report || o.err != nil && o.isNotice() {
		o.free()
		return
	}
	cq.push(o)
}

// consumed is called once the program has read the completion.
func (o *operation) consumed() {
	if e := o.endpoint; o.isNotice() && !e.closed {
		o.ended = false
		e.channel.add(o, &o.op)
		e.channel.flush()
		return
	}
	o.free()
}

func (o *operation) free() {
	d, buffer, inBuffer := o.endpoint.domain, o.multi, o.inBuffer()
	o.count(-1)
	o.operationState = operationState{}
	if d.idle = append(d.idle, o); inBuffer {
		buffer.freed()
	}
}
