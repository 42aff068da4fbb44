package rpc

import (
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync/atomic"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/rma"
)

// quickHandler is about what a hand-off to another goroutine costs.
const quickHandler = 4 * time.Microsecond

// method is a handler, and what is known of its speed.
type method struct {
	name    string
	handler Handler
	mean    atomic.Int64 // a moving one, of its running time
	overdue atomic.Int32 // calls that held up the receiver, and are still running
}

func newMethod(name string, h Handler) *method {
	m := &method{name: name, handler: h}
	m.mean.Store(int64(2 * quickHandler))
	return m
}

func (m *method) quick() bool { return m.mean.Load() < int64(quickHandler) && m.overdue.Load() == 0 }

// took may lose one of two samples that come at once.
func (m *method) took(d time.Duration) {
	const weight, longest = 256, 100 * time.Millisecond
	mean := m.mean.Load()
	m.mean.Store(mean + (int64(min(d, longest))-mean)/weight)
}

// slot holds a call from its request until its answer has left.
type slot struct {
	queue *fabric.Queue
	opID  uint64

	callKey
	method *method
	ctx    *callContext
	start  time.Duration
	// The request is long bytes at key, or else here.
	long    int
	key     rma.Key
	request []byte

	answer, body []byte // body follows a longReply
	unsent       int    // of those two
}

// run runs the handler, on the receiver's goroutine if r is not nil. It reports whether
// that is still the receiver, and then leaves the reply to it.
func (s *slot) run(r *receiver) (stillReceiver bool) {
	start, returned := s.start, false
	defer func() {
		if !returned {
			s.crashed(recover())
		}
		s.ctx.end()
		s.method.took(now() - start)
		switch {
		case r == nil:
		case !r.heldSince.CompareAndSwap(int64(start), -int64(start)):
			s.method.overdue.Add(-1)
		case returned:
			stillReceiver = true
			return
		default:
			// After a Goexit this goroutine cannot go on, so it passes the job on either way.
			// The reply goes with the job, to leave before the answer to any cancelCall.
			r.ops = s.appendReply(r.ops)
			go r.run()
			return
		}
		var ops [2]fabric.Op
		s.queue.Post(s.appendReply(ops[:0])...)
	}()
	request := s.request
	if s.long > 0 {
		if request = make([]byte, s.long); s.from.Read(s.ctx, s.key, 0, request) != nil {
			s.answer, returned = append(s.answer[:0], unreadable), true
			return false
		}
	}
	if r == nil {
		start = now()
	}
	// A long reply must not fit here, where its length will be written.
	reply := s.answer[1:1:min(cap(s.answer), maxMessage)]
	s.setAnswer(s.method.handler(s.ctx, s.from, request, reply))
	returned = true
	return false
}

func (s *slot) setAnswer(reply []byte, err error) {
	switch {
	case err != nil:
		s.fail(err.Error())
	case len(reply) > MaxSize:
		s.fail(errTooLong.text)
	case len(reply) >= maxMessage:
		s.answer, s.body = le.AppendUint64(append(s.answer[:0], longReply), uint64(len(reply))), reply
	default:
		s.answer = append(append(s.answer[:0], shortReply), reply...)
	}
}

func (s *slot) fail(text string) {
	s.answer = append(append(s.answer[:0], failed), text[:min(len(text), maxMessage-1)]...)
}

// crashed fails the call of a handler that did not return.
func (s *slot) crashed(value any) {
	slog.Error("xfab: an rpc handler panicked", "method", s.method.name, "peer", s.from.Addr(), "panic", value, "stack", string(debug.Stack()))
	s.fail(fmt.Sprint("panic: ", value))
}

func (s *slot) appendReply(ops []fabric.Op) []fabric.Op {
	s.unsent, ops = 1, append(ops, send(s.opID, s.from, s.id, s.answer))
	if s.body != nil {
		s.unsent, ops = 2, append(ops, send(s.opID, s.from, s.id|bodyTag, s.body))
	}
	return ops
}
