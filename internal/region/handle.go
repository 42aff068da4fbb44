package region

import "sync/atomic"

// Key is what a peer needs to reach a region. It is the underlying type of
// rma.Key, so its fields are hidden.
type Key struct {
	length uint64
	ref    Ref
	access Access
}

// NewKey returns the key with the given parts.
func NewKey(ref Ref, length uint64, access Access) Key {
	return Key{ref: ref, length: length, access: access}
}

// Parts is the inverse of NewKey.
func (k *Key) Parts() (ref Ref, length uint64, access Access) { return k.ref, k.length, k.access }

// Ref is the first of the Parts, without a copy.
func (k *Key) Ref() *Ref { return &k.ref }

// Handle is the owner's hold on a region. It is the underlying type of
// rma.Region, so its fields are hidden. Unlike the rest of the package it
// needs no lock.
type Handle struct {
	key     Key
	bytes   atomic.Pointer[[]byte]
	release func()

	head, tail atomic.Uint32 // see Confine
}

// NewHandle returns the handle of r, which is in a table. Close calls release,
// which must bear being called again.
func NewHandle(r *Region, release func()) *Handle {
	h := &Handle{key: NewKey(r.Ref, uint64(len(r.Bytes)), r.Access), release: release}
	bytes := r.Bytes
	h.bytes.Store(&bytes)
	r.handle = h
	return h
}

// Confine keeps atomics from the first head and the last tail bytes of the region,
// fewer than a word each: they read as zero and never change. It is for a region
// from Words with only the Atomic right, whose key has not been given out.
func (h *Handle) Confine(head, tail int) {
	h.head.Store(uint32(head))
	h.tail.Store(uint32(tail))
}

// Key returns the region's key.
func (h *Handle) Key() Key { return h.key }

// Bytes returns the region's memory, or nil after Forget.
func (h *Handle) Bytes() []byte {
	if b := h.bytes.Load(); b != nil {
		return *b
	}
	return nil
}

// Forget is called before the memory is freed.
func (h *Handle) Forget() { h.bytes.Store(nil) }

// Close releases the region.
func (h *Handle) Close() {
	if h.release != nil {
		h.release()
	}
}
