//go:build provider

package main

import (
	"slices"
	"time"
)

// cqEntry is struct fi_cq_tagged_entry, of which each other format is a prefix.
type cqEntry struct {
	context   uintptr
	flags     uint64
	len, buf  uintptr
	data, tag uint64
}

const (
	// spinBeforeSleep is how long fi_cq_sread polls, since waking a thread costs
	// several round trips.
	spinBeforeSleep = 100 * time.Microsecond
	// yieldEvery is the number of empty reads after which a spinning thread offers
	// its core to the provider's own threads and to other ranks.
	yieldEvery = 256
)

// A completionQueue cannot overrun: an operation counts against its endpoint's
// limit until its completion has been read.
type completionQueue struct {
	domain    *domain
	entrySize int

	channels    []*channel // of the bound endpoints, each once
	bindings    map[*channel]int
	first, last *operation
	emptyReads  uint
	signaled    bool
	bell        bell
	errData     cMemory
}

func newCompletionQueue(d *domain, entrySize int) *completionQueue {
	d.users.Add(1)
	return &completionQueue{domain: d, entrySize: entrySize, bindings: map[*channel]int{}}
}

func (cq *completionQueue) watch(c *channel) {
	if cq.bindings[c]++; cq.bindings[c] == 1 {
		cq.channels = append(cq.channels, c)
		cq.bell.ring()
	}
}

func (cq *completionQueue) unwatch(c *channel) {
	if cq.bindings[c]--; cq.bindings[c] == 0 {
		delete(cq.bindings, c)
		cq.channels = slices.DeleteFunc(slices.Clone(cq.channels), func(other *channel) bool { return other == c })
	}
}

func (cq *completionQueue) push(o *operation) {
	if cq.first == nil {
		cq.first = o
	} else {
		cq.last.next = o
	}
	cq.last = o
	cq.bell.ring()
}

func (cq *completionQueue) pop() {
	o := cq.first
	cq.first, o.next = o.next, nil
	o.consumed()
}

// read fills out with entries, and sources, unless it is nil, with their senders.
func (cq *completionQueue) read(out []byte, sources []uint64, timeout time.Duration) (n int, err error) {
	cq.domain.mu.Lock()
	if !cq.poll() && timeout != 0 {
		cq.wait(timeout)
	}
	for ; cq.first != nil && cq.first.err == nil && len(out) > 0; n++ {
		o := cq.first
		out = out[copy(out, entryBytes(&o.entry)[:cq.entrySize]):]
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
		err = eAgain
	case cq.first.err != nil:
		cq.emptyReads++ // a program may spin on FI_PEEK
		err = eAvail
	}
	tired := cq.emptyReads%yieldEvery == yieldEvery-1
	cq.domain.mu.Unlock()
	if tired {
		yield()
	}
	return n, err
}

// poll reports whether there is a completion, after looking for one if need be.
func (cq *completionQueue) poll() bool {
	for _, c := range cq.channels {
		if cq.first == nil || len(c.batch) > 0 {
			c.progress()
		}
	}
	return cq.first != nil
}

func (cq *completionQueue) wait(timeout time.Duration) {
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
	for rung := true; rung && cq.first == nil && !cq.signaled; {
		channels := cq.channels
		for _, c := range channels {
			c.addSleepers(1)
		}
		rung = cq.bell.wait(mu, expired)
		for _, c := range channels {
			c.addSleepers(-1)
		}
	}
}

// signal ends the current wait, or else the next.
func (cq *completionQueue) signal() {
	cq.domain.mu.Lock()
	defer cq.domain.mu.Unlock()
	cq.signaled = true
	cq.bell.ring()
}

func (cq *completionQueue) readError(give func(entry *cqEntry, overflow int, err error)) error {
	cq.domain.mu.Lock()
	defer cq.domain.mu.Unlock()
	o := cq.first
	if o == nil || o.err == nil {
		return eAgain
	}
	give(&o.entry, o.overflow, o.err)
	cq.pop()
	return nil
}

func (cq *completionQueue) close() error {
	cq.domain.mu.Lock()
	defer cq.domain.mu.Unlock()
	if len(cq.channels) > 0 {
		return eBusy
	}
	for cq.first != nil {
		cq.pop()
	}
	cq.domain.users.Add(-1)
	return nil
}
