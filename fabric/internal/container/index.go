package container

import "math/bits"

const (
	minSlots = 16
	// keptSlots and keptBuckets bound what an empty Index holds on to.
	keptSlots   = 1024
	keptBuckets = 1024
)

// Key selects one list of an Index.
type Key struct{ Group, Value, Mask uint64 }

// Index is a hash table of lists, each of which goes away with its last item.
// It costs a third of a map of lists. The zero Index is empty.
type Index[T any] struct {
	// Seed keeps a peer from choosing keys that collide. Set it before use.
	Seed uint64

	slots  []*bucket[T]
	used   int
	spare  *bucket[T]
	spares int
	// recent spares the hash when one key is used again and again. It alone may be empty.
	recent *bucket[T]
}

type bucket[T any] struct {
	key   Key
	hash  uint64
	next  *bucket[T]
	index *Index[T]
	items List[T]
}

func (x *Index[T]) hash(k Key) uint64 {
	const odd1, odd2 = 0x9e3779b97f4a7c15, 0xd6e8feb86659fd93
	hi, lo := bits.Mul64(k.Value^x.Seed^(k.Group+bits.RotateLeft64(k.Mask, 32))*odd2, odd1)
	hi, lo = bits.Mul64(hi^lo, odd2)
	return hi ^ lo
}

func (x *Index[T]) slot(hash uint64) **bucket[T] { return &x.slots[hash&uint64(len(x.slots)-1)] }

// First returns the first item under k, or nil.
func (x *Index[T]) First(k Key) *T {
	if b := x.recent; b != nil && b.key == k {
		return b.items.First()
	}
	if x.used == 0 {
		return nil
	}
	for b := *x.slot(x.hash(k)); b != nil; b = b.next {
		if b.key == k {
			return b.items.head.item
		}
	}
	return nil
}

// At returns the list under k, to which the caller must add an item at once.
func (x *Index[T]) At(k Key) *List[T] {
	if x.recent == nil || x.recent.key != k {
		x.recent = x.find(k)
	}
	return &x.recent.items
}

// find returns the bucket of k, which may be new.
func (x *Index[T]) find(k Key) *bucket[T] {
	if x.recent != nil && x.recent.items.length == 0 {
		x.retire(x.recent)
	}
	if x.used >= len(x.slots) {
		x.grow()
	}
	hash := x.hash(k)
	slot := x.slot(hash)
	for b := *slot; b != nil; b = b.next {
		if b.key == k {
			return b
		}
	}
	b := x.spare
	if b == nil {
		b = &bucket[T]{index: x}
		b.items.bucket = b
	} else {
		x.spare = b.next
		x.spares--
	}
	b.key, b.hash, b.next = k, hash, *slot
	*slot = b
	x.used++
	return b
}

func (x *Index[T]) grow() {
	old := x.slots
	x.slots = make([]*bucket[T], max(minSlots, 2*len(old)))
	for _, b := range old {
		for b != nil {
			next, slot := b.next, x.slot(b.hash)
			b.next, *slot = *slot, b
			b = next
		}
	}
}

func (x *Index[T]) retire(b *bucket[T]) {
	at := x.slot(b.hash)
	for *at != b {
		at = &(*at).next
	}
	if *at = b.next; b == x.recent {
		x.recent = nil
	}
	x.used--
	if x.spares < keptBuckets {
		b.next, x.spare = x.spare, b
		x.spares++
	}
	if x.used == 0 && len(x.slots) > keptSlots {
		x.slots = nil
	}
}
