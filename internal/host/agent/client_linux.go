package agent

import (
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/bpf"
	"github.com/xfab-io/xfab/internal/host/unixsock"
	"github.com/xfab-io/xfab/xsk"
)

// closeTimeout bounds the wait for the agent to let go of the port.
const closeTimeout = 2 * time.Second

// Request asks for AF_XDP sockets, and for a ring in place of the queues that it does not get.
type Request struct {
	// Socket is the descriptor of the bound UDP socket whose packets are wanted.
	// It must not share its port by SO_REUSEADDR or SO_REUSEPORT.
	Socket int
	// Ifindex is the interface.
	Ifindex int
	// Queues is the most queues to take. Zero means every free one.
	Queues int
	// Ring is the size wanted for the ring, from bpf.MinRing up. Zero declines it.
	Ring int
	// NeedQueue refuses a ring alone.
	NeedQueue bool
	// Attach runs an agent in this process, for the life of the Lease, if the
	// interface has none. That needs root.
	Attach bool
}

// Lease is a client's hold on its sockets and its ring. It has at least one of them.
type Lease struct {
	// Sockets has one socket for each queue taken.
	Sockets []*xsk.Socket
	// Ring, if not nil, gets what arrives on the other queues.
	Ring *bpf.Ring
	// Mode is Native, Generic or TC.
	Mode string
	// Queues counts the interface's receive queues, those of others too.
	Queues int
	// MaxFrame is the longest frame that is steered to the sockets.
	MaxFrame int
	// Shortfall, if not nil, is why a queue that no other lease holds was not
	// given, such as the user's quota. Without Sockets it says why there are none.
	Shortfall error

	rules    rules
	err      error // why it is gone
	conn     *unixsock.Conn
	gone     chan struct{}
	embedded *Agent
}

// Claim gets sockets from the interface's agent in the calling thread's network
// namespace. It takes milliseconds, and does not wait for an agent that is stopped.
func Claim(req Request) (*Lease, error) {
	l, err := claim(req)
	if !req.Attach || !errors.Is(err, ErrNoAgent) {
		return l, err
	}
	// Other endpoints hear of the new agent at once, and must not take its queues first.
	served := make(chan struct{})
	own, err := Start(Config{Interface: interfaceName(req.Ifindex), embedded: true, awaitTurn: func(port int) {
		if !sameSocket(port, req.Socket) {
			<-served
		}
	}})
	if errors.As(err, new(*RunningError)) {
		return claim(req) // another process was quicker
	}
	if err != nil {
		return nil, err
	}
	l, err = claim(req)
	close(served)
	if err != nil {
		own.Close()
		return nil, err
	}
	l.embedded = own
	return l, nil
}

func sameSocket(a, b int) bool {
	var first, second unix.Stat_t
	return unix.Fstat(a, &first) == nil && unix.Fstat(b, &second) == nil && first.Ino == second.Ino
}

func claim(req Request) (l *Lease, err error) {
	err = ask(req.Ifindex, func(conn *unixsock.Conn) error {
		l = &Lease{conn: conn, gone: make(chan struct{})}
		if err := l.receive(req); err != nil {
			return errors.Join(err, l.closeSockets())
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	go l.watch()
	return l, nil
}

// watch ends the lease when the agent closes the connection, or its heartbeats cease.
func (l *Lease) watch() {
	defer close(l.gone)
	var beat [1]byte
	next := func(timeout time.Duration) error {
		_ = l.conn.SetReadDeadline(time.Now().Add(timeout)) // if it is closed, Read says so
		_, err := l.conn.Read(beat[:])
		return err
	}
	for {
		err := next(heartbeatTimeout - heartbeatInterval)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			err = next(heartbeatInterval) // it may be this process that was stopped
		}
		if errors.Is(err, os.ErrDeadlineExceeded) {
			l.err = notAnswering(l.conn, "the agent")
		}
		if err != nil {
			return
		}
	}
}

func (l *Lease) receive(req Request) error {
	if err := send(l.conn, req.Ifindex, request{Op: opClaim, Queues: req.Queues, Size: req.Ring, NeedQueue: req.NeedQueue}, req.Socket); err != nil {
		return err
	}
	for {
		r, fds, err := await(l.conn, exchangeTimeout)
		switch {
		case err != nil:
		case r.Socket != nil && len(fds) == 2:
			err = l.add(&xsk.Handle{Config: *r.Socket, Socket: fds[0], Memory: fds[1]}, r.MapFirst)
		case r.Grant == nil || len(l.Sockets) == 0 && (len(fds) != 1 || r.Grant.Shortfall.Error == ""):
			err = errSenseless
		default:
			if len(fds) == 1 {
				l.Ring, err = bpf.MapRing(fds[0], r.Grant.Ring)
			}
			l.Mode, l.Queues, l.Shortfall, l.rules = r.Grant.Mode, r.Grant.Queues, r.Grant.Shortfall.err(), r.Grant.Rules
		}
		unixsock.CloseAll(fds)
		if err != nil || r.Grant != nil {
			return err
		}
	}
}

func (l *Lease) add(h *xsk.Handle, acknowledge bool) error {
	s, err := h.Map()
	if err != nil {
		return err
	}
	l.Sockets, l.MaxFrame = append(l.Sockets, s), steerableFrame(h.Config)
	if !acknowledge {
		return nil
	}
	return l.conn.Send(request{Version: protocolVersion, Op: opMapped})
}

// Gone is closed when the sockets may no longer be used for traffic: the agent has
// ended or is not answering, the interface has outgrown them, a queue is to be had, or Forbids is out of
// date. They stay safe to touch until Close, after which a new Claim may succeed at once.
func (l *Lease) Gone() <-chan struct{} { return l.gone }

// Err is ErrNotAnswering if the Lease is Gone for want of heartbeats, and else nil.
func (l *Lease) Err() error {
	select {
	case <-l.gone:
		return l.err
	default:
		return nil
	}
}

// Close closes the sockets and gives their queues back. Once it returns, the
// agent no longer holds the port, unless it is not answering.
func (l *Lease) Close() error {
	err := l.closeSockets()
	_ = l.conn.CloseWrite() // fails only if the connection has ended already
	whileRunning(l.conn, closeTimeout, func(slice time.Duration) bool {
		select {
		case <-l.gone:
			return true
		case <-time.After(slice):
			return false
		}
	})
	l.conn.Close()
	<-l.gone
	if l.embedded != nil {
		l.embedded.Close()
	}
	return err
}

func (l *Lease) closeSockets() error {
	var errs []error
	for _, s := range l.Sockets {
		errs = append(errs, s.Close())
	}
	if l.Ring != nil {
		errs = append(errs, l.Ring.Close())
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("close AF_XDP sockets and ring: %w", err)
	}
	return nil
}

// trusted is whether an agent, or a client, of that user is as good as this process.
func trusted(uid uint32) bool { return uid == 0 || int(uid) == os.Geteuid() }
