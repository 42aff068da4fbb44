// Package container has the intrusive containers of the endpoint: an item carries
// its own links, so adding and removing it take constant time and no allocation.
package container

// Link is an item's place in one List at a time. The zero Link is in none.
type Link[T any] struct {
	prev, next *Link[T]
	list       *List[T]
	item       *T
}

// List is a doubly linked list. The zero List is empty.
type List[T any] struct {
	head, tail *Link[T]
	length     int
	bucket     *bucket[T] // set if the list belongs to an Index
}

// Len counts the items.
func (l *List[T]) Len() int { return l.length }

// First returns the first item, or nil.
func (l *List[T]) First() *T { return l.head.value() }

// Last returns the last item, or nil.
func (l *List[T]) Last() *T { return l.tail.value() }

// Push appends item, whose link is k.
func (l *List[T]) Push(k *Link[T], item *T) {
	k.prev, k.list, k.item = l.tail, l, item
	if l.tail == nil {
		l.head = k
	} else {
		l.tail.next = k
	}
	l.tail = k
	l.length++
}

// Insert puts item before the first one that it precedes. It takes constant time
// at either end of a sorted list.
func (l *List[T]) Insert(k *Link[T], item *T, precedes func(a, b *T) bool) {
	if l.tail == nil || !precedes(item, l.tail.item) {
		l.Push(k, item)
		return
	}
	at := l.head
	for !precedes(item, at.item) {
		at = at.next
	}
	*k = Link[T]{prev: at.prev, next: at, list: l, item: item}
	if at.prev == nil {
		l.head = k
	} else {
		at.prev.next = k
	}
	at.prev = k
	l.length++
}

// All yields the items in order. The loop may remove the current one, and no other.
func (l *List[T]) All(yield func(*T) bool) {
	for k := l.head; k != nil; {
		next := k.next
		if !yield(k.item) {
			return
		}
		k = next
	}
}

func (k *Link[T]) value() *T {
	if k == nil {
		return nil
	}
	return k.item
}

// Linked tells whether k is in a list.
func (k *Link[T]) Linked() bool { return k.list != nil }

// Next returns the following item, or nil.
func (k *Link[T]) Next() *T { return k.next.value() }

// Prev returns the preceding item, or nil.
func (k *Link[T]) Prev() *T { return k.prev.value() }

// Remove takes k out of its List or Index, if it is in one.
func (k *Link[T]) Remove() {
	if k.list != nil {
		k.unlink()
	}
}

func (k *Link[T]) unlink() {
	l := k.list
	if k.prev == nil {
		l.head = k.next
	} else {
		k.prev.next = k.next
	}
	if k.next == nil {
		l.tail = k.prev
	} else {
		k.next.prev = k.prev
	}
	*k = Link[T]{}
	l.length--
	if b := l.bucket; l.length == 0 && b != nil && (b != b.index.recent || len(b.index.slots) > keptSlots) {
		b.index.retire(b)
	}
}
