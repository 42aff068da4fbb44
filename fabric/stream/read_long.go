package stream

import (
	"context"
	"errors"

	"github.com/xfab-io/xfab/fabric"
)

// receiveWindow reads ahead while pieces may be long, so that several are under way at once.
// It claims each to learn its length, and then receives it into a buffer of that size.
type receiveWindow struct {
	window
	// announced is whether the latest piece was provisional, and claiming whether a claim is posted.
	announced, claiming bool
	// taken is whether Read has the oldest piece.
	taken bool
}

// release frees the piece that Read has finished, if any.
func (l *receiveWindow) release() {
	if l != nil && l.taken {
		l.taken = false
		l.pop()
	}
}

// active tells whether the next piece comes from the window.
func (l *receiveWindow) active() bool { return l != nil && (l.announced || len(l.slots) > 0) }

// receiveLong makes what is new in the window's next piece the reader's rest.
func (c *Conn) receiveLong(ctx context.Context) error {
	r, l := &c.in, c.in.long
	for {
		if l.announced && !l.claiming && l.hasRoom() {
			l.claiming = true
			l.queue.Post(fabric.Op{Kind: fabric.OpClaim, Match: c.anyPiece()})
		}
		n, err := l.queue.Poll(l.ended[:])
		switch {
		case n > 0:
		case len(l.ready) > 0:
			l.post()
		case len(l.slots) > 0 && l.slots[0].done:
			c.takeOldest()
			return nil
		case len(l.slots) == 0 && !l.announced:
			return nil
		case err == nil:
			r.giveWay()
			n, err = l.queue.Wait(ctx, l.ended[:])
		}
		if err != nil {
			return explain(ctx, err)
		}
		for i := range l.ended[:n] {
			if l.ended[i].Kind == fabric.OpClaim {
				l.claimed(&l.ended[i])
			} else {
				l.end(&l.ended[i])
			}
		}
	}
}

func (l *receiveWindow) claimed(c *fabric.Completion) {
	m := c.Message
	l.claiming, l.announced = false, c.Err == nil && m.Tag&provisional != 0
	if c.Err != nil {
		return // a plain receive will meet the same error
	}
	size := min(m.Len, maxLongPiece)
	s := slot{tag: m.Tag, buffer: getBuffer(size)}
	s.data = (*s.buffer)[:size]
	l.ready = append(l.ready, fabric.Op{Kind: fabric.OpRecv, ID: l.push(s), Match: m.Match(), Buf: s.data})
}

func (c *Conn) takeOldest() {
	r, s := &c.in, &c.in.long.slots[0]
	r.long.taken = true
	switch {
	case s.err == nil:
		r.rest = c.accept(s.tag, s.data)
	case errors.Is(s.err, fabric.ErrTruncated):
		r.err = c.fail("read", errBadPiece)
	case errors.Is(s.err, context.Canceled): // it was withdrawn, and will come again
	case errors.Is(s.err, fabric.ErrPeerClosed), errors.Is(s.err, fabric.ErrPeerLost), c.peer.Err() != nil:
		// It may have come again already. If not, a plain receive reports the end.
	default:
		r.err = c.fail("read", translate(s.err))
	}
}
