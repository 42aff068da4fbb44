package rdma

import (
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// This file is the owner's side of the key trade.

// maxDenyText bounds the device's words in a Deny.
const maxDenyText = 512

// holders is who has the device's key of one region.
type holders struct {
	conns  map[*conn]struct{}
	closed bool // Deregister waits for them
}

func (e *endpoint) Register(r *region.Region) error {
	if len(r.Bytes) > 0 {
		if err := e.Device.Register(r); err != nil {
			return err
		}
	}
	e.holders[r] = &holders{}
	return nil
}

func (e *endpoint) Deregister(r *region.Region) bool {
	h := e.holders[r]
	if h == nil {
		return true
	}
	if len(h.conns) == 0 {
		e.unpin(r)
		return true
	}
	h.closed = true
	by := e.deadlineFrom(e.clock())
	for c := range h.conns {
		c.recalled[r.Ref] = by
		c.control(&frame{kind: kindRecall, ref: r.Ref})
	}
	return false
}

func (e *endpoint) unpin(r *region.Region) {
	delete(e.holders, r)
	if len(r.Bytes) > 0 {
		e.Device.Deregister(r)
	}
}

func (c *conn) Admit() { c.admitted = true }

// lend answers a peer that shows a token.
func (c *conn) lend(ref region.Ref) {
	var r *region.Region
	if c.admitted {
		r = c.e.cfg.Regions.Find(&ref)
	}
	h := c.e.holders[r]
	switch {
	case c.state != open: // the goodbye fails the peer's accesses
		return
	case c.lent[ref] != nil:
		c.violated("a request for a key that it holds")
		return
	case h == nil:
		c.control(&frame{kind: kindDeny, ref: ref})
		return
	}
	grant := frame{kind: kindGrant, ref: ref, length: uint64(len(r.Bytes)), rights: r.Access}
	if len(r.Bytes) > 0 {
		var err error
		if grant.key, err = c.link.Grant(r); err != nil {
			text := err.Error()
			c.control(&frame{kind: kindDeny, ref: ref, body: []byte(text[:min(len(text), maxDenyText)])})
			return
		}
	}
	if c.lent == nil {
		c.lent, c.recalled = map[region.Ref]*region.Region{}, map[region.Ref]mono.Time{}
	}
	if h.conns == nil {
		h.conns = map[*conn]struct{}{}
	}
	c.lent[ref], h.conns[c] = r, struct{}{}
	c.control(&grant)
}

// takeBack ends a loan, because the key was returned or the link was cut.
func (c *conn) takeBack(ref region.Ref) {
	r := c.lent[ref]
	if r == nil {
		c.violated("back a key that it does not hold")
		return
	}
	delete(c.lent, ref)
	delete(c.recalled, ref)
	if len(r.Bytes) > 0 {
		c.link.Revoke(r)
	}
	h := c.e.holders[r]
	delete(h.conns, c)
	if h.closed && len(h.conns) == 0 {
		c.e.unpin(r)
		c.e.released = append(c.e.released, r)
	}
}
