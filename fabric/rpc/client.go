package rpc

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/rma"
)

// Client calls one server, over one connection, for any number of goroutines.
type Client struct {
	ep    *fabric.Endpoint // a service of its own, out of the way of the program's receives
	addr  string
	err   error // why no call can work
	calls atomic.Uint64
	conn  atomic.Pointer[conn] // the latest, or nil
}

// conn is a connection, or the attempt to make one.
type conn struct {
	ready chan struct{} // closed once peer or err is set
	peer  *fabric.Peer
	err   error
	// Calls hold this for reading, so that the peer is not closed on replies that have arrived.
	inUse sync.RWMutex
}

// NewClient returns a client of the service at addr, "host" or "host:port". It
// connects on first use, and again after a loss. Call reports any mistake in the arguments.
func NewClient(ep *fabric.Endpoint, addr, service string) *Client {
	c := &Client{addr: addr + "/" + service}
	if c.ep, c.err = ep.Service("", nil); service == "" {
		c.err = errNoService
	}
	c.ep.CountWithParent()
	return c
}

// Close ends the connection and the calls in flight, and leaves the endpoint open.
func (c *Client) Close() error {
	_ = c.ep.Close() // Each call has its own word of what may not have arrived.
	return nil
}

var buffers = sync.Pool{New: func() any { return new([maxMessage]byte) }}

// Call runs the method's handler on request, and appends its reply to reply. The
// handler's context has the deadline of ctx, and is cancelled with it. Both buffers
// are the caller's again when Call returns.
//
// An error is exactly one of three: [ErrNotRun], [fabric.ErrInDoubt] if the handler
// may have run, or a [*HandlerError]. The first two come with their cause, such as
// [fabric.ErrLimit] or [context.DeadlineExceeded].
func (c *Client) Call(ctx context.Context, method string, request, reply []byte) ([]byte, error) {
	err, inDoubt := c.err, false
	switch {
	case err != nil:
	case ctx == nil:
		err = errNilContext
	case len(method) > maxMethod:
		err = errLongMethod
	case len(request) > MaxSize:
		err = errTooLong
	default:
		var whole []byte
		if whole, inDoubt, err = c.call(ctx, method, request, reply); err == nil {
			return whole, nil
		}
	}
	quoted := strconv.Quote(c.addr)
	return reply, callError(quoted[1:len(quoted)-1], method, err, inDoubt)
}

func (c *Client) call(ctx context.Context, method string, request, reply []byte) (whole []byte, inDoubt bool, err error) {
	kind := shortRequest
	if requestHead+len(method)+len(request) > maxMessage {
		region, err := c.ep.Register(request, rma.Read)
		if err != nil {
			return nil, false, err
		}
		defer region.Close()
		kind, request = longRequest, region.Key().Bytes()
	}
	buf := buffers.Get().(*[maxMessage]byte)
	defer buffers.Put(buf)
	// A connection may turn out to have ended since its last use.
	for again := true; ; again = false {
		conn, err := c.connect(ctx)
		if err != nil {
			return nil, false, err
		}
		var timeout time.Duration
		if deadline, ok := ctx.Deadline(); ok {
			timeout = max(time.Until(deadline), 1)
		}
		x := exchange{ep: c.ep, peer: conn.peer, id: c.calls.Add(1)}
		whole, err = x.run(ctx, appendRequest(buf[:0], kind, timeout, method, request), reply)
		conn.inUse.RUnlock()
		if err == nil || x.inDoubt || !again || !errors.Is(err, fabric.ErrPeerClosed) && !errors.Is(err, fabric.ErrPeerLost) {
			return whole, x.inDoubt, err
		}
		c.conn.CompareAndSwap(conn, nil)
	}
}

// connect returns the connection, with inUse held for reading.
func (c *Client) connect(ctx context.Context) (*conn, error) {
	for {
		current := c.conn.Load()
		if current == nil {
			if current = (&conn{ready: make(chan struct{})}); !c.conn.CompareAndSwap(nil, current) {
				continue
			}
			go c.keep(current)
		}
		select {
		case <-current.ready:
		default: // The select below would lock both channels.
			select {
			case <-current.ready:
			case <-ctx.Done():
				return nil, explained{ctx.Err(), ctx.Err().Error() + " while connecting"}
			}
		}
		if current.err != nil || current.inUse.TryRLock() {
			return current, current.err
		}
	}
}

