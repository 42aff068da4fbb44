package fabric

import (
	"context"
	"errors"

	"github.com/xfab-io/xfab/fabric/internal/engine"
	"github.com/xfab-io/xfab/internal/region"
	"github.com/xfab-io/xfab/rma"
)

// Peer is one connection. Operations on a nil or zero Peer fail with ErrInvalid.
type Peer struct {
	endpoint *Endpoint
	driver   *driver
	inner    *engine.Peer
	addr     string
	device   string
	done     chan struct{}
}

// peer returns the public face of p, which may be nil.
func (e *Endpoint) peer(p *engine.Peer) *Peer {
	if p == nil {
		return nil
	}
	if p.Owner == nil {
		e.adopt(p)
	}
	return p.Owner.(*Peer)
}

func (e *Endpoint) adopt(p *engine.Peer) {
	info := p.Info()
	p.Owner = &Peer{
		endpoint: e, driver: e.driver, inner: p,
		addr: info.Remote.String(), device: info.Device, done: make(chan struct{}),
	}
}

func (p *Peer) valid() bool { return p != nil && p.inner != nil }

// admit runs the user's Admit, on a goroutine of its own.
func (p *Peer) admit(decide func(*Peer) ([]byte, error)) {
	var reply []byte
	err := errors.New("its Admit ended without an answer")
	defer func() {
		p.driver.enter()
		defer p.driver.leave()
		p.inner.Admit(reply, err)
	}()
	if reply, err = decide(p); errors.Is(err, ErrMessagesOnly) {
		err = ErrMessagesOnly
	} else if err != nil {
		err = errors.New(err.Error()) // the user's code does not run under the lock
	}
}

// Send sends data as one message, and returns once data may be used again: at once
// up to Limits.MaxEager while the peer has room, otherwise when the peer has
// received it. Messages match in the order sent, each after all RMA posted to
// the peer before it has ended.
func (p *Peer) Send(ctx context.Context, tag uint64, data []byte) error {
	if p.valid() && len(data) <= engine.MaxEager && ctx != nil && ctx.Err() == nil {
		d := p.driver
		d.lock()
		if p.inner.TrySend(tag, 0, data) {
			d.unpolled++
			d.leave()
			return nil
		}
		d.unlock()
	}
	w := newCall(engine.Send, data)
	w.op.Tag = tag
	_, err := p.call(ctx, w)
	return err
}

// Write copies data to offset off of the peer's region, and returns once it is there.
func (p *Peer) Write(ctx context.Context, k rma.Key, off int64, data []byte) error {
	_, err := p.call(ctx, newAccess(engine.Write, &k, off, data))
	return err
}

// WriteNotify is Write and then Send of msg, which is delivered only if the write
// was placed. msg is at most Limits.MaxEager bytes.
func (p *Peer) WriteNotify(ctx context.Context, k rma.Key, off int64, data []byte, tag uint64, msg []byte) error {
	w := newAccess(engine.WriteNotify, &k, off, data)
	w.op.Tag, w.op.Msg = tag, msg
	_, err := p.call(ctx, w)
	return err
}

// Read fills buf from offset off of the peer's region.
func (p *Peer) Read(ctx context.Context, k rma.Key, off int64, buf []byte) error {
	_, err := p.call(ctx, newAccess(engine.Read, &k, off, buf))
	return err
}

// FetchAdd atomically adds delta to the word at off, and returns what it held.
func (p *Peer) FetchAdd(ctx context.Context, k rma.Key, off int64, delta uint64) (uint64, error) {
	w := newAccess(engine.FetchAdd, &k, off, nil)
	w.op.Operand = delta
	return p.call(ctx, w)
}

// CompareSwap atomically stores swap in the word at off if it holds expect, and
// returns what it held.
func (p *Peer) CompareSwap(ctx context.Context, k rma.Key, off int64, expect, swap uint64) (uint64, error) {
	w := newAccess(engine.CompareSwap, &k, off, nil)
	w.op.Expect, w.op.Operand = expect, swap
	return p.call(ctx, w)
}

// Flush returns once all RMA posted to the peer before it has ended, and the
// peer's endpoint has every message posted before it. It does not wait for
// receives, so a long message has only been announced.
func (p *Peer) Flush(ctx context.Context) error {
	_, err := p.call(ctx, newCall(engine.Flush, nil))
	return err
}

func newAccess(kind engine.Kind, k *rma.Key, off int64, buf []byte) *waiter {
	w := newCall(kind, buf)
	w.op.Key, w.op.Offset = region.Key(*k), off
	return w
}

func (p *Peer) call(ctx context.Context, w *waiter) (uint64, error) {
	if !p.valid() {
		return 0, w.refuse(nil, engine.ErrNoPeer)
	}
	w.op.Peer = p.inner
	return p.endpoint.call(ctx, w, p, nil)
}

// Close ends the connection, within PeerTimeout. Pending operations fail with
// ErrClosed and unreceived messages are dropped. Completed sends are delivered,
// or the error says that they may not have been; the other side receives them and
// then gets ErrPeerClosed. Closing again returns nil.
func (p *Peer) Close() error {
	if !p.valid() {
		return &OpError{Op: "close", Err: engine.ErrNoPeer}
	}
	p.driver.enter()
	defer p.driver.leave()
	return closeError(p.device, p.driver.await(p.inner.Close))
}

// Hello returns what the other side said on connecting: the dialer's hello, or
// the reply of the listener's Admit. The caller must not change it.
func (p *Peer) Hello() []byte {
	if !p.valid() {
		return nil
	}
	return p.inner.Hello()
}

// Endpoint returns the endpoint or service that the peer belongs to. With it Admit
// can register memory and reply with its key, even before Open has returned.
func (p *Peer) Endpoint() *Endpoint {
	if p == nil {
		return nil
	}
	return p.endpoint
}

// Addr returns the other side's IP address and port, as they were on connecting.
func (p *Peer) Addr() string {
	if p == nil {
		return ""
	}
	return p.addr
}

// String returns Addr.
func (p *Peer) String() string { return p.Addr() }

var alreadyDone = func() chan struct{} {
	done := make(chan struct{})
	close(done)
	return done
}()

// Done returns a channel that is closed when the connection has ended. From then
// on the peer touches no memory and nothing more arrives, though messages that
// had arrived can still be received.
func (p *Peer) Done() <-chan struct{} {
	if !p.valid() {
		return alreadyDone
	}
	return p.done
}

// Err returns nil until Done is closed, and then why: ErrClosed, ErrPeerClosed
// or ErrPeerLost, for example.
func (p *Peer) Err() error {
	if !p.valid() {
		return &OpError{Op: "peer", Err: engine.ErrNoPeer}
	}
	p.driver.lock()
	defer p.driver.unlock()
	if err := p.inner.Err(); err != nil {
		return &OpError{Op: "peer", Addr: p.addr, Device: p.device, Err: err}
	}
	return nil
}
