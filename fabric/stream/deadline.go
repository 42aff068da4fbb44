package stream

import (
	"context"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// deadline turns a movable time into the context that fabric's calls take. The
// context is replaced only after it has ended, so moving a deadline allocates
// nothing and reaches a call that already waits.
type deadline struct {
	current atomic.Pointer[period]

	mu     sync.Mutex
	at     time.Time
	timer  *time.Timer
	closed bool
}

// A period lasts until the deadline passes or the connection closes, which its cause tells apart.
type period struct {
	ctx context.Context
	end context.CancelCauseFunc
}

func (d *deadline) begin() {
	ctx, end := context.WithCancelCause(context.Background())
	d.current.Store(&period{ctx, end})
}

func (d *deadline) context() context.Context { return d.current.Load().ctx }

func (d *deadline) set(at time.Time) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return net.ErrClosed
	}
	d.at = at
	d.apply()
	return nil
}

// apply makes the period and the timer agree with d.at.
func (d *deadline) apply() {
	var left time.Duration
	if !d.at.IsZero() {
		if left = time.Until(d.at); left <= 0 {
			d.current.Load().end(os.ErrDeadlineExceeded)
			return
		}
	}
	if d.context().Err() != nil {
		d.begin()
	}
	switch {
	case d.at.IsZero():
		d.stopTimer()
	case d.timer == nil:
		d.timer = time.AfterFunc(left, d.fire)
	default:
		d.timer.Reset(left)
	}
}

// fire may run after the deadline has moved.
func (d *deadline) fire() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.closed {
		d.apply()
	}
}

func (d *deadline) stopTimer() {
	if d.timer != nil {
		d.timer.Stop()
	}
}

// close fails the calls that wait, and all later ones, with net.ErrClosed.
func (d *deadline) close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed = true
	d.stopTimer()
	d.current.Load().end(net.ErrClosed)
	d.begin()
	d.current.Load().end(net.ErrClosed)
}
