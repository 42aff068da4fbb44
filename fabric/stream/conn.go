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

// linger is how long a closed connection offers its last bytes to a reader that has no room for them.
const linger = time.Minute

// Conn is a net.Conn over a fabric, from [Dial] or from a listener's Accept. As
// with TCP, its errors are io.EOF or a *net.OpError. In the latter errors.Is finds
// os.ErrDeadlineExceeded, net.ErrClosed, or a kind such as [fabric.ErrPeerLost].
type Conn struct {
	ep      *fabric.Endpoint // the service that peer belongs to
	peer    *fabric.Peer
	local   address
	release func() // lets go of ep
	closed  atomic.Bool

	in  reader
	out writer
}

func newConn(ep *fabric.Endpoint, peer *fabric.Peer, local address, release func()) *Conn {
	c := &Conn{ep: ep, peer: peer, local: local, release: release}
	c.in.deadline.begin()
	c.out.deadline.begin()
	c.out.turn = make(chan struct{}, 1)
	return c
}

// Close ends the connection, and fails the calls that wait on it. It returns once
// the other side has all that was written, or with an error after the endpoint's
// PeerTimeout without progress. It does not wait if the last Write failed.
// If it interrupts a Read, it waits only until the endpoint has the last bytes. In each
// case they stay on offer until a minute passes without progress, or the endpoint closes.
func (c *Conn) Close() error {
	if c.closed.Swap(true) {
		return c.fail("close", net.ErrClosed)
	}
	abandoned := c.out.unfinished.Load() > 0 || c.out.failed.Load()
	// net/http cancels a request by interrupting its Read, and must not wait for a silent peer.
	interrupts := !c.in.mu.TryLock()
	if !interrupts {
		c.in.mu.Unlock()
	}
	c.in.deadline.close()
	c.out.deadline.close()
	outcome := make(chan error, 2)
	sent := func() {
		if interrupts {
			outcome <- nil
		}
	}
	timeout := c.ep.Limits().PeerTimeout
	stalled := time.NewTimer(timeout)
	go func() { outcome <- c.leave(sent, func() { stalled.Reset(timeout) }) }()
	if abandoned {
		return nil
	}
	select {
	case err := <-outcome:
		return c.fail("close", err)
	case <-stalled.C:
		return c.fail("close", fmt.Errorf("the other side has taken none of the last bytes for %v: %w", timeout, fabric.ErrInDoubt))
	}
}

// leave ends the stream, calls sent if that has succeeded, and ends the connection.
func (c *Conn) leave(sent, progress func()) error {
	defer c.release()
	giveUp := time.AfterFunc(linger, func() { _ = c.peer.Close() }) // the send that this fails reports it
	defer giveUp.Stop()
	c.out.turn <- struct{}{}
	c.out.ending = true
	err := c.drain(func() {
		giveUp.Reset(linger)
		progress()
	})
	if err == nil {
		err = c.flush(context.Background())
	}
	<-c.out.turn
	if err == nil {
		sent()
	}
	if missed := c.peer.Close(); err == nil {
		err = missed
	}
	c.in.discard()
	if errors.Is(err, fabric.ErrPeerClosed) {
		return nil // a side that has closed wants no more
	}
	return translate(err)
}

// Path says which link carries the connection, and why if it is not the fastest.
func (c *Conn) Path() fabric.Path { return c.peer.Path() }

// LocalAddr returns the endpoint's address, "host:port". Its network is "xfab".
func (c *Conn) LocalAddr() net.Addr { return c.local }

// RemoteAddr returns the other endpoint's address, which all of its streams share.
func (c *Conn) RemoteAddr() net.Addr { return address(c.peer.Addr()) }

// SetDeadline sets both deadlines.
func (c *Conn) SetDeadline(t time.Time) error {
	if err := c.SetReadDeadline(t); err != nil {
		return err
	}
	return c.SetWriteDeadline(t)
}

// SetReadDeadline sets when Read fails, also one that already waits. The zero
// time means never. A Read that times out loses nothing.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.fail("set", c.in.deadline.set(t)) }

// SetWriteDeadline sets when Write fails, also one that already waits. The zero
// time means never. After a timeout the stream holds exactly the bytes that Write
// counted, and can be written on.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.fail("set", c.out.deadline.set(t)) }

// fail dresses err, which may be nil, as package net does.
func (c *Conn) fail(op string, err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: op, Net: network, Source: c.local, Addr: c.RemoteAddr(), Err: err}
}

// explain turns the error of a call under a deadline's context into package net's terms.
func explain(ctx context.Context, err error) error {
	if ctx.Err() != nil && errors.Is(err, context.Canceled) {
		return context.Cause(ctx)
	}
	return translate(err)
}

// translate makes the closing of the endpoint look like that of a socket.
func translate(err error) error {
	if errors.Is(err, fabric.ErrClosed) {
		return fmt.Errorf("%w: %w", net.ErrClosed, err)
	}
	return err
}
