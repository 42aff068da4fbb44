package rpc

import (
	"errors"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/rma"
)

// One goroutine at a time is the receiver. A hand-off to another would double a
// round trip, so it runs the handlers that have proved quick itself, and sends their
// replies together. If one is slow after all, watch passes the job to a new goroutine.

const (
	// receives are kept posted, with the IDs from 0 up. A slot's ID is above them.
	receives = 128
	// noticeBit is set in the ID of a notice.
	noticeBit = 1 << 63
	// maxBatch replies fill a packet or two. Holding more would keep the client idle.
	maxBatch = 32

	// lookEvery is long, as on a busy host each look lets the kernel run something else.
	lookEvery = 4 * time.Millisecond
	// overdue is how long a handler has held the receiver when watch steps in.
	overdue = 200 * time.Microsecond
	// idleLooks in a row that find no new call put watch to sleep.
	idleLooks = 8
)

var notices = [...]byte{
	running: running, notRunning: notRunning, noMethod: noMethod, overloaded: overloaded, draining: draining, unreadable: unreadable,
}

type callKey struct {
	from *fabric.Peer
	id   uint64
}

type receiver struct {
	*Server
	maxCalls int
	buffers  [receives][]byte
	batch    [2 * receives]fabric.Completion
	unread   []fabric.Completion
	ops      []fabric.Op // yet to be posted
	replies  int         // among them

	slots, free []*slot
	// detached has the calls that run on goroutines of their own, for cancelling.
	detached  map[callKey]*slot
	spawned   bool // since the last wait
	longBytes int

	notices    map[uint64]*fabric.Peer // the unsent ones, by ID
	backlog    map[*fabric.Peer]int    // how many of those each client has
	lastNotice uint64

	// heldSince is when the receiver began to run current, or negative once that has
	// returned. Whoever swaps its sign is the receiver from then on.
	current   *slot
	heldSince atomic.Int64
	watching  atomic.Bool
	wake      chan struct{}
}

func newReceiver(s *Server, maxCalls int) *receiver {
	r := &receiver{Server: s, maxCalls: maxCalls, detached: map[callKey]*slot{}, wake: make(chan struct{}, 1)}
	r.notices, r.backlog = map[uint64]*fabric.Peer{}, map[*fabric.Peer]int{}
	const stride = maxMessage + 64 // so that their starts do not compete for one set of the cache
	memory := make([]byte, receives*stride)
	for i := range r.buffers {
		r.buffers[i] = memory[i*stride:][:maxMessage]
		r.receive(uint64(i))
	}
	return r
}

func (r *receiver) receive(id uint64) {
	r.ops = append(r.ops, fabric.Op{Kind: fabric.OpRecv, ID: id, Match: fabric.Match{Ignore: fabric.AnyTag}, Buf: r.buffers[id]})
}

func (r *receiver) run() {
	for {
		for len(r.unread) > 0 {
			c := &r.unread[0]
			if r.unread = r.unread[1:]; c.Kind == fabric.OpSend {
				r.sent(c.ID)
			} else if !r.received(c) {
				return
			}
		}
		if r.post(); r.draining.Load() && len(r.free) == len(r.slots) {
			r.finishDrain()
			return
		}
		if r.spawned {
			r.spawned = false
			runtime.Gosched() // Wait would spin with them queued behind it.
		}
		n, err := r.queue.Wait(r.running, r.batch[:])
		if err != nil || r.running.Err() != nil {
			r.stop(err)
			return
		}
		r.unread = r.batch[:n]
	}
}

func (r *receiver) post() {
	if len(r.ops) > 0 {
		r.queue.Post(r.ops...)
		r.ops, r.replies = r.ops[:0], 0
	}
}

// received takes one message, and reports whether this goroutine is still the receiver.
func (r *receiver) received(c *fabric.Completion) bool {
	if errors.Is(c.Err, fabric.ErrClosed) && c.Message.From == nil {
		r.stop(c.Err)
		return false
	}
	var s *slot
	if c.Err == nil {
		s = r.admit(callKey{c.Message.From, c.Message.Tag}, r.buffers[c.ID][:c.Message.Len])
	}
	if r.receive(c.ID); s == nil {
		return true
	}
	if s.long > 0 || !s.method.quick() {
		r.detached[s.callKey], r.spawned = s, true
		go s.run(nil)
		return true
	}
	r.current = s
	r.heldSince.Store(int64(s.start))
	if !r.watching.Load() && !r.watching.Swap(true) {
		select {
		case r.wake <- struct{}{}:
		default:
		}
	}
	if !s.run(r) {
		return false
	}
	if r.ops, r.replies = s.appendReply(r.ops), r.replies+1; r.replies == maxBatch {
		r.post()
	}
	return true
}

