package region

import (
	"encoding/binary"
	"math/rand/v2"
)

// Table finds an endpoint's open regions by Ref.
type Table struct {
	slots  []*Region
	free   []uint32
	tokens *rand.ChaCha8
	hits   uint64
}

// NewTable returns an empty table. The seed decides every token, so outside a
// simulation it must come from crypto/rand.
func NewTable(seed [32]byte) *Table {
	return &Table{tokens: rand.NewChaCha8(seed)}
}

// Add opens r to peers under a new Ref, which it stores in r.
func (t *Table) Add(r *Region) {
	if n := len(t.free); n > 0 {
		r.Ref.ID, t.free = t.free[n-1], t.free[:n-1]
	} else {
		r.Ref.ID = uint32(len(t.slots))
		t.slots = append(t.slots, nil)
	}
	binary.LittleEndian.PutUint64(r.Ref.Token[:8], t.tokens.Uint64())
	binary.LittleEndian.PutUint64(r.Ref.Token[8:], t.tokens.Uint64())
	t.slots[r.Ref.ID] = r
}

// Remove makes r's Ref stale. Removing a region twice is harmless.
func (t *Table) Remove(r *Region) {
	if slot := r.Ref.slot(); uint64(slot) < uint64(len(t.slots)) && t.slots[slot] == r {
		t.slots[slot] = nil
		t.free = append(t.free, slot)
	}
}

// Len counts the open regions.
func (t *Table) Len() int { return len(t.slots) - len(t.free) }

// Hits counts the times that Find or Resolve found a region.
func (t *Table) Hits() uint64 { return t.hits }

// Find returns the region that ref names, marked as Reached, or nil.
func (t *Table) Find(ref *Ref) *Region {
	slot := ref.slot()
	if uint64(slot) >= uint64(len(t.slots)) {
		return nil
	}
	r := t.slots[slot]
	if r == nil || r.Ref.ID != ref.ID || !sameToken(&r.Ref.Token, &ref.Token) {
		return nil
	}
	r.Reached = true
	t.hits++
	return r
}

// Resolve returns the n bytes at off of the region that ref names. They may be
// touched only until the endpoint's lock is next released. For an atomic they are
// fewer at the edge of a confined region.
func (t *Table) Resolve(ref *Ref, off, n uint64, need Access) ([]byte, Verdict) {
	r := t.Find(ref)
	if r == nil {
		return nil, BadKey
	}
	if v := Check(uint64(len(r.Bytes)), r.Access, off, n, need); v != OK {
		return nil, v
	}
	end := off + n
	if h := r.handle; need == Atomic && h != nil {
		off, end = max(off, uint64(h.head.Load())), min(end, uint64(len(r.Bytes))-uint64(h.tail.Load()))
	}
	return r.Bytes[off:end:end], OK
}

// sameToken takes the same time wherever the tokens differ.
func sameToken(a, b *[16]byte) bool {
	le := binary.LittleEndian
	return (le.Uint64(a[:8])^le.Uint64(b[:8]))|(le.Uint64(a[8:])^le.Uint64(b[8:])) == 0
}
