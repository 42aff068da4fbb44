//go:build provider

package provider

import (
	"time"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/fi"
)

// A CompletionQueue cannot overrun: an operation counts against its endpoint's
// limit until its completion has been read.
type CompletionQueue struct {
	poller
	entrySize   int
	first, last *operation
	signaled    bool
	ErrData     fi.Pointer // the last error's data, which the caller allocates and frees
}

func NewCompletionQueue(d *Domain, entrySize int) *CompletionQueue {
	return &CompletionQueue{poller: newPoller(d), entrySize: entrySize}
}

// EntrySize is the size of an entry in the queue's format.
func (cq *CompletionQueue) EntrySize() int { return cq.entrySize }

func (cq *CompletionQueue) push(o *operation) {
	if cq.first == nil {
		cq.first = o
	} else {
		cq.last.next = o
	}
	cq.last = o
	cq.wake()
}

func (cq *CompletionQueue) pop() {
	o := cq.first
	cq.first, o.next = o.next, nil
	o.consumed()
}

// Read fills out with entries, and sources, unless it is nil, with their senders.
func (cq *CompletionQueue) Read(out []byte, sources []uint64, timeout time.Duration) (n int, err error) {
	cq.domain.mu.Lock()
	if !cq.pollAWhile() && timeout != 0 {
		cq.wait(timeout, func() bool { return cq.poll() || cq.signaled })
		cq.signaled = cq.signaled && cq.first != nil
	}
	for ; cq.first != nil && cq.first.err == nil && len(out) > 0; n++ {
		o := cq.first
		out = out[copy(out, o.entry.Bytes()[:cq.entrySize]):]
		if sources != nil {
			sources[n] = o.endpoint.source(o.from)
		}
		cq.pop()
	}
	switch {
	case n > 0:
	case cq.first == nil:
		err = fi.ErrAgain
	case cq.first.err != nil:
		err = fi.ErrAvail
	}
	cq.unlockAfterRead(n == 0) // a program may spin on the errors of FI_PEEK, too
	return n, err
}

// pollAWhile is poll, repeated for about a microsecond if the program has just begun
// to spin. An answer is likeliest then, and a call from C costs as much as two polls.
func (cq *CompletionQueue) pollAWhile() bool {
	const firstReads, polls = 16, 8
	for n := 1; !cq.poll(); n++ {
		if n == polls || cq.emptyReads == 0 || cq.emptyReads > firstReads {
			return false
		}
	}
	return true
}

// poll reports whether there is a completion, after looking for one if need be.
func (cq *CompletionQueue) poll() bool {
	for _, c := range cq.channels {
		if cq.first == nil || len(c.batch) > 0 {
			c.progress()
		}
	}
	return cq.first != nil
}

func (cq *CompletionQueue) TryWait() error {
	cq.domain.mu.Lock()
	defer cq.domain.mu.Unlock()
	if cq.poll() || cq.signaled {
		cq.signaled = false
		return fi.ErrAgain
	}
	return cq.arm()
}

// Signal ends the current wait, or else the next.
func (cq *CompletionQueue) Signal() {
	cq.domain.mu.Lock()
	defer cq.domain.mu.Unlock()
	cq.signaled = true
	cq.wake()
}

func (cq *CompletionQueue) ReadError(give func(entry *fi.CQEntry, overflow int, err error)) error {
	cq.domain.mu.Lock()
	defer cq.domain.mu.Unlock()
	o := cq.first
	if o == nil || o.err == nil {
		return fi.ErrAgain
	}
	give(&o.entry, o.overflow, o.err)
	cq.pop()
	return nil
}

func (cq *CompletionQueue) Close() error {
	cq.domain.mu.Lock()
	defer cq.domain.mu.Unlock()
	if err := cq.close(); err != nil {
		return err
	}
	for cq.first != nil {
		cq.pop()
	}
	return nil
}