// admit returns the slot of a call that is to run. It answers any other message itself.
func (r *receiver) admit(k callKey, message []byte) *slot {
	if len(message) == 1 && message[0] == cancelCall {
		state := notRunning
		if s := r.detached[k]; s != nil {
			s.ctx.end()
			state = running
		}
		r.notify(callKey{k.from, k.id | ackTag}, state)
		return nil
	}
	req, ok := parseRequest(message)
	var key rma.Key
	if req.long {
		var err error
		key, err = rma.ParseKey(req.body)
		ok = err == nil && 0 < key.Len() && key.Len() <= MaxSize
	}
	switch m := (*r.methods.Load())[string(req.method)]; {
	case !ok:
		r.notify(k, unreadable)
	case r.draining.Load():
		r.notify(k, draining)
	case m == nil:
		r.notify(k, noMethod)
	case len(r.slots)-len(r.free) >= r.maxCalls || r.longBytes+int(key.Len()) > maxLongBytes:
		r.notify(k, overloaded)
	default:
		s := r.takeSlot()
		s.callKey, s.method, s.start = k, m, now()
		s.key, s.long, s.request = key, int(key.Len()), append(s.request[:0], req.body...)
		s.ctx = newCallContext(r.Server, k.from, s.start, req.timeout)
		r.longBytes += s.long
		return s
	}
	return nil
}

func (r *receiver) takeSlot() *slot {
	if n := len(r.free) - 1; n >= 0 {
		s := r.free[n]
		r.free = r.free[:n]
		return s
	}
	s := &slot{queue: r.queue, opID: receives + uint64(len(r.slots)), answer: make([]byte, 1, 256)}
	r.slots = append(r.slots, s)
	return s
}

// notify sends a message that is only its kind.
func (r *receiver) notify(k callKey, kind byte) {
	if len(r.notices) >= mostNotices {
		worst := k.from // which, without a place for its notice, must not wait for ever
		for p, n := range r.backlog {
			if n > r.backlog[worst] && len(r.notices) < mostNotices+spareNotices {
				worst = p
			}
		}
		go worst.Close() // It is not taking its answers.
		if r.spawned = true; worst == k.from {
			return
		}
	}
	r.lastNotice++
	id := noticeBit | r.lastNotice
	r.notices[id] = k.from
	r.backlog[k.from]++
	r.ops = append(r.ops, send(id, k.from, k.id, notices[kind:kind+1]))
}

// sent takes the completion of an answer. One that failed was for a client that is gone.
func (r *receiver) sent(id uint64) {
	if id&noticeBit != 0 {
		to := r.notices[id]
		delete(r.notices, id)
		if r.backlog[to]--; r.backlog[to] == 0 {
			delete(r.backlog, to)
		}
		return
	}
	s := r.slots[id-receives]
	if s.unsent--; s.unsent > 0 {
		return
	}
	if len(r.detached) > 0 {
		delete(r.detached, s.callKey)
	}
	r.longBytes -= s.long
	s.from, s.ctx, s.body = nil, nil, nil
	r.free = append(r.free, s)
}

// watch replaces a receiver that a handler holds up, until the server stops.
func (r *receiver) watch() {
	timer := time.NewTimer(lookEvery)
	defer timer.Stop()
	var last int64
	for idle := 0; ; idle++ {
		select {
		case <-timer.C:
		case <-r.wake:
		case <-r.running.Done():
			return
		}
		since := r.heldSince.Load()
		if since > 0 && now()-time.Duration(since) > overdue && r.heldSince.CompareAndSwap(since, -since) {
			r.current.method.overdue.Add(1)
			r.detached[r.current.callKey] = r.current
			go r.run()
		}
		if since != last || since > 0 {
			last, idle = since, 0
		}
		// A call that starts just now either sees the flag cleared, or is seen.
		if idle >= idleLooks {
			if r.watching.Store(false); r.heldSince.Load() == last || r.watching.Swap(true) {
				continue
			}
		}
		timer.Reset(lookEvery)
	}
}

var origin = time.Now().Add(-time.Second)

// now reads the monotonic clock alone, and is positive.
func now() time.Duration { return time.Since(origin) }

// send does not wait for other calls' reads and writes. Those of its own have ended.
func send(id uint64, to *fabric.Peer, tag uint64, data []byte) fabric.Op {
	return fabric.Op{Kind: fabric.OpSend, ID: id, Peer: to, Tag: tag, Buf: data, Unordered: true}
}
