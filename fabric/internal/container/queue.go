package container

// Queue is empty when zero. Its user bounds its length.
type Queue[T any] struct {
	items       []T // a power of two of them
	head, count int
}

// Len counts the items.
func (q *Queue[T]) Len() int { return q.count }

// At returns the i-th item from the front, in place until the next Push.
func (q *Queue[T]) At(i int) *T { return &q.items[(q.head+i)&(len(q.items)-1)] }

// Push adds v at the back.
func (q *Queue[T]) Push(v T) { *q.Extend() = v }

// Extend adds a zero item at the back, and returns it to be filled in.
func (q *Queue[T]) Extend() *T {
	if q.count == len(q.items) {
		q.grow()
	}
	q.count++
	return q.At(q.count - 1)
}

// Drain moves items from the front to into, and returns how many.
func (q *Queue[T]) Drain(into []T) (n int) {
	for n < len(into) && q.count > 0 {
		start := q.head & (len(q.items) - 1)
		run := q.items[start:min(start+q.count, len(q.items))]
		moved := copy(into[n:], run)
		clear(run[:moved])
		q.head, q.count, n = q.head+moved, q.count-moved, n+moved
	}
	return n
}

// Pop removes and returns the front item, which must exist.
func (q *Queue[T]) Pop() T {
	v := *q.At(0)
	q.Drop()
	return v
}

// Drop is Pop for an item that is not wanted.
func (q *Queue[T]) Drop() {
	var zero T
	*q.At(0) = zero
	q.head++
	q.count--
}

// Trim gives back the memory of an empty queue.
func (q *Queue[T]) Trim() {
	if q.count == 0 {
		*q = Queue[T]{}
	}
}

func (q *Queue[T]) grow() {
	items := make([]T, max(4, 2*len(q.items)))
	for i := range q.count {
		items[i] = *q.At(i)
	}
	q.items, q.head = items, 0
}
