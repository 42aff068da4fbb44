package container

import "github.com/xfab-io/xfab/internal/mono"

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

// Timers is a heap of timers. The zero Timers is empty. Unlike container/heap it
// compares times without following pointers, which among thousands miss the cache.
type Timers[T any] struct{ heap []timerEntry[T] }

type timerEntry[T any] struct {
	at    mono.Time
	timer *Timer[T]
}

// Len counts the timers that run.
func (h *Timers[T]) Len() int { return len(h.heap) }

// First returns the timer that is due first. There must be one.
func (h *Timers[T]) First() *Timer[T] { return h.heap[0].timer }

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
		h.heap = append(h.heap, timerEntry[T]{})
		t.place = len(h.heap)
	}
	h.sift(t.place-1, timerEntry[T]{at, t})
}

// Stop stops t, if it runs.
func (h *Timers[T]) Stop(t *Timer[T]) {
	if t.place == 0 {
		return
	}
	n := len(h.heap) - 1
	last := h.heap[n]
	if h.heap[n], h.heap = (timerEntry[T]{}), h.heap[:n]; last.timer != t {
		h.sift(t.place-1, last)
	}
	t.place = 0
}

// sift moves the gap at i up or down to where e belongs, and fills it.
func (h *Timers[T]) sift(i int, e timerEntry[T]) {
	const children = 4
	for ; i > 0 && e.at < h.heap[(i-1)/children].at; i = (i - 1) / children {
		h.put(i, h.heap[(i-1)/children])
	}
	for {
		next, at := i, e.at
		for child := children*i + 1; child < min(children*(i+1)+1, len(h.heap)); child++ {
			if h.heap[child].at < at {
				next, at = child, h.heap[child].at
			}
		}
		if next == i {
			h.put(i, e)
			return
		}
		h.put(i, h.heap[next])
		i = next
	}
}

func (h *Timers[T]) put(i int, e timerEntry[T]) { h.heap[i], e.timer.place = e, i+1 }
