package bench

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"time"

	"github.com/xfab-io/xfab/fabric"
	"github.com/xfab-io/xfab/internal/mono"
)

// Over TCP every operation is a request and a reply, each with a header that gives its
// length. As on the fabric, each comes from the program's buffer and ends up in the
// other's, and both sides move as many as they have in one system call.

const (
	tcpHeader = 8
	// tcpCopyLimit is the longest payload that is copied through a batch. A longer one is
	// written from its buffer, and read straight into place.
	tcpCopyLimit = 16 << 10
	// Beyond tcpBatch bytes a longer system call gains nothing, and spills from the cache.
	tcpBatch = 256 << 10
	// noReply stands for the size of a reply that is not sent.
	noReply = -1
)

// tcpSizes gives the bytes of an operation's request and reply.
func (s Spec) tcpSizes() (request, reply int) {
	switch {
	case s.Op == Send && s.streams():
		return s.Size, noReply
	case s.Op == Write:
		return s.Size, 0
	case s.Op == Read:
		return wordSize, s.Size
	}
	return s.Size, s.Size
}

// tcpBuffer is the room for a batch of requests or replies of the given size.
func (s Spec) tcpBuffer(size int) int {
	if size > tcpCopyLimit {
		return tcpHeader
	}
	return min(s.Window*(tcpHeader+size), tcpBatch)
}

// tcpStream is one end of a flow's connection. Verified, it carries the flow's pattern both ways.
type tcpStream struct {
	conn  *net.TCPConn
	check *pattern // nil if not verified
	// in and out are the program's buffers, and received and sent count their messages.
	in, out        []byte
	received, sent uint64
	reader         *bufio.Reader
	batch          []byte
	// vector is a batch of long messages, and unsent what a write consumes of it.
	vector, unsent net.Buffers
}

func newTCPStream(l flow, inSize, outSize int) tcpStream {
	s := tcpStream{
		in: touch(make([]byte, max(inSize, 0))), out: touch(make([]byte, max(outSize, 0))),
		reader: bufio.NewReaderSize(nil, l.spec.tcpBuffer(inSize)), batch: make([]byte, 0, l.spec.tcpBuffer(outSize)),
	}
	if l.spec.Verify {
		s.check = l.data
	} else if len(s.in) == len(s.out) {
		s.out = s.in // as the fabric's ping-pong has one buffer
	}
	return s
}

func (s *tcpStream) attach(conn *net.TCPConn) {
	s.conn = conn
	s.reader.Reset(conn)
}

// write sends n messages.
func (s *tcpStream) write(n int) (err error) {
	size := len(s.out)
	for ; n > 0 && err == nil; n-- {
		if s.check != nil {
			s.check.fill(s.out, s.sent*uint64(size))
		}
		s.sent++
		if size <= tcpCopyLimit {
			s.batch = append(binary.LittleEndian.AppendUint64(s.batch, uint64(size)), s.out...)
			if n == 1 || len(s.batch)+tcpHeader+size > cap(s.batch) {
				_, err = s.conn.Write(s.batch)
				s.batch = s.batch[:0]
			}
			continue
		}
		s.vector = append(s.vector, binary.LittleEndian.AppendUint64(s.batch, uint64(size)), s.out)
		if n == 1 || s.check != nil || len(s.vector)/2*size >= tcpBatch {
			s.unsent, s.vector = s.vector, s.vector[:0]
			_, err = s.unsent.WriteTo(s.conn)
		}
	}
	return err
}

// read waits for one message, takes those that came with it too, and returns how many there were.
func (s *tcpStream) read() (n int, err error) {
	size := len(s.in)
	for ; n == 0 || s.reader.Buffered() >= tcpHeader+size; n++ {
		header, err := s.reader.Peek(tcpHeader)
		if err != nil {
			return n, err
		}
		if length := binary.LittleEndian.Uint64(header); length != uint64(size) {
			return n, mismatch("a message of %d bytes has %d", size, length)
		}
		_, _ = s.reader.Discard(tcpHeader) // it is buffered
		if _, err = io.ReadFull(s.reader, s.in); err == nil && s.check != nil {
			err = s.check.check(s.in, s.received*uint64(size))
		}
		if s.received++; err != nil {
			return n, err
		}
	}
	return n, nil
}

// tcpDriver makes a flow's traffic over TCP. The passes are still agreed on the fabric.
type tcpDriver struct {
	flow
	tcpStream
	replies bool
	queue   *fabric.Queue
	ended   [1]fabric.Completion
	closed  chan struct{}
}

func newTCPDriver(ctx context.Context, l flow, conn *net.TCPConn) *tcpDriver {
	d := &tcpDriver{flow: l, queue: l.ep.NewQueue(), closed: make(chan struct{})}
	request, reply := l.spec.tcpSizes()
	d.tcpStream, d.replies = newTCPStream(l, reply, request), reply != noReply
	d.attach(conn)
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
	err := d.write(1)
	if err == nil {
		_, err = d.read()
	}
	return d.explain(err)
}

// The window's small direction fits the socket buffers, so both sides never block in write at once.
func (d *tcpDriver) stream(_ context.Context, until limit) (started int64, err error) {
	for flying := 0; ; {
		if n := until.allow(started, d.spec.Window-flying, mono.Now()); n > 0 {
			if err := d.write(n); err != nil {
				return 0, d.explain(err)
			}
			started, d.seq = started+int64(n), d.seq+uint64(n)
		} else if flying == 0 {
			return started, nil
		}
		if d.replies {
			if _, err := d.read(); err != nil {
				return 0, d.explain(err)
			}
			flying = int(d.seq - d.received)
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
	case conn := <-a.arrival:
		a.attach(conn)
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
	_, reply := a.spec.tcpSizes()
	for answered := uint64(0); ; {
		n, err := a.read()
		if err == nil && reply != noReply {
			err = a.write(n)
		}
		if err != nil {
			return err
		}
		whole := a.received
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
