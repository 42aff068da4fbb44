package sim

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/fabric/internal/transport"
	"github.com/xfab-io/xfab/internal/region"
)

// Data is random bytes below poison, so that any byte says where it came from.
const (
	poison = 0xF0 // a buffer after its operation has ended
	blank  = 0xF1 // memory that nothing has touched
	reused = 0xF2 // a target after its write has completed
)

const maxData = 200 << 10

type message struct {
	data []byte
	// after is how many accesses were posted before it, and notifies its own write.
	after    int
	notifies *access
	// sent and void are the sender's outcomes: success, and failure without doubt.
	sent, void, delivered bool
}

type access struct {
	name   string
	op     *engine.Op
	target []byte // of a write
	data   []byte
	frozen bool
}

// watched is memory that must not change any more.
type watched struct {
	memory, was []byte
	what        string
}

func (s *randomRun) watch(memory []byte, format string, args ...any) {
	s.watched = append(s.watched, watched{memory, bytes.Clone(memory), fmt.Sprintf(format, args...)})
}

func (w *watched) check(s *randomRun) {
	if !bytes.Equal(w.memory, w.was) {
		s.failf("memory changed: %s", w.what)
	}
}

func filled(size int, b byte) []byte { return bytes.Repeat([]byte{b}, size) }

func fill(memory []byte, b byte) { copy(memory, filled(len(memory), b)) }

func (s *randomRun) data() []byte {
	return s.dataOf(s.IntN(1 + pick(s, 8, 100, 100, 3000, 3000, 20<<10, maxData)))
}

func (s *randomRun) dataOf(size int) []byte {
	data := make([]byte, size)
	_, _ = s.Entropy.Read(data[:min(size, 1021)])
	for i := range min(size, 1021) {
		data[i] %= poison
	}
	for n := 1021; n < size; n *= 2 {
		copy(data[n:], data[:n])
	}
	return data
}

// work has some end do something.
func (s *randomRun) work() {
	if len(s.links) == 0 {
		return
	}
	e := pick(s, pick(s, s.links...).ends[:]...)
	if !e.usable() {
		return
	}
	if s.Chance(0.004) {
		e.close()
		return
	}
	act, times := pick(s, e.send, e.send, e.write, e.relay, e.writeNotify, e.read, e.fetchAdd, e.flush, e.mistake), pick(s, 1, 1, 1, 4)
	if s.Chance(0.01) {
		act, times = e.fetchAdd, 300
	}
	e.actor.Do(func() {
		for range times {
			if e.usable() {
				act()
			}
		}
	})
}

// post starts an operation that may be cancelled, and may fail with the kinds in may.
func (e *end) post(name string, r engine.Request, done func(*engine.Op), may ...error) *engine.Op {
	r.Peer, r.Fence = e.peer, e.Chance(0.05)
	over := e.begin(e.actor, name)
	op := &engine.Op{Request: r}
	op.Done = func(op *engine.Op) {
		over()
		e.logf("%s %s of %d bytes, tag %d: %v, in doubt %v", e.name, name, len(op.Buf), op.Tag, op.Err, op.InDoubt)
		e.judge(name, op, may)
		done(op)
	}
	if e.Chance(0.08) {
		may = append(may, context.Canceled)
		e.cancelSoon(op)
	}
	e.actor.Root().Post(op)
	return op
}

func (e *end) cancelSoon(op *engine.Op) {
	e.After(e.UpTo(pick(e.randomRun, 10*time.Microsecond, 300*time.Microsecond, 10*time.Millisecond)), func() {
		e.actor.Do(func() {
			if op.Pending() {
				e.actor.Cancel(op, context.Canceled)
			}
		})
	})
}

func (e *end) judge(name string, op *engine.Op, may []error) {
	if op.InDoubt {
		e.happened["in doubt"]++
	}
	switch err := op.Err; {
	case err == nil:
		e.happened[name]++
	case errors.Is(err, context.Canceled) && isAny(err, may...):
		e.happened["cancelled"]++
	case errors.Is(err, region.ErrBadKey) && isAny(err, may...):
		e.happened["bad key"]++
	case isAny(err, may...):
	case errors.Is(err, transport.ErrClosed) && e.closing, errors.Is(err, transport.ErrPeerClosed) && e.far.closing:
	case isAny(err, transport.ErrPeerLost, transport.ErrPeerClosed) && e.mayFail():
	default:
		e.failf("%s: %s failed without cause: %v", e.name, name, err)
	}
}

func (e *end) newMessage(data []byte) (*message, uint64) {
	m := &message{data: data, after: len(e.accesses)}
	e.messages = append(e.messages, m)
	return m, uint64(len(e.messages) - 1)
}

