package rdma

import (
	"github.com/xfab-io/xfab/internal/mono"
	"github.com/xfab-io/xfab/internal/region"
)

// This file is the owner's side of the key exchange.

// maxDenyText bounds the device's words in a Deny.
const maxDenyText = 512

// holders is who has the device's key of one region.
type holders struct {
	grants map[*grant]struct{} // until the device has revoked them
	closed bool                // Deregister waits for them
}

// grant is one peer's access to one region.
type grant struct {
	conn   *conn
	region *region.Region
	sent   bool // the peer has been given the key
	Grant
}

// Register pins nothing. What its caller has not is pinned when a peer asks for it.
func (e *endpoint) Register(r *region.Region) error {
	if r.Device != nil {
		e.Attach(r)
	}
	e.holders[r] = &holders{}
	return nil
}

func (e *endpoint) Deregister(r *region.Region) bool {
	h := e.holders[r]
	if h == nil {
		return true
	}
	if len(h.grants) == 0 {
		return e.release(r)
	}
	h.closed = true
	by := e.clock().Add(e.cfg.PeerTimeout)
	for g := range h.grants {
		if c := g.conn; g.sent && c.grants[r.Ref] == g {
			c.recalled[r.Ref] = by
			c.control(&frame{kind: kindRecall, ref: r.Ref})
		}
	}
	return false
}

// release frees a region that no peer holds. If it returns false, Released follows.
func (e *endpoint) release(r *region.Region) bool {
	delete(e.holders, r)
	if r.Device == nil {
		return true
	}
	e.Detach(r)
	pinned := r.Device
	r.Device = nil
	e.worker.Do(func() { e.Unpin(pinned) }, func() { e.released = append(e.released, r) })
	return false
}

func (c *conn) Admit() { c.admitted = true }

// onAsk answers a peer that shows a token.
func (c *conn) onAsk(ref region.Ref) {
	r := c.e.cfg.Regions.Find(&ref)
	if r != nil && !c.admitted && !r.Lent {
		r = nil
	}
	h := c.e.holders[r]
	switch {
	case c.state != open: // the close handshake fails the peer's accesses
		return
	case c.grants[ref] != nil:
		c.violated("a request for a key that it holds")
		return
	case h == nil:
		c.control(&frame{kind: kindDeny, ref: ref})
		return
	}
	if c.grants == nil {
		c.grants, c.recalled = map[region.Ref]*grant{}, map[region.Ref]mono.Time{}
	}
	if h.grants == nil {
		h.grants = map[*grant]struct{}{}
	}
	g := &grant{conn: c, region: r}
	c.grants[ref], h.grants[g] = g, struct{}{}
	c.holding++
	if len(r.Bytes) == 0 || r.Access&c.e.limits.Offloaded == 0 {
		g.send(Grant{}, nil) // the peer's own check will refuse every access
	} else {
		c.link.Grant(r, g.send)
	}
}

// send answers an Ask, once the device has opened the region or failed to.
func (g *grant) send(opened Grant, err error) {
	c, r := g.conn, g.region
	g.Grant = opened
	if err == nil && c.state != ended && !c.e.holders[r].closed {
		g.sent = true
		c.control(&frame{kind: kindGrant, ref: r.Ref, length: uint64(len(r.Bytes)), key: g.Key, rights: r.Access})
		return
	}
	deny := frame{kind: kindDeny, ref: r.Ref}
	if err != nil {
		text := err.Error()
		deny.body = []byte(text[:min(len(text), maxDenyText)])
	}
	c.control(&deny)
	c.revoke(g)
}

func (c *conn) onReturn(ref region.Ref) {
	if g := c.grants[ref]; g != nil && g.sent {
		c.revoke(g)
	} else {
		c.violated("back a key that it does not hold")
	}
}

// revoke ends a grant, because the key was returned or denied, or the link was cut.
func (c *conn) revoke(g *grant) {
	delete(c.grants, g.region.Ref)
	delete(c.recalled, g.region.Ref)
	if g.Revoke == nil {
		c.revoked(g)
	} else {
		c.e.worker.Do(g.Revoke, func() { c.revoked(g) })
	}
}

func (c *conn) revoked(g *grant) {
	e, r := c.e, g.region
	h := e.holders[r]
	delete(h.grants, g)
	if h.closed && len(h.grants) == 0 && e.release(r) {
		e.released = append(e.released, r)
	}
	if c.holding--; c.state == ended {
		c.schedule()
	}
}
