// Package self is the transport that leads from an endpoint to itself, through memory.
package self

import (
	"net/netip"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// maxQueued bounds the bytes that a connection has on their way, and so what one
// Poll copies for it under the endpoint's lock.
const maxQueued = 256 << 10

// Transport implements transport.Transport. The zero Transport is ready for use.
type Transport struct{ active container.Queue[*conn] }

// conn is a transport.DataConn whose other end is itself.
type conn struct {
	t      *Transport
	addr   netip.AddrPort
	events transport.Events
	parts  container.Queue[part]
	queued int
	// active is set while it is in line for Poll, and refused while Writable is owed.
	active, refused, closed bool
}

// part is some bytes of the stream: a copy in buffer, or the memory of owner
// unless that has been revoked for cause.
type part struct {
	data   []byte
	buffer *container.Buffer
	owner  any
	cause  region.Verdict
}

// Dial returns a connection that is usable at once, and raises no Connected.
func (t *Transport) Dial(own netip.AddrPort, ev transport.Events) (transport.Conn, error) {
	return &conn{t: t, addr: own, events: ev}, nil
}

func (c *conn) Send(head, body []byte) bool {
	if c.refused = c.refused || c.queued >= maxQueued; c.refused {
		return false
	}
	b := container.NewBuffer(len(head) + len(body))
	c.push(part{data: append(append(b.Bytes, head...), body...), buffer: b})
	return true
}

func (c *conn) SendData(head, data []byte, owner any, _ int) bool {
	if !c.Send(head, nil) {
		return false
	}
	c.push(part{data: data, owner: owner})
	return true
}

func (c *conn) push(p part) {
	c.parts.Push(p)
	c.queued += len(p.data)
	c.activate()
}

func (c *conn) activate() {
	if !c.active {
		c.active = true
		c.t.active.Push(c)
	}
}

func (c *conn) Revoke(owner any, cause region.Verdict) {
	for i := range c.parts.Len() {
		if p := c.parts.At(i); p.owner == owner {
			p.cause = cause
		}
	}
}

// Poll also delivers the answers to what it delivers, as far as maxQueued goes.
func (t *Transport) Poll() (busy bool, _ mono.Time) {
	for range t.active.Len() {
		busy = true
		t.active.Pop().deliver()
	}
	return busy, 0
}

func (c *conn) deliver() {
	for left := maxQueued; left > 0 && c.parts.Len() > 0; {
		p := c.parts.Pop()
		c.queued, left = c.queued-len(p.data), left-len(p.data)
		switch {
		case c.closed:
		case p.cause != region.OK:
			c.events.Skipped(len(p.data), p.cause)
		default:
			c.events.Received(p.data)
		}
		if p.buffer != nil {
			p.buffer.Free()
		}
	}
	if c.closed {
		c.events.Ended(nil) // It stays marked active, and so never comes here again.
		return
	}
	if c.active = false; c.refused {
		c.refused = false
		c.events.Writable()
	}
	if c.parts.Len() > 0 {
		c.activate()
	}
}

// Close has nobody to deliver to: this end takes nothing more.
func (c *conn) Close() {
	c.closed = true
	c.activate()
}

func (c *conn) Abort() { c.Close() }
func (c *conn) Admit() {}

func (c *conn) Info() transport.ConnInfo {
	return transport.ConnInfo{Remote: c.addr, Send: "self", Receive: "self", Bulk: "self"}
}

func (t *Transport) Due() mono.Time {
	if t.active.Len() > 0 {
		return 0
	}
	return mono.Never
}

func (t *Transport) Arm() mono.Time       { return t.Due() }
func (t *Transport) Flush()               {}
func (t *Transport) Addr() netip.AddrPort { return netip.AddrPort{} }
func (t *Transport) Info() transport.Info { return transport.Info{} }
func (t *Transport) Close() error         { return nil }
