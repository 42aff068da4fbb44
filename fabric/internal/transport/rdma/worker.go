package rdma

import (
	"runtime"
	"sync"
	"sync/atomic"
)

// Worker makes slow calls, such as those that register memory, without the
// endpoint's lock, one at a time and in order. Its methods need the lock. Each job
// belongs to a region, a grant, a transfer or a pool, whose limits so bound its queue.
type Worker struct {
	wake    func()
	spawn   func(func())
	pending int // jobs whose second half has not run

	goroutine sync.WaitGroup
	ready     atomic.Bool // done is not empty
	mu        sync.Mutex
	running   bool
	waiting   []func()
	done      []func()
}

// NewWorker returns a Worker that calls wake when Poll has work.
func NewWorker(wake func()) *Worker {
	w := &Worker{wake: wake}
	w.spawn = w.goroutine.Go
	return w
}

// Do calls slow on another goroutine, and then from a later Poll.
func (w *Worker) Do(slow, then func()) {
	w.pending++
	w.add(func() {
		slow()
		w.Later(func() {
			w.pending--
			then()
		})
	})
}

// Later has Poll call f. It needs no lock.
func (w *Worker) Later(f func()) {
	w.mu.Lock()
	w.done = append(w.done, f)
	w.ready.Store(true)
	w.mu.Unlock()
	w.wake()
}

// Flush waits for the slow half of the jobs so far. It needs no lock.
func (w *Worker) Flush() {
	reached := make(chan struct{})
	w.add(func() { close(reached) })
	<-reached
}

func (w *Worker) add(job func()) {
	w.mu.Lock()
	w.waiting = append(w.waiting, job)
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
		job := w.waiting[0]
		w.waiting[0], w.waiting = nil, w.waiting[1:]
		w.mu.Unlock()
		job()
		w.mu.Lock()
	}
	w.running = false
}

// Ready reports whether Poll has work.
func (w *Worker) Ready() bool { return w.ready.Load() }

// Poll finishes the jobs whose slow half has run, and reports whether there was any.
func (w *Worker) Poll() bool {
	if !w.Ready() {
		if w.pending > 0 {
			runtime.Gosched() // a spinning caller may hold the only processor
		}
		return false
	}
	w.mu.Lock()
	done := w.done
	w.done = nil
	w.ready.Store(false)
	w.mu.Unlock()
	for _, f := range done {
		f()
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
