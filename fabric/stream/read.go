package stream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/xfab-io/xfab/fabric"
)

var errBadPiece = errors.New("the other side broke the stream's format; check that it runs a released version of xfab")

// reader is the receiving half of a Conn. Short pieces that Read has not asked
// for wait in the endpoint, whose credit then holds the writer back.
type reader struct {
	deadline deadline
	// fetched is whether a piece has come since the last Write.
	fetched atomic.Bool

	mu     sync.Mutex
	offset uint64         // how many bytes have been received
	full   bool           // the last piece was, so more is likely to have arrived
	buffer []byte         // takes a piece when Read's slice might be too short for it
	rest   []byte         // what Read has yet to take of the latest piece
	err    error          // what follows rest, for good
	long   *receiveWindow // nil until the first provisional piece
}

// Read implements net.Conn. It returns io.EOF only if the other side ended the
// stream by Close or CloseWrite, so one that is cut short never looks whole.
func (c *Conn) Read(p []byte) (int, error) {
	r := &c.in
	r.mu.Lock()
	defer r.mu.Unlock()
	ctx := r.deadline.context()
	if ctx.Err() != nil {
		return 0, c.fail("read", context.Cause(ctx))
	}
	if len(p) == 0 {
		return 0, nil
	}
	for len(r.rest) == 0 {
		switch r.long.release(); {
		case r.err != nil:
			return 0, r.err
		case r.long.active():
			if err := c.receiveLong(ctx); err != nil {
				return 0, c.fail("read", err)
			}
			continue
		}
		into := p
		if len(p) < maxPiece {
			if r.buffer == nil {
				r.buffer = make([]byte, maxPiece)
			}
			into = r.buffer
		}
		fresh, err := c.receive(ctx, into[:maxPiece])
		switch {
		case err != nil:
			return 0, c.fail("read", err)
		case len(p) < maxPiece:
			r.rest = fresh
		case len(fresh) > 0:
			return copy(p, fresh), nil // it is there already, unless the piece repeated some
		}
	}
	n := copy(p, r.rest)
	if r.rest = r.rest[n:]; len(r.rest) == 0 {
		r.rest = nil
		r.long.release()
	}
	return n, nil
}

// giveWay lets other goroutines run before this one polls. A caller that reads
// again without having answered has probably woken another to do so, as gRPC and
// net/http do, and Go queues that one behind the caller.
func (r *reader) giveWay() {
	const handOffs = 4 // such a chain may also yield by itself
	for n := 0; n < handOffs && !r.full && r.fetched.Load(); n++ {
		runtime.Gosched()
	}
}

func (c *Conn) anyPiece() fabric.Match { return fabric.Match{From: c.peer, Ignore: fabric.AnyTag} }

// receive puts the next piece, a short one, into buf, and returns what is new in it.
func (c *Conn) receive(ctx context.Context, buf []byte) ([]byte, error) {
	r := &c.in
	r.giveWay()
	m, err := c.ep.Recv(ctx, c.anyPiece(), buf)
	switch {
	case errors.Is(err, fabric.ErrTruncated):
		r.err = c.fail("read", errBadPiece)
		return nil, nil
	case err != nil:
		return nil, explain(ctx, endedEarly(err))
	case m.Tag&provisional != 0:
		if r.long == nil {
			r.long = &receiveWindow{window: window{queue: c.ep.NewQueue()}}
			// Without Close the pieces would count against sharedBytes for good. discard may block.
			runtime.AddCleanup(c, func(l *receiveWindow) { go l.discard() }, r.long)
		}
		r.long.announced = true
	}
	return c.accept(m.Tag, buf[:m.Len]), nil
}

func endedEarly(err error) error {
	if errors.Is(err, fabric.ErrPeerClosed) {
		return fmt.Errorf("%w: %w", io.ErrUnexpectedEOF, err)
	}
	return err
}

// accept returns what is new in a piece.
func (c *Conn) accept(tag uint64, piece []byte) []byte {
	r, start := &c.in, tag&^(lastPiece|provisional)
	if start > r.offset {
		if tag&provisional == 0 {
			r.err = c.fail("read", errBadPiece)
		}
		return nil
	}
	r.fetched.Store(true)
	r.full = len(piece) >= maxPiece
	if tag&lastPiece != 0 {
		r.err = io.EOF
	}
	piece = piece[min(r.offset-start, uint64(len(piece))):]
	r.offset += uint64(len(piece))
	return piece
}

// discard frees what Close has left unread.
func (r *reader) discard() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.rest = nil; r.long != nil {
		r.long.discard()
	}
}
