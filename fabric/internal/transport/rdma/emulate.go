package rdma

import (
	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

// An emulated transfer is a Request frame and its Reply, which come in order.
// The owner's process checks the grant and touches the memory in one step, so
// nothing is under way when a grant ends, and a memory fault fails one transfer.

const (
	// maxEmulated is the longest emulated transfer.
	maxEmulated = 16 << 10
	_           = uint(MaxFrame - 1 - requestSize - maxEmulated)
	// maxRequests bounds those that await their reply on one link.
	maxRequests = 256
)

// emulation is a connection's emulated transfers.
type emulation struct {
	requests container.Queue[*Transfer] // ours
	replies  container.Queue[reply]     // wait for room
}

// reply is an answer that has yet to be sent.
type reply struct {
	verdict region.Verdict
	result  uint64
	// source is what a read returns. The peer keeps the key until it has the reply.
	source []byte
	grant  *grant
}

// request is Link.Post for an emulated transfer.
func (c *conn) request(t *Transfer) (bool, error) {
	if c.requests.Len() >= maxRequests {
		return false, nil
	}
	f := frame{kind: kindRequest, verb: t.Verb, ref: t.of.op.Ref, offset: t.Addr - t.of.key.Base, operand: t.Operand, expect: t.Expect}
	switch t.Verb {
	case transport.Write:
		f.body = t.Buf
	case transport.Read:
		f.operand = uint64(len(t.Buf))
	}
	if c.encode(&f) != region.OK {
		return false, transport.ErrBuffer
	}
	if !c.link.Send(c.e.scratch, nil) {
		return false, nil
	}
	c.requests.Push(t)
	return true, nil
}

// encode puts f, whose body is the program's memory, in the endpoint's scratch.
func (c *conn) encode(f *frame) region.Verdict {
	return region.Guard(func() { c.e.scratch = f.append(c.e.scratch[:0]) })
}

func (c *conn) onRequest(f *frame) {
	g, size := c.held(f.ref), uint64(region.WordSize)
	switch f.verb {
	case transport.Write:
		size = uint64(len(f.body))
	case transport.Read:
		size = f.operand
	}
	if g == nil || f.verb < transport.Write || f.verb > transport.CompareSwap || size > maxEmulated || c.replies.Len() >= maxRequests ||
		region.Check(uint64(len(g.region.Bytes)), g.region.Access, f.offset, size, f.verb.Needs()) != region.OK {
		c.violated("an access that it was not granted")
		return
	}
	r, mem := reply{grant: g}, g.region.Bytes[f.offset:][:size]
	switch f.verb {
	case transport.Write:
		r.verdict = region.Copy(mem, f.body)
	case transport.Read:
		r.source = mem
	case transport.FetchAdd:
		r.result, r.verdict = region.TryFetchAdd(mem, f.operand)
	case transport.CompareSwap:
		r.result, r.verdict = region.TryCompareSwap(mem, f.expect, f.operand)
	}
	if c.replies.Push(r); c.replies.Len() == 1 {
		c.sendReplies()
	}
}

func (c *conn) sendReplies() {
	for c.replies.Len() > 0 {
		r := c.replies.At(0)
		f := frame{kind: kindReply, verdict: r.verdict, operand: r.result, body: r.source}
		if c.held(r.grant.region.Ref) != r.grant {
			c.violated("back a key that it still used")
			return
		}
		if verdict := c.encode(&f); verdict != region.OK {
			c.encode(&frame{kind: kindReply, verdict: verdict})
		}
		if !c.link.Send(c.e.scratch, nil) {
			return
		}
		c.replies.Drop()
	}
}

func (c *conn) onReply(f *frame) {
	if c.requests.Len() == 0 {
		c.violated("a reply to no request")
		return
	}
	t := c.requests.Pop()
	t.Result, t.Err = f.operand, transport.VerdictError(f.verdict)
	if t.Verb == transport.Read && t.Err == nil {
		if len(f.body) != len(t.Buf) {
			c.violated("a reply of the wrong length")
			return
		}
		t.Fill(f.body)
	}
	(*linkEvents)(c).Done(t)
}
