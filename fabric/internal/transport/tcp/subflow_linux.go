package tcp

import (
	"crypto/rand"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/fabric/internal/container"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/mono"
)

// Something on the way may take a subflow's bytes and pass none on, so TCP's own timeouts will
// not do. Each side tells the other by the session how much it has written, and the reader
// retires a subflow on which some of that is missing and nothing comes.

const (
	reportEvery = 50 * time.Millisecond
	// minStall outlasts TCP's first retransmission timeout.
	minStall  = 300 * time.Millisecond
	idleAfter = 30 * time.Second
	// maxUnsent keeps a slow subflow from hoarding chunks that a faster one could send.
	maxUnsent = 2 * transport.MaxChunk
)

// subflow is one TCP connection for a session's chunks.
type subflow struct {
	*socket
	bulk   *bulk
	rail   *rail // nil at the listener
	number uint32
	link   container.Link[subflow]
	// open is set once both sides have proved the key. closed is written under both tasks' locks too.
	open, closed, unneeded bool

	// The dialer has sent hello if greeted, and have counts the bytes of the answer.
	hello   hello
	greeted bool
	answer  [answerSize]byte
	have    int

	out sender
	in  receiver
	// reported is the count of written bytes that the peer was last told, and expected the peer's.
	reported, expected uint64
	// readBefore is the count of read bytes at the last check, and movedAt when that last changed or was complete.
	readBefore      uint64
	movedAt, usedAt mono.Time
	checkedAt       mono.Time // by mayCarry
}

// task is one direction of a subflow.
type task struct {
	f      *subflow
	copier interface {
		transport.Copy
		// prepare reports whether there is anything to Run.
		prepare() bool
	}
	link container.Link[task]
	// possible says that the socket may have room or data, and running that NextCopy has handed it out.
	possible, running bool
	// most is how many bytes the next Run may move.
	most int
	// total counts the bytes moved.
	total uint64

	// mu is held while the memory of chunks is touched. It covers the fields below, and
	// what the sender and the receiver have, but for their chunks' Owners.
	mu         sync.Mutex
	protection protection
	vector     vector
	// rest is the memory that has yet to be written or read.
	rest [][]byte
	// spare stands in for the chunks' memory, if not nil.
	spare *spareBuffer
	// The outcome of Run.
	moved     int
	exhausted bool
	errno     unix.Errno
}

type spareBuffer [longBatch + transport.MaxChunk + maxBatch*(headerSize+tagSize)]byte

var spareBuffers = sync.Pool{New: func() any { return new(spareBuffer) }}

func (k *task) takeSpare() []byte {
	if k.spare == nil {
		k.spare = spareBuffers.Get().(*spareBuffer)
	}
	return k.spare[:0]
}

func (k *task) freeSpare() {
	if k.spare != nil {
		spareBuffers.Put(k.spare)
		k.spare = nil
	}
}

func (k *task) schedule() {
	if !k.running && !k.link.Linked() && !k.f.closed {
		k.f.t.runnable.Push(&k.link, k)
	}
}

// finish takes the outcome of Run, and reports whether the subflow lives.
func (k *task) finish() bool {
	f := k.f
	k.running, k.possible, k.total = false, k.possible || !k.exhausted, k.total+uint64(k.moved)
	if k.errno != 0 {
		f.retire(reason{kind: wasReset})
	}
	return !f.closed
}

// skip drops the first n bytes of rest.
func skip(rest [][]byte, n int) [][]byte {
	for n > 0 {
		first := min(n, len(rest[0]))
		if rest[0], n = rest[0][first:], n-first; len(rest[0]) == 0 {
			rest[0], rest = nil, rest[1:]
		}
	}
	return rest
}

func forget(c *transport.Chunk) {
	clear(c.Data)
	clear(c.Owners)
	c.Data, c.Owners = c.Data[:0], c.Owners[:0]
}

func (f *subflow) start(s *socket) {
	f.socket, s.owner = s, f
	f.out.f, f.out.copier, f.in.f, f.in.copier = f, &f.out, f, &f.in
	f.bulk.subflows = append(f.bulk.subflows, f)
	f.t.subflows.Push(&f.link, f)
}

// accept answers a hello that has proved the key.
func (b *bulk) accept(s *socket, h *hello) {
	f := &subflow{bulk: b, number: h.number(), hello: *h}
	_, _ = rand.Read(f.answer[:]) // never fails
	b.key.sign(f.answer[:], h[:])
	f.start(s)
	f.greet(f.answer[:])
	f.establish()
}

