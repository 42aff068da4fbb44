package rdma

import (
	"runtime"
	"sync"
	"sync/atomic"
)

// Worker makes slow calls, such as those that register memory, without the
// endpoint's lock, one at a time and in order. Its methods need the lock. Each
// job belongs to a region, a grant or a transfer, whose limits so bound its queue.
type Worker struct {
	wake    func()
	spawn   func(func())
	pending int // jobs whose second half has not run

	goroutine     sync.WaitGroup
	ready         atomic.Bool // done is not empty
	mu            sync.Mutex
	running       bool
	waiting, done []job
}

type job struct{ slow, then func() }

// NewWorker returns a Worker that calls wake when Poll has work.
func NewWorker(wake func()) *Worker {
	w := &Worker{wake: wake}
	w.spawn = w.goroutine.Go
	return w
}

// Do calls slow on another goroutine, and then from a later Poll.
func (w *Worker) Do(slow, then func()) {
	w.pending++
	w.add(job{slow, then})
}

// Flush waits for the slow half of the jobs so far. It needs no lock.
func (w *Worker) Flush() {
	reached := make(chan struct{})
	w.add(job{slow: func() { close(reached) }})
	<-reached
}

func (w *Worker) add(j job) {
	w.mu.Lock()
	w.waiting = append(w.waiting, j)
	idle := !w.running
	w.running = true
	w.mu.Unlock()
	if idle {
		w.spawn(w.run)
	}
}

func (w *Worker) run() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for len(w.waiting) > 0 {
		j := w.waiting[0]
		w.waiting[0], w.waiting = job{}, w.waiting[1:]
		w.mu.Unlock()
		j.slow()
		w.mu.Lock()
		if j.then != nil {
			w.done = append(w.done, j)
			w.ready.Store(true)
			w.wake()
		}
	}
	w.running = false
}

// Ready reports whether Poll has work.
func (w *Worker) Ready() bool { return w.ready.Load() }

// Poll finishes the jobs whose slow half has run, and reports whether there was any.
func (w *Worker) Poll() bool {
	if w.pending == 0 {
		return false
	}
	if !w.Ready() {
		runtime.Gosched() // a spinning caller may hold the only processor
		return false
	}
	w.mu.Lock()
	done := w.done
	w.done = nil
	w.ready.Store(false)
	w.mu.Unlock()
	for _, j := range done {
		w.pending--
		j.then()
	}
	return true
}

// Drain waits for every job, also those that others add as they finish.
func (w *Worker) Drain() {
	for w.pending > 0 {
		w.goroutine.Wait()
		w.Poll()
	}
}
