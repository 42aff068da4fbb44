package agent

import (
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/internal/host/unixsock"
	"github.com/xfab-io/xfab/xsk"
)

// closePatience bounds the wait for the agent to let go of the port.
const closePatience = 2 * time.Second

// Request asks for AF_XDP sockets.
type Request struct {
	// Socket is the descriptor of the bound UDP socket whose packets are wanted.
	// It must not share its port by SO_REUSEADDR or SO_REUSEPORT.
	Socket int
	// Ifindex is the interface.
	Ifindex int
	// Queues is the most queues to take. Zero means every free one.
	Queues int
	// Attach runs an agent in this process, for the life of the Lease, if the
	// interface has none. That needs root.
	Attach bool
}

// Lease is a client's hold on its sockets.
type Lease struct {
	// Sockets has one socket for each queue taken, and at least one.
	Sockets []*xsk.Socket
	// Mode is Native or Generic.
	Mode string
	// Queues counts the interface's receive queues, those of others too.
	Queues int
	// MaxFrame is the longest frame that is steered to the sockets.
	MaxFrame int

	conn     *unixsock.Conn
	gone     chan struct{}
	embedded *Agent
}

// Claim gets sockets from the interface's agent in the calling thread's network
// namespace. It takes milliseconds, and gives up on a silent agent after 10 s.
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
		return conn.SetDeadline(time.Time{})
	})
	if err != nil {
		return nil, err
	}
	go func() {
		l.conn.Wait()
		close(l.gone)
	}()
	return l, nil
}

func (l *Lease) receive(req Request) error {
	if err := l.conn.Send(request{Version: protocolVersion, Op: opClaim, Queues: req.Queues}, req.Socket); err != nil {
		return err
	}
	for {
		var r reply
		fds, err := l.conn.Receive(&r)
		if err != nil {
			return err
		}
		switch {
		case r.Error != "":
			err = r.err()
		case r.Socket != nil && len(fds) == 2:
			err = l.add(&xsk.Handle{Config: *r.Socket, Socket: fds[0], Memory: fds[1]}, r.MapFirst)
		case r.Status == nil || len(l.Sockets) == 0:
			err = errSenseless
		default:
			l.Mode, l.Queues = r.Status.Mode, r.Status.Queues
		}
		unixsock.CloseAll(fds)
		if err != nil || r.Status != nil {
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
	if err := l.conn.SetDeadline(time.Now().Add(patience)); err != nil || !acknowledge {
		return err
	}
	return l.conn.Send(request{Version: protocolVersion, Op: opMapped})
}

// Gone is closed when the sockets no longer receive: the agent has ended, or
// the interface has outgrown them. They stay safe to use until Close, after
// which a new Claim may succeed at once.
func (l *Lease) Gone() <-chan struct{} { return l.gone }

// Close closes the sockets and gives their queues back. Once it returns, the
// agent no longer holds the port.
func (l *Lease) Close() error {
	err := l.closeSockets()
	// These fail only if the connection has ended already.
	_ = l.conn.SetDeadline(time.Now().Add(closePatience))
	_ = l.conn.CloseWrite()
	<-l.gone
	l.conn.Close()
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
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("close AF_XDP sockets: %w", err)
	}
	return nil
}

// trusted is whether an agent, or a client, of that user is as good as this process.
func trusted(uid uint32) bool { return uid == 0 || int(uid) == os.Geteuid() }
