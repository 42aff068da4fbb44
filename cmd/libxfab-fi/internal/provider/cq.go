//go:build provider

package provider

import (
	"slices"
	"time"

	"github.com/xfab-io/xfab/cmd/libxfab-fi/internal/fi"
)

const (
	// spinBeforeSleep is how long fi_cq_sread polls, since waking a thread costs
	// several round trips.
	spinBeforeSleep = 100 * time.Microsecond
	// yieldEvery is the number of empty reads after which a spinning thread offers
	// its core to the provider's own threads and to other ranks.
	yieldEvery = 256
)

// A CompletionQueue cannot overrun: an operation counts against its endpoint's
// limit until its completion has been read.
type CompletionQueue struct {
	domain    *Domain
	entrySize int

	channels    []*channel // of the bound endpoints, each once
	bindings    map[*channel]int
	first, last *operation
	emptyReads  uint
	signaled    bool
	changed     condition
	ErrData     fi.Pointer // the last error's data, which the caller allocates and frees
}

func NewCompletionQueue(d *Domain, entrySize int) *CompletionQueue {
	d.users.Add(1)
	return &CompletionQueue{domain: d, entrySize: entrySize, bindings: map[*channel]int{}}
}

// EntrySize is the size of an entry in the queue's format.
func (cq *CompletionQueue) EntrySize() int { return cq.entrySize }

func (cq *CompletionQueue) watch(c *channel) {
	if cq.bindings[c]++; cq.bindings[c] == 1 {
		cq.channels = append(cq.channels, c)
		cq.changed.broadcast()
	}
}

func (cq *CompletionQueue) unwatch(c *channel) {
	if cq.bindings[c]--; cq.bindings[c] == 0 {
		delete(cq.bindings, c)
		cq.channels = slices.DeleteFunc(slices.Clone(cq.channels), func(other *channel) bool { return other == c })
	}
}

func (cq *CompletionQueue) push(o *operation) {
	if cq.first == nil {
		cq.first = o
	} else {
		cq.last.next = o
	}
	cq.last = o
	cq.changed.broadcast()
}

func (cq *CompletionQueue) pop() {
	o := cq.first
	cq.first, o.next = o.next, nil
	o.consumed()
}

// Read fills out with entries, and sources, unless it is nil, with their senders.
func (cq *CompletionQueue) Read(out []byte, sources []uint64, timeout time.Duration) (n int, err error) {
	cq.domain.mu.Lock()
	if !cq.poll() && timeout != 0 {
		cq.wait(timeout)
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
		cq.emptyReads = 0
	case cq.first == nil:
		cq.emptyReads++
		err = fi.ErrAgain
	case cq.first.err != nil:
		cq.emptyReads++ // a program may spin on FI_PEEK
		err = fi.ErrAvail
	}
	spunLong := cq.emptyReads%yieldEvery == yieldEvery-1
	cq.domain.mu.Unlock()
	if spunLong {
		fi.Yield()
	}
	return n, err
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

func (cq *CompletionQueue) wait(timeout time.Duration) {
	mu := &cq.domain.mu
	defer func() { cq.signaled = cq.signaled && cq.first != nil }()
	for start := time.Now(); time.Since(start) < spinBeforeSleep; {
		if cq.poll() || cq.signaled {
			return
		}
		mu.Unlock()
		mu.Lock() // lets other threads in
	}
	expired := expiry(timeout)
	for woken := true; woken && cq.first == nil && !cq.signaled; {
		channels := cq.channels
		for _, c := range channels {
			c.addSleepers(1)
		}
		woken = cq.changed.wait(mu, expired)
		for _, c := range channels {
			c.addSleepers(-1)
		}
	}
}

// Signal ends the current wait, or else the next.
func (cq *CompletionQueue) Signal() {
	cq.domain.mu.Lock()
	defer cq.domain.mu.Unlock()
	cq.signaled = true
	cq.changed.broadcast()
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
	if len(cq.channels) > 0 {
		return fi.ErrBusy
	}
	for cq.first != nil {
		cq.pop()
	}
	cq.domain.users.Add(-1)
	return nil
}
