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

// reader is the receiving half of a Conn. Nothing reads ahead: what Read has not
// asked for waits in the endpoint, whose credit then holds the writer back.
type reader struct {
	deadline deadline
	// fetched is whether a piece has come since the last Write.
	fetched atomic.Bool

	mu     sync.Mutex
	offset uint64 // how many bytes have been received
	full   bool   // the last piece was, so more is likely to have arrived
	buffer []byte // takes a piece when Read's slice might be too short for it
	rest   []byte // what Read has yet to take of buffer
	err    error  // what follows rest, for good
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
		if r.err != nil {
			return 0, r.err
		}
		into := p
		if len(p) < maxPiece {
			if r.buffer == nil {
				r.buffer = make([]byte, maxPiece)
			}
			into = r.buffer
		}
		n, err := c.receive(ctx, into[:maxPiece])
		switch {
		case err != nil:
			return 0, c.fail("read", err)
		case len(p) < maxPiece:
			r.rest = into[:n]
		case n > 0:
			return n, nil
		}
	}
	n := copy(p, r.rest)
	r.rest = r.rest[n:]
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

// receive puts what is new in the next piece at the start of buf.
func (c *Conn) receive(ctx context.Context, buf []byte) (int, error) {
	r := &c.in
	r.giveWay()
	m, err := c.ep.Recv(ctx, fabric.Match{From: c.peer, Ignore: fabric.AnyTag}, buf)
	start := m.Tag &^ lastPiece
	switch {
	case err == nil && start <= r.offset:
	case err == nil || errors.Is(err, fabric.ErrTruncated):
		r.err = c.fail("read", errBadPiece)
		return 0, nil
	case errors.Is(err, fabric.ErrPeerClosed):
		return 0, fmt.Errorf("%w: %w", io.ErrUnexpectedEOF, err)
	default:
		return 0, explain(ctx, err)
	}
	r.fetched.Store(true)
	r.full = m.Len == maxPiece
	if m.Tag&lastPiece != 0 {
		r.err = io.EOF
	}
	n := m.Len
	if repeated := r.offset - start; repeated > 0 {
		n = copy(buf, buf[min(repeated, uint64(n)):n])
	}
	r.offset += uint64(n)
	return n, nil
}
