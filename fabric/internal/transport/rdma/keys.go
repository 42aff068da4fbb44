package rdma

import (
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

// This file is the initiator's side of the key exchange.

// maxKeys bounds the keys held of one peer or asked of it: twice the regions that it can have.
const maxKeys = 1 << 17

// remoteKey is the device's key of a peer's region, from the asking to the return.
type remoteKey struct {
	ref     region.Ref
	waiting accessList // for the answer

	granted bool
	Key
	length uint64
	rights region.Access

	users     int  // unfinished accesses
	transfers int  // in flight
	once      bool // to be returned when it has no users
	recalled  bool // to be returned when it has no transfers
	returned  bool
}

var errTooManyKeys = transport.Faultf(transport.ErrLimit, "%d different keys of this peer are in use", maxKeys).
	Try("wait for operations to complete")

// keyFor returns the key that ref stands for, asking the peer if need be, or nil at the limit.
func (c *conn) keyFor(ref region.Ref) *remoteKey {
	k := c.keys[ref]
	if k == nil && len(c.keys) < maxKeys {
		if c.keys == nil {
			c.keys = map[region.Ref]*remoteKey{}
		}
		k = &remoteKey{ref: ref}
		c.keys[ref] = k
		c.control(&frame{kind: kindAsk, ref: ref})
	}
	return k
}

// onAnswer takes a Grant or a Deny.
func (c *conn) onAnswer(f *frame) {
	k := c.keys[f.ref]
	if k == nil || k.granted {
		c.violated("a key that was not asked for")
		return
	}
	if f.kind == kindDeny {
		err := transport.VerdictError(region.BadKey)
		if len(f.body) > 0 {
			err = transport.Faultf(transport.ErrLimit, "the peer's device could not open the region: %q", f.body[:min(len(f.body), maxDenyText)])
		}
		delete(c.keys, f.ref)
		c.stopAll(&k.waiting, err)
		return
	}
	k.granted, k.Key, k.length, k.rights = true, f.key, f.length, f.rights
	for k.waiting.First() != nil {
		c.check(k.waiting.First())
	}
	c.returnIfDue(k)
	c.pump()
}

// onRecall takes a Recall. One that crossed our Return finds no granted key.
func (c *conn) onRecall(ref region.Ref) {
	if k := c.keys[ref]; k != nil && k.granted {
		k.recalled = true
		c.returnIfDue(k)
		c.pump()
	}
}

func (c *conn) returnIfDue(k *remoteKey) {
	if k.granted && !k.returned && (k.recalled && k.transfers == 0 || k.once && k.users == 0) {
		k.returned = true
		delete(c.keys, k.ref)
		c.control(&frame{kind: kindReturn, ref: k.ref})
	}
}
