package stream

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/xfab-io/xfab/fabric"
)

// A long piece takes the fabric's path for bulk, but moves only once the reader asks for it.
// So the writer keeps it until then, and whatever follows it, in a window.
const longWrite = 128 << 10

// The window holds copies, so that Write need not wait. But where pieces are taken at once a
// copy costs more than the wait, and Write lends its own bytes instead.
const (
	// If no piece is taken for stallTimeout, Write copies after all, and so do those of the next stallPause.
	stallTimeout, stallPause = 10 * time.Millisecond, time.Second
	// Those of the next slowPause copy if fewer than lendSpeed bytes were taken a nanosecond.
	lendSpeed, slowPause = 2, 20 * time.Millisecond
)

// sendWindow is covered by the writer's turn.
type sendWindow struct {
	window
	// announced is whether the latest piece was provisional, so that the next may be long.
	announced bool
	// lent counts the pieces that lie in the caller's memory.
	lent int
	// copyUntil is when lending may be tried again, since epoch.
	copyUntil time.Duration
	// reaping is whether a timer will free the pieces that are taken after the last Write.
	reaping bool
}

// writeLong returns how much of p it has put in the window.
func (c *Conn) writeLong(ctx context.Context, p []byte) (n int, err error) {
	w := &c.out
	if w.long == nil {
		w.long = &sendWindow{window: window{queue: c.ep.NewQueue()}}
	}
	l := w.long
	if !l.announced {
		if err := c.sendNow(ctx, w.offset|provisional, nil); err != nil {
			return 0, err
		}
	}
	start, ahead := time.Since(epoch), l.bytes
	lend := c.mayLend(start)
	for piece := range slices.Chunk(p, maxLongPiece) {
		if err = c.enqueue(ctx, 0, piece, lend); err != nil {
			break
		}
		n += len(piece)
	}
	for l.post(); l.lent > 0 && err == nil; {
		err = c.awaitProgress(ctx, stallTimeout)
	}
	switch now := time.Since(epoch); {
	case errors.Is(err, errStalled):
		l.copyUntil, err = now+stallPause, nil
	case lend && int64(now-start)*lendSpeed > int64(ahead)+int64(n):
		l.copyUntil = now + slowPause
	}
	if l.lent > 0 {
		c.reclaim()
	}
	return n, cmp.Or(w.err, err)
}

// mayLend tells whether a piece posted now is likely to be taken well within stallTimeout.
func (c *Conn) mayLend(now time.Duration) bool {
	l := c.out.long
	if now < l.copyUntil || c.reap() && now-l.slots[0].posted > stallTimeout/2 {
		return false
	}
	return c.peer.Stats().RTT < stallTimeout/8
}

// enqueue waits for room, and makes a piece ready to post.
func (c *Conn) enqueue(ctx context.Context, flags uint64, piece []byte, lend bool) error {
	w, l := &c.out, c.out.long
	if w.err != nil {
		return w.err // a reap may just have discarded the window
	}
	for !l.hasRoom() {
		l.post()
		if err := c.awaitProgress(ctx, 0); err != nil {
			return err
		}
	}
	s := slot{tag: w.offset | flags | provisional, data: piece, posted: time.Since(epoch)}
	if lend {
		l.lent++
	} else {
		s.own()
	}
	l.ready = append(l.ready, c.sendOp(l.push(s), &s))
	w.offset += uint64(len(piece))
	if !l.reaping {
		c.reapAfter(stallTimeout)
	}
	return nil
}

func (c *Conn) sendOp(number uint64, s *slot) fabric.Op {
	return fabric.Op{Kind: fabric.OpSend, ID: number, Peer: c.peer, Tag: s.tag, Buf: s.data}
}

func (s *slot) own() {
	s.buffer = getBuffer(len(s.data))
	s.data = (*s.buffer)[:copy(*s.buffer, s.data)]
}

var errStalled = errors.New("the reader takes nothing")

// awaitProgress waits for a piece to end, and if timeout is not zero no longer than that.
func (c *Conn) awaitProgress(ctx context.Context, timeout time.Duration) error {
	l := c.out.long
	limited := ctx
	if timeout > 0 {
		var cancel context.CancelFunc
		limited, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	n, err := l.queue.Wait(limited, l.ended[:])
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return errStalled
	case errors.Is(err, context.Canceled):
		return err
	}
	c.retire(n, err)
	return c.out.err
}

// reap frees the pieces that have been taken, and reports whether any are left.
func (c *Conn) reap() bool {
	l := c.out.long
	for l != nil && len(l.slots) > 0 {
		n, err := l.queue.Poll(l.ended[:])
		if c.retire(n, err); n < len(l.ended) {
			return len(l.slots) > 0
		}
	}
	return false
}

// retire takes the outcome of a Wait or Poll. A piece counts only after all before it.
func (c *Conn) retire(n int, err error) {
	l := c.out.long
	for i := range l.ended[:n] {
		if l.end(&l.ended[i]); err == nil && !errors.Is(l.ended[i].Err, context.Canceled) {
			err = l.ended[i].Err
		}
	}
	for len(l.slots) > 0 && l.slots[0].done && l.slots[0].err == nil {
		if l.slots[0].buffer == nil {
			l.lent--
		}
		l.pop()
	}
	if err != nil {
		c.out.err, l.lent = err, 0
		l.discard()
	}
}

func (c *Conn) reapAfter(delay time.Duration) {
	w := &c.out
	w.long.reaping = true
	time.AfterFunc(delay, func() {
		w.turn <- struct{}{}
		if w.long.reaping = false; c.reap() {
			c.reapAfter(min(2*delay, time.Second))
		}
		<-w.turn
	})
}

// withdraw ends every operation. The pieces that are left may not have been taken.
func (c *Conn) withdraw() {
	l := c.out.long
	for i := range slices.Backward(l.slots) {
		l.queue.Cancel(l.first + uint64(i))
	}
	for slices.ContainsFunc(l.slots, func(s slot) bool { return !s.done }) {
		c.retire(l.queue.Wait(context.Background(), l.ended[:]))
	}
}

// reclaim replaces the lent pieces by copies.
func (c *Conn) reclaim() {
	l := c.out.long
	c.withdraw()
	for i := range l.slots {
		s := &l.slots[i]
		if s.done, s.err = false, nil; s.buffer == nil {
			s.own()
		}
		l.ready = append(l.ready, c.sendOp(l.first+uint64(i), s))
	}
	l.post()
	l.lent = 0
}

// drain returns once the other endpoint has all of the window. What its program is
// slow to read goes as short pieces, which that endpoint keeps for it.
// It calls progress whenever a piece has gone.
func (c *Conn) drain(progress func()) error {
	w, l := &c.out, c.out.long
	if l == nil {
		return w.err
	}
	defer l.discard()
	for len(l.slots) > 0 && c.awaitProgress(context.Background(), stallTimeout+4*c.peer.Stats().RTT) == nil {
		progress()
	}
	c.withdraw()
	for _, s := range l.slots {
		tag := s.tag &^ provisional
		for piece := range slices.Chunk(s.data, maxPiece) {
			if err := c.sendNow(context.Background(), tag&^lastPiece, piece); err != nil {
				return err
			}
			progress()
			tag += uint64(len(piece))
		}
		if tag&lastPiece != 0 {
			_ = c.sendNow(context.Background(), tag, nil) // w.err keeps the error
		}
	}
	return w.err
}
