package bench

import (
	"cmp"
	"context"
	"encoding/binary"

	"github.com/xfab-io/xfab/fabric"
)

// An answerer is the server's side of one flow.
type answerer interface {
	// answer serves one pass, up to the client's empty message.
	answer(ctx context.Context) error
	// verdict is the first wrong byte or count so far. It does not stop the
	// pass, so that the client gets to hear of it.
	verdict() error
	close()
}

type findings struct{ first error }

func (f *findings) note(err error) { f.first = cmp.Or(f.first, err) }
func (f *findings) verdict() error { return f.first }

// echoer answers a ping-pong.
type echoer struct {
	flow
	findings
	buf       []byte
	scattered *scatteredEcho
}

func newEchoer(l flow) *echoer {
	buf := touch(make([]byte, l.spec.Size))
	return &echoer{flow: l, buf: buf, scattered: l.newScatteredEcho(buf, buf)}
}

func (e *echoer) close() { e.scattered.close() }

// The client inspects the echo, which has been both ways.
func (e *echoer) answer(ctx context.Context) error {
	for s := e.scattered; s != nil; {
		if m, err := s.do(ctx, &s.receive); err != nil || m.Len == 0 {
			return err
		}
		if _, err := s.do(ctx, &s.send); err != nil {
			return err
		}
	}
	for {
		m, err := e.ep.Recv(ctx, e.match(), e.buf)
		if err != nil || m.Len == 0 {
			return err
		}
		if err := e.peer.Send(ctx, e.tag, e.buf[:m.Len]); err != nil {
			return err
		}
	}
}

// sink receives a stream of messages, with a window of receives always posted.
type sink struct {
	flow
	findings
	queue *fabric.Queue
	buf   []byte
	ops   []fabric.Op
	ended []fabric.Completion
	// posted counts the receives. places holds each slot's place among them, and
	// passes how many of those took the end of a pass.
	posted, passes uint64
	places         []uint64
}

func newSink(l flow) *sink {
	window := l.spec.Window
	s := &sink{
		flow: l, queue: l.ep.NewQueue(), buf: touch(make([]byte, l.spec.flowBytes())),
		ops: make([]fabric.Op, window), ended: make([]fabric.Completion, window), places: make([]uint64, window),
	}
	for i := range s.ops {
		s.ops[i] = fabric.Op{Kind: fabric.OpRecv, Match: l.match()}
		s.aim(&s.ops[i], i%l.spec.slots())
	}
	s.queue.Post(s.ops...)
	return s
}

func (s *sink) close() { _ = s.queue.Close() } // cancels the spare receives

// aim makes op the next receive, into the given slot.
func (s *sink) aim(op *fabric.Op, slot int) {
	op.ID = uint64(slot)
	s.setBuffer(op, s.slot(s.buf, slot))
	s.places[slot] = s.posted
	s.posted++
}

func (s *sink) answer(ctx context.Context) error {
	// Long messages may end out of order, so the pass's end can overtake them.
	for ended, total := false, uint64(0); !ended || s.seq < total; {
		n, err := s.queue.Wait(ctx, s.ended)
		if err != nil {
			return err
		}
		for i := range s.ended[:n] {
			c := &s.ended[i]
			switch {
			case c.Err != nil:
				return c.Err
			case c.Message.Len == 0:
				ended, total = true, c.Message.Data
			case c.Message.Len != s.spec.Size:
				s.note(mismatch("a message of %d bytes has %d", s.spec.Size, c.Message.Len))
				s.seq++
			default:
				s.seq++
			}
			if s.spec.Verify {
				slot := int(c.ID)
				s.note(s.data.check(s.slot(s.buf, slot)[:c.Message.Len], s.position(s.places[slot]-s.passes)))
				s.aim(&s.ops[i], slot)
			}
		}
		s.queue.Post(s.ops[:n]...)
		if ended && s.seq > total {
			s.note(mismatch("%d messages were sent and %d arrived", total, s.seq))
		}
	}
	s.passes++
	return nil
}

// target owns the memory of an RMA flow. It takes no part but to inspect it.
type target struct {
	flow
	findings
	memory []byte
	inbox  [noteSize]byte
}

func (t *target) close() {}

func (t *target) answer(ctx context.Context) error {
	for {
		m, err := t.ep.Recv(ctx, t.match(), t.inbox[:])
		if err != nil {
			return err
		}
		if m.Len == 0 {
			t.inspectWords(m.Data)
			return nil
		}
		first, n := binary.LittleEndian.Uint64(t.inbox[:]), binary.LittleEndian.Uint64(t.inbox[wordSize:])
		if m.Len != noteSize || t.spec.Op != Write || n > uint64(t.spec.slots()) {
			return errOutOfStep
		}
		for i := range n {
			t.note(t.data.check(t.slot(t.memory, int(i)), t.position(first+i)))
		}
		if err := t.peer.Send(ctx, t.tag, nil); err != nil {
			return err
		}
	}
}

// inspectWords checks that verified atomics, which each add one, took effect once.
func (t *target) inspectWords(want uint64) {
	if !t.spec.Verify || !t.spec.Op.onWord() {
		return
	}
	var sum uint64
	for i := range t.spec.slots() {
		sum += binary.LittleEndian.Uint64(t.slot(t.memory, i))
	}
	if sum != want {
		t.note(mismatch("%d atomics have added %d", want, sum))
	}
}
