// Package fifo is a first-in, first-out queue that allocates only to grow.
package fifo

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
func (q *Queue[T]) Push(v T) {
	if q.count == len(q.items) {
		q.grow()
	}
	*q.At(q.count) = v
	q.count++
}

// Pop removes and returns the front item, which must exist.
func (q *Queue[T]) Pop() T {
	var zero T
	front := q.At(0)
	v := *front
	*front = zero
	q.head++
	q.count--
	return v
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
