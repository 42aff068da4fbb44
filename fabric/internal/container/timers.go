package container

import (
	"container/heap"

	"github.com/xfab-io/xfab/internal/mono"
)

// Timer is an item's place in Timers. The zero Timer is stopped.
type Timer[T any] struct {
	Item T
	at   mono.Time
	// place is one more than its index in the heap.
	place int
}

// At is when the timer is due, or mono.Never if it is stopped.
func (t *Timer[T]) At() mono.Time {
	if t.place == 0 {
		return mono.Never
	}
	return t.at
}

// Timers is a heap of timers. The zero Timers is empty.
type Timers[T any] struct{ heap timerHeap[T] }

// Len counts the timers that run.
func (h *Timers[T]) Len() int { return len(h.heap) }

// First returns the timer that is due first. There must be one.
func (h *Timers[T]) First() *Timer[T] { return h.heap[0] }

// Due is when the first timer is due, or mono.Never.
func (h *Timers[T]) Due() mono.Time {
	if len(h.heap) == 0 {
		return mono.Never
	}
	return h.heap[0].at
}

// Set starts or moves t.
func (h *Timers[T]) Set(t *Timer[T], at mono.Time) {
	if t.at = at; t.place == 0 {
		heap.Push(&h.heap, t)
	} else {
		heap.Fix(&h.heap, t.place-1)
	}
}

// Stop stops t, if it runs.
func (h *Timers[T]) Stop(t *Timer[T]) {
	if t.place != 0 {
		heap.Remove(&h.heap, t.place-1)
	}
}

// timerHeap implements heap.Interface.
type timerHeap[T any] []*Timer[T]

func (h timerHeap[T]) Len() int           { return len(h) }
func (h timerHeap[T]) Less(i, j int) bool { return h[i].at < h[j].at }

func (h timerHeap[T]) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].place, h[j].place = i+1, j+1
}

func (h *timerHeap[T]) Push(x any) {
	*h = append(*h, x.(*Timer[T]))
	(*h)[len(*h)-1].place = len(*h)
}

func (h *timerHeap[T]) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last], *h, t.place = nil, (*h)[:last], 0
	return t
}