func (f *subflow) establish() {
	b := f.bulk
	if f.t.cfg.Secret != nil {
		ours, theirs := b.key.derive("listener's chunks", f.answer[:]), b.key.derive("dialer's chunks", f.answer[:])
		if b.dialer {
			ours, theirs = theirs, ours
		}
		f.out.protection.encrypt(ours)
		f.in.protection.encrypt(theirs)
	}
	if f.open, f.usedAt, b.why = true, f.t.now, (reason{}); f.rail != nil {
		f.rail.why = reason{}
	}
	f.set(unix.SOL_TCP, unix.TCP_NOTSENT_LOWAT, maxUnsent)
	f.expireAfter(idleAfter)
	if f.mayCarry() {
		f.ready(readable | writable)
	}
}

func (f *subflow) ready(events uint32) {
	switch {
	case events&broken != 0 && f.open:
		f.retire(reason{kind: wasReset})
	case events&broken != 0:
		f.retire(reason{kind: cannotConnect, errno: f.failure()})
	case f.open:
		if events&readable != 0 {
			f.in.possible = true
			f.in.schedule()
		}
		if events&writable != 0 && !f.out.possible {
			f.out.possible = true
			f.out.schedule()
		}
	case !f.greeted:
		f.greeted = true
		f.greet(f.hello[:])
	default:
		if f.have = f.fill(f.answer[:], f.have); f.have < answerSize {
			return
		}
		if f.bulk.key.signed(f.answer[:], f.hello[:]) {
			f.establish()
		} else {
			f.retire(reason{kind: cannotConnect, errno: unix.EPROTO})
		}
	}
}

func (f *subflow) stallTimeout() time.Duration { return minStall + 4*f.bulk.conn.Info().RTT }

// watch has the subflow checked soon.
func (f *subflow) watch() {
	if f.timer.At() > f.t.now.Add(reportEvery) {
		f.expireAfter(reportEvery)
	}
}

// expect takes the count of the bytes that the peer has written.
func (f *subflow) expect(written uint64) {
	if f.in.total >= f.expected {
		f.movedAt = f.t.now
	}
	if f.expected = written; f.open {
		f.watch()
	}
}

func (f *subflow) expired() {
	now, in := f.t.now, &f.in
	if in.total != f.readBefore || in.waiting || in.running || in.link.Linked() {
		f.readBefore, f.movedAt, f.usedAt = in.total, now, now
	}
	written := f.out.total
	if f.out.count > 0 && !f.out.possible && !f.out.running {
		written++ // If only acknowledgements are lost, the reader has all the others.
	}
	missing, unreported := in.total < f.expected, written > f.reported
	if f.open && (missing || f.out.count > 0) {
		f.ready(readable | writable) // No event follows a call that stopped short at memory that faults.
	}
	switch {
	case !f.open:
		f.retire(reason{kind: cannotConnect, errno: unix.ETIMEDOUT})
	case missing && now.Sub(f.movedAt) > f.stallTimeout():
		f.retire(reason{kind: stalled})
	case unreported:
		f.reported, f.usedAt = written, now
		f.expireAfter(reportEvery)
		f.bulk.events.Tell(appendCount(nil, noticeWritten, f.number, f.reported))
	case missing:
		f.expireAfter(reportEvery)
	case now.Sub(f.usedAt) >= idleAfter:
		f.unneeded = true // The peer closes it, so that neither side takes that for a fault.
		f.bulk.tellRetired(f.number, reason{kind: idle}, false)
	default:
		f.expireAfter(idleAfter)
	}
}

// retire closes the subflow, and tells the peer, which then knows that chunks of ours may be lost.
func (f *subflow) retire(why reason) {
	if f.closed {
		return
	}
	b := f.bulk
	if f.unneeded || why.kind == idle {
		why, b.demand = reason{kind: idle, theirs: true}, 0
	}
	wasOpen := f.open
	if f.close(); f.rail != nil {
		f.rail.failed(f.t.now, why)
	}
	if b.note(why); why.theirs {
		why = reason{kind: unknownSubflow} // It knows why.
	}
	b.tellRetired(f.number, why, f.out.used || wasOpen && !b.Ready()) // or else those that wait would wait for ever
}

func (f *subflow) close() {
	f.out.mu.Lock()
	f.in.mu.Lock()
	f.closed, f.open = true, false
	f.in.mu.Unlock()
	f.out.mu.Unlock()
	f.reset()
	f.out.closeStaging()
	f.out.link.Remove()
	f.in.link.Remove()
	f.link.Remove()
	f.bulk.subflows = slices.DeleteFunc(f.bulk.subflows, func(other *subflow) bool { return other == f })
}
