package stream

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"github.com/xfab-io/xfab/fabric"
)

// A write is normally sent at once, by its caller. In a burst, small writes are
// held instead until a goroutine gets to send them together. No timer is involved.
const (
	smallWrite = 1 << 10
	// A burst is burstWrites small writes, each within burstGap of the last, with
	// nothing received between them.
	burstWrites = 8
	burstGap    = 20 * time.Microsecond
)

var (
	errWriteClosed = fmt.Errorf("CloseWrite has ended the stream: %w", net.ErrClosed)
	epoch          = time.Now()
)

// writer is the sending half of a Conn.
type writer struct {
	deadline   deadline
	unfinished atomic.Int32 // calls of Write
	failed     atomic.Bool  // the last Write did

	// turn is a lock that a deadline can stop waiting for. It covers the rest.
	turn     chan struct{}
	offset   uint64      // how many bytes are known to be sent, or are in the window
	held     []byte      // what follows them: counted by Write, but not sent or sent in doubt
	flushing bool        // a goroutine is on its way to send held
	ending   bool        // nothing follows held
	ended    bool        // and the last piece is sent
	err      error       // why nothing more can be sent
	long     *sendWindow // nil until the first long Write

	streak    int           // small writes in quick succession
	lastWrite time.Duration // since epoch
}

// Write implements net.Conn. It waits while too much is unread, and a long one also
// while the reader is taking its bytes. Concurrent writes do not interleave.
func (c *Conn) Write(p []byte) (n int, err error) {
	w := &c.out
	w.unfinished.Add(1)
	defer w.unfinished.Add(-1)
	ctx := w.deadline.context()
	if err = w.take(ctx); err == nil {
		n, err = c.write(ctx, p)
		c.yield()
	}
	if failed := err != nil; failed != w.failed.Load() {
		w.failed.Store(failed)
	}
	return n, c.fail("write", explain(ctx, err))
}

// CloseWrite ends the stream in this direction: the other side reads io.EOF after
// what was written, and can still write. It waits as a Write would.
func (c *Conn) CloseWrite() error {
	ctx := c.out.deadline.context()
	err := c.out.take(ctx)
	if err == nil {
		c.out.ending = true
		err = c.flush(ctx)
		c.yield()
	}
	return c.fail("close", explain(ctx, err))
}

// take waits for the turn.
func (w *writer) take(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case w.turn <- struct{}{}: // much cheaper than the select below
		return nil
	default:
	}
	select {
	case w.turn <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// yield gives up the turn, and sees to it that what is held gets sent.
func (c *Conn) yield() {
	w := &c.out
	if w.owes() && !w.flushing && w.err == nil {
		w.flushing = true
		go func() {
			w.turn <- struct{}{}
			w.flushing = false
			_ = c.flush(context.Background()) // the next call finds it in w.err
			<-w.turn
		}()
	}
	<-w.turn
}

func (w *writer) owes() bool { return len(w.held) > 0 || w.ending && !w.ended }

func (c *Conn) write(ctx context.Context, p []byte) (n int, err error) {
	w := &c.out
	switch {
	case w.err != nil:
		return 0, w.err
	case w.ending:
		return 0, errWriteClosed
	}
	hold := c.inBurst(len(p))
	if !hold || len(w.held)+len(p) > maxPiece {
		if err := c.flush(ctx); err != nil {
			return 0, err
		}
	}
	if hold {
		w.held = append(w.held, p...)
		return len(p), nil
	}
	if len(p) >= longWrite && (buffered.Load() < sharedBytes || c.reap()) {
		return c.writeLong(ctx, p)
	}
	for n < len(p) && err == nil {
		piece := p[n:min(n+maxPiece, len(p))]
		switch err = c.send(ctx, 0, piece); {
		case err == nil:
			n += len(piece)
		case w.err == nil && errors.Is(err, fabric.ErrInDoubt):
			// The reader may have it, so it must count as written. It is sent again.
			w.held = append(w.held, piece...)
			n += len(piece)
		}
	}
	if w.streak > 0 {
		w.lastWrite = time.Since(epoch) // the time spent sending is no gap
	}
	return n, err
}

// inBurst counts a write, and tells whether to hold it. An exchange of requests
// and replies never gets as far as the clock.
func (c *Conn) inBurst(size int) bool {
	w := &c.out
	if c.in.fetched.Swap(false) || size > smallWrite {
		w.streak = 0
		return false
	}
	now := time.Since(epoch)
	if now-w.lastWrite > burstGap {
		w.streak = 0
	}
	w.streak, w.lastWrite = min(w.streak+1, burstWrites+1), now
	return w.streak > burstWrites
}

// flush sends what is held, and the stream's end if that is due.
func (c *Conn) flush(ctx context.Context) error {
	w := &c.out
	if w.err != nil || !w.owes() {
		return w.err
	}
	var flags uint64
	if w.ending {
		flags = lastPiece
	}
	if err := c.send(ctx, flags, w.held); err != nil {
		return err
	}
	w.held, w.ended = w.held[:0], w.ending
	if w.streak > 0 {
		w.lastWrite = time.Since(epoch)
	}
	return nil
}

func (c *Conn) send(ctx context.Context, flags uint64, piece []byte) error {
	w := &c.out
	if c.reap() {
		defer w.long.post()
		return c.enqueue(ctx, flags, piece, false)
	}
	err := c.sendNow(ctx, w.offset|flags, piece)
	if err == nil {
		w.offset += uint64(len(piece))
	}
	return err
}

// sendNow sends a short piece past the window.
func (c *Conn) sendNow(ctx context.Context, tag uint64, piece []byte) error {
	w := &c.out
	if w.err != nil {
		return w.err
	}
	err := c.peer.Send(ctx, tag, piece)
	if w.long != nil {
		w.long.announced = err == nil && tag&provisional != 0
	}
	if err != nil && !errors.Is(err, context.Canceled) {
		w.err = err
	}
	return err
}