// keep makes a connection, for all callers and under no one's context, and clears it away when it ends.
func (c *Client) keep(conn *conn) {
	conn.peer, conn.err = c.ep.Connect(context.Background(), c.addr, []byte(greeting))
	if conn.err == nil && string(conn.peer.Hello()) != greeting {
		if conn.err = errNoServer; slices.Equal(conn.peer.Hello(), []byte{draining}) {
			conn.err = refusals[draining]
		}
	}
	if conn.err == nil {
		close(conn.ready)
		<-conn.peer.Done()
	}
	if c.conn.CompareAndSwap(conn, nil); conn.err != nil {
		close(conn.ready)
	}
	conn.inUse.Lock()
	_ = conn.peer.Close() // as in Client.Close
}

// exchange is one call on one connection.
type exchange struct {
	ep      *fabric.Endpoint
	peer    *fabric.Peer
	id      uint64
	inDoubt bool
}

// run sends message, and uses its whole capacity for the answer.
func (x *exchange) run(ctx context.Context, message, reply []byte) ([]byte, error) {
	err := x.peer.Send(ctx, x.id, message)
	if x.inDoubt = err == nil || errors.Is(err, fabric.ErrInDoubt); !x.inDoubt {
		return nil, err
	}
	var m fabric.Message
	if err == nil {
		m, err = x.ep.Recv(ctx, fabric.Match{From: x.peer, Tag: x.id}, message[:maxMessage])
	}
	switch {
	case errors.Is(err, fabric.ErrPeerClosed):
		_, drained, _ := x.ep.Probe(fabric.Match{From: x.peer, Tag: closeTag}) // fails if it is not there
		x.inDoubt = !drained
		return nil, err
	case errors.Is(err, fabric.ErrTruncated) || err == nil && m.Len == 0:
		return nil, errBadReply
	case err != nil:
		go x.abandon()
		return nil, err
	}
	switch kind, body := message[0], message[1:m.Len]; {
	case kind == shortReply:
		return append(reply, body...), nil
	case kind == longReply && len(body) == 8 && le.Uint64(body) <= MaxSize:
		return x.receiveBody(ctx, reply, int(le.Uint64(body)))
	case kind == failed:
		x.inDoubt = false
		return nil, &HandlerError{Text: string(body)}
	case refusals[kind] != nil:
		x.inDoubt = false
		return nil, refusals[kind]
	}
	return nil, errBadReply
}

func (x exchange) receiveBody(ctx context.Context, reply []byte, size int) ([]byte, error) {
	whole := slices.Grow(reply, size)[:len(reply)+size]
	m, err := x.ep.Recv(ctx, fabric.Match{From: x.peer, Tag: x.id | bodyTag}, whole[len(reply):])
	switch {
	case errors.Is(err, fabric.ErrTruncated) || err == nil && m.Len != size:
		return nil, errBadReply
	case err != nil:
		go x.discard(x.id | bodyTag)
	}
	return whole, err
}

// abandon cancels the call, and takes its answer whenever that comes. The server's
// limits on calls and on unreceived messages bound how many do so at once.
func (x exchange) abandon() {
	_ = x.peer.Send(context.Background(), x.id, []byte{cancelCall}) // fails only with the peer, as does the rest
	if x.discard(x.id|ackTag) != running {
		if _, answered, _ := x.ep.Probe(fabric.Match{From: x.peer, Tag: x.id}); !answered {
			return
		}
	}
	if x.discard(x.id) == longReply {
		x.discard(x.id | bodyTag)
	}
}

// discard receives a message, and returns its first byte.
func (x exchange) discard(tag uint64) byte {
	var first [1]byte
	_, _ = x.ep.Recv(context.Background(), fabric.Match{From: x.peer, Tag: tag}, first[:])
	return first[0]
}