func (m *message) outcome(op *engine.Op) {
	m.sent, m.void = op.Err == nil, op.Err != nil && !op.InDoubt
}

func (e *end) send() {
	m, tag := e.newMessage(e.data())
	e.post("send", engine.Request{Kind: engine.Send, Tag: tag, Data: ^tag, Buf: bytes.Clone(m.data), Sync: e.Chance(0.1)}, func(op *engine.Op) {
		m.outcome(op)
		fill(op.Buf, poison)
	})
}

// receive keeps one receive posted, with pauses and cancels, until the peer has ended.
func (e *end) receive() {
	op := &engine.Op{Request: engine.Request{Kind: engine.Recv, Peer: e.peer, Ignore: ^uint64(0), Buf: make([]byte, maxData)}}
	op.Done = func(op *engine.Op) {
		e.judge("recv", op, []error{context.Canceled})
		if op.Err == nil {
			e.received(op.Message, op.Buf[:op.Message.Len])
		} else if !errors.Is(op.Err, context.Canceled) && e.peer.Err() != nil && e.peer.Activity().Unreceived == 0 || e.closing {
			return
		}
		e.After(pick(e.randomRun, 0, 0, 0, 0, e.UpTo(5*time.Millisecond)), func() { e.actor.Do(func() { e.postReceive(op) }) })
	}
	e.postReceive(op)
}

func (e *end) postReceive(op *engine.Op) {
	if e.Chance(0.1) {
		e.cancelSoon(op)
	}
	e.actor.Root().Post(op)
}

func (e *end) received(got engine.Message, data []byte) {
	sender := e.far
	if got.From != e.peer || got.Tag < e.expected || got.Tag >= uint64(len(sender.messages)) {
		e.failf("%s got message %d out of order, or twice", e.name, got.Tag)
	}
	e.logf("%s receives %d", e.name, got.Tag)
	m := sender.messages[got.Tag]
	m.delivered, e.expected = true, got.Tag+1
	if !bytes.Equal(data, m.data) || got.Data != ^got.Tag {
		e.failf("%s got message %d damaged", e.name, got.Tag)
	}
	for _, a := range sender.accesses[:m.after] {
		// One that notifies ends when its message has gone, a little after its write.
		if a.op.Pending() && (a.op.Kind != engine.WriteNotify || !a.placed() && !a.frozen) {
			e.failf("%s got message %d before %s had ended", e.name, got.Tag, a.name)
		}
	}
	if a := m.notifies; a != nil && !a.placed() {
		e.failf("%s got message %d without its write", e.name, got.Tag)
	}
}

// expose opens memory at the far end, and perhaps closes it at a bad moment.
func (e *end) expose(memory []byte, rights region.Access, closed func()) (region.Key, []error) {
	owner := e.far.actor
	r, err := owner.Register(memory, rights, nil)
	if err != nil {
		e.failf("%v", err)
	}
	key := region.NewKey(r.Ref, uint64(len(memory)), rights)
	if !e.Chance(0.08) {
		return key, nil
	}
	e.After(e.UpTo(300*time.Microsecond), func() { owner.Do(func() { owner.Deregister(r, closed) }) })
	return key, []error{region.ErrBadKey}
}

func (e *end) newAccess(kind string) *access {
	a := &access{name: fmt.Sprintf("%s's %s %d", e.name, kind, len(e.accesses))}
	e.accesses = append(e.accesses, a)
	return a
}

func (e *end) write() { e.postWrite("write", e.data(), engine.Request{Kind: engine.Write}, nil) }

// relay posts each long write as the last ends, while stragglers of that are still on their way.
func (e *end) relay() {
	e.postWrite("write", e.dataOf(17<<10+e.IntN(8<<10)), engine.Request{Kind: engine.Write}, func(*engine.Op) {
		e.actor.Do(func() {
			if e.usable() && e.Chance(0.7) {
				e.relay()
			}
		})
	})
}

func (e *end) writeNotify() {
	data := e.data()
	m, tag := e.newMessage(data[:min(len(data), engine.MaxEager)])
	m.notifies = e.postWrite("write-notify", e.data(), engine.Request{Kind: engine.WriteNotify, Tag: tag, Data: ^tag, Msg: m.data}, m.outcome)
}

