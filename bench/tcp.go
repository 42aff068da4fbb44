package bench

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/mono"
)

// Over TCP every operation is a request and a reply of fixed sizes, with no
// header to parse. Both sides move as many as they have in one system call,
// as the fabric does with a batch.

// tcpSizes gives the bytes of an operation's request and reply.
func (s Spec) tcpSizes() (request, reply int) {
	switch {
	case s.Op == Send && s.streams():
		return s.Size, 0
	case s.Op == Write:
		return s.Size, 1
	case s.Op == Read:
		return wordSize, s.Size
	}
	return s.Size, s.Size
}

// tcpBuffer is the room for a window of requests or replies of the given size.
// Beyond batchBytes a longer system call gains nothing and spills from the cache.
func (s Spec) tcpBuffer(size int) int {
	const batchBytes = 256 << 10
	return size * min(s.Window, max(batchBytes/max(size, 1), 1))
}

// tcpStream is one end of a flow's connection. Verified, it carries the flow's pattern both ways.
type tcpStream struct {
	conn           *net.TCPConn
	check          *pattern // nil if not verified
	in, out        []byte
	received, sent uint64
}

func newTCPStream(l flow, inSize, outSize int) tcpStream {
	s := tcpStream{in: touch(make([]byte, l.spec.tcpBuffer(inSize))), out: touch(make([]byte, l.spec.tcpBuffer(outSize)))}
	if l.spec.Verify {
		s.check = l.data
	} else if len(s.in) == len(s.out) {
		s.out = s.in // as the fabric's ping-pong has one buffer
	}
	return s
}

func (s *tcpStream) write(n int) error {
	for n > 0 {
		part := s.out[:min(n, len(s.out))]
		if s.check != nil {
			s.check.fill(part, s.sent)
		}
		if _, err := s.conn.Write(part); err != nil {
			return err
		}
		s.sent, n = s.sent+uint64(len(part)), n-len(part)
	}
	return nil
}

// read takes what has arrived, and puts each byte at its place in its message.
func (s *tcpStream) read(size int) error {
	room := s.in[s.received%uint64(size):]
	n, err := s.conn.Read(room)
	if err == nil && s.check != nil {
		err = s.check.check(room[:n], s.received)
	}
	s.received += uint64(n)
	return err
}

// tcpDriver makes a flow's traffic over TCP. The passes are still agreed on the fabric.
type tcpDriver struct {
	flow
	tcpStream
	request, reply int
	queue          *fabric.Queue
	ended          [1]fabric.Completion
	closed         chan struct{}
}

func newTCPDriver(ctx context.Context, l flow, conn *net.TCPConn) *tcpDriver {
	d := &tcpDriver{flow: l, queue: l.ep.NewQueue(), closed: make(chan struct{})}
	d.request, d.reply = l.spec.tcpSizes()
	d.tcpStream = newTCPStream(l, d.reply, d.request)
	d.conn = conn
	go func() {
		select { // TCP by itself would wait for a stopped server for ever
		case <-ctx.Done():
		case <-l.peer.Done():
		case <-d.closed:
		}
		_ = conn.Close()
	}()
	return d
}

func (d *tcpDriver) close() {
	close(d.closed)
	_ = d.queue.Close() // it is empty
}

// Verified bytes are made and checked as they pass.
func (d *tcpDriver) stage()                        {}
func (d *tcpDriver) inspect(context.Context) error { return nil }

func (d *tcpDriver) once(context.Context) error {
	d.seq++
	err := d.write(d.request)
	for err == nil && d.received < d.seq*uint64(d.reply) {
		err = d.read(d.reply)
	}
	return d.explain(err)
}

// The window's small direction fits the socket buffers, so both sides never block in write at once.
func (d *tcpDriver) stream(_ context.Context, until limit) (started int64, err error) {
	for flying := 0; ; {
		if n := until.allow(started, d.spec.Window-flying, mono.Now()); n > 0 {
			if err := d.write(n * d.request); err != nil {
				return 0, d.explain(err)
			}
			started, d.seq = started+int64(n), d.seq+uint64(n)
		} else if flying == 0 {
			return started, nil
		}
		if d.reply > 0 {
			if err := d.read(d.reply); err != nil {
				return 0, d.explain(err)
			}
			flying = int(d.seq - d.received/uint64(d.reply))
		}
	}
}

func (d *tcpDriver) finish(ctx context.Context) error { return d.endPass(ctx, d.queue, d.ended[:]) }

// explain prefers the reason why the server is gone to TCP's symptom.
func (d *tcpDriver) explain(err error) error {
	if err == nil || errors.Is(err, errMismatch) {
		return err
	}
	if gone := d.peer.Err(); gone != nil {
		return gone
	}
	return fmt.Errorf("the TCP connection ended (%w); see the server's output", err)
}

// tcpAnswerer is the server's side of a TCP flow.
type tcpAnswerer struct {
	flow
	tcpStream
	arrival <-chan *net.TCPConn
	// requests counts those that have been read and answered. Once it reaches
	// awaited, the reader sends on reached.
	requests, awaited atomic.Uint64
	reached           chan struct{}
	// failure says why the reader has ended, once done is closed.
	failure error
	done    chan struct{}
}

func newTCPAnswerer(l flow, arrival <-chan *net.TCPConn) *tcpAnswerer {
	request, reply := l.spec.tcpSizes()
	return &tcpAnswerer{
		flow: l, tcpStream: newTCPStream(l, request, reply), arrival: arrival,
		reached: make(chan struct{}, 1), done: make(chan struct{}),
	}
}

// start waits for the flow's connection, if it has none yet.
func (a *tcpAnswerer) start(ctx context.Context) error {
	if a.conn != nil {
		return nil
	}
	select {
	case a.conn = <-a.arrival:
		go func() {
			defer close(a.done)
			a.failure = a.serve()
			_ = a.conn.Close() // so that the client notices
		}()
		return nil
	case <-time.After(tcpTimeout):
		return errOutOfStep
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (a *tcpAnswerer) serve() error {
	request, reply := a.spec.tcpSizes()
	for answered := uint64(0); ; {
		if err := a.read(request); err != nil {
			return err
		}
		whole := a.received / uint64(request)
		if err := a.write(int(whole-answered) * reply); err != nil {
			return err
		}
		a.requests.Store(whole)
		if awaited := a.awaited.Load(); answered < awaited && whole >= awaited {
			select {
			case a.reached <- struct{}{}:
			default:
			}
		}
		answered = whole
	}
}

func (a *tcpAnswerer) answer(ctx context.Context) error {
	m, err := a.ep.Recv(ctx, a.match(), nil)
	if err != nil {
		select {
		case <-a.done:
			return fmt.Errorf("%w, after TCP's %w", err, a.failure)
		default:
			return err
		}
	}
	for a.awaited.Store(m.Data); a.requests.Load() < m.Data; {
		select {
		case <-a.reached:
		case <-a.done:
			return a.failure
		case <-a.peer.Done():
			return a.peer.Err()
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// A wrong byte ends the connection, and with it the pass.
func (a *tcpAnswerer) verdict() error { return nil }

func (a *tcpAnswerer) close() {
	if a.conn != nil {
		_ = a.conn.Close() // the test is over
		<-a.done
	}
}