func (e *end) postWrite(name string, data []byte, r engine.Request, done func(*engine.Op)) *access {
	a := e.newAccess(name)
	a.data = data
	a.target = filled(len(a.data), blank)
	var may []error
	r.Key, may = e.expose(a.target, region.Write, func() { a.freeze(e.randomRun, "its region was closed") })
	r.Buf = bytes.Clone(a.data)
	a.op = e.post(name, r, func(op *engine.Op) {
		if fill(op.Buf, poison); done != nil {
			done(op)
		}
		switch {
		case op.Err == nil && !a.placed():
			e.failf("%s completed, but is not there", a.name)
		case op.Err == nil && !a.frozen:
			fill(a.target, reused)
			a.freeze(e.randomRun, "it had completed")
		case op.Err != nil && !op.InDoubt:
			if !bytes.Equal(a.target, filled(len(a.target), blank)) {
				e.failf("%s failed without doubt, but wrote: %v", a.name, op.Err)
			}
			a.freeze(e.randomRun, "it had failed without doubt")
		}
	}, may...)
	return a
}

func (a *access) placed() bool {
	return bytes.Equal(a.target, a.data) || a.target[0] == reused
}

func (a *access) freeze(s *randomRun, why string) {
	if !a.frozen && a.target != nil {
		a.frozen = true
		s.watch(a.target, "the target of %s, after %s", a.name, why)
	}
}

func (e *end) freezeTargets(why string) {
	for _, a := range e.accesses {
		a.freeze(e.randomRun, why)
	}
}

// auditTarget sees that a write in doubt left only its own bytes.
func (a *access) auditTarget(s *randomRun) {
	if len(a.target) == 0 || a.placed() {
		return
	}
	for i, b := range a.target {
		if b != blank && b != a.data[i] {
			s.failf("%s wrote %#x at %d", a.name, b, i)
		}
	}
}

func (e *end) read() {
	a, data := e.newAccess("read"), e.data()
	source := bytes.Clone(data)
	if len(data) < 4096 && e.Chance(0.7) {
		source = shared(e.far.actor.Process, data)
	}
	key, may := e.expose(source, region.Read, func() { fill(source, poison) })
	a.op = e.post("read", engine.Request{Kind: engine.Read, Key: key, Buf: filled(len(data), blank)}, func(op *engine.Op) {
		switch {
		case op.Err == nil && !bytes.Equal(op.Buf, data), bytes.IndexByte(op.Buf, poison) >= 0:
			e.failf("%s got the wrong bytes", a.name)
		case op.Err != nil && !op.InDoubt && !bytes.Equal(op.Buf, filled(len(data), blank)):
			e.failf("%s failed without doubt, but filled its buffer", a.name)
		}
		fill(op.Buf, poison)
		e.watch(op.Buf, "the buffer of %s, after it had ended", a.name)
	}, may...)
}

func (e *end) counterKey() region.Key {
	if e.counter == nil {
		word := make([]byte, 8)
		if e.Chance(0.7) {
			word = shared(e.far.actor.Process, word)
		}
		var err error
		if e.counter, err = e.far.actor.Register(word, region.Atomic, nil); err != nil {
			e.failf("%v", err)
		}
	}
	return region.NewKey(e.counter.Ref, 8, region.Atomic)
}

func (e *end) fetchAdd() {
	a := e.newAccess("fetch-add")
	e.mayAdded++
	a.op = e.post("fetch-add", engine.Request{Kind: engine.FetchAdd, Key: e.counterKey(), Operand: 1}, func(op *engine.Op) {
		switch {
		case op.Err == nil && e.fetched[op.Value]:
			e.failf("%s fetched %d again", a.name, op.Value)
		case op.Err == nil:
			e.fetched[op.Value] = true
			e.added++
		}
		if !op.InDoubt {
			e.mayAdded--
		}
	})
}

func (e *end) flush() {
	before := e.accesses
	e.post("flush", engine.Request{Kind: engine.Flush}, func(op *engine.Op) {
		for _, a := range before {
			if op.Err != nil {
				return
			}
			if a.op.Pending() {
				e.failf("%s flushed before %s had ended", e.name, a.name)
			}
			a.freeze(e.randomRun, "a later flush")
		}
	})
}

// mistake uses a wrong token, which must fail alone.
func (e *end) mistake() {
	a, key := e.newAccess("mistake"), e.counterKey()
	ref, _, _ := key.Parts()
	ref.Token[e.IntN(len(ref.Token))] ^= 1 << e.IntN(8)
	a.op = e.post("mistake", engine.Request{Kind: engine.FetchAdd, Key: region.NewKey(ref, 8, region.Atomic), Operand: 1 << 32}, func(op *engine.Op) {
		if op.Err == nil {
			e.failf("%s succeeded", a.name)
		}
	}, region.ErrBadKey)
}
