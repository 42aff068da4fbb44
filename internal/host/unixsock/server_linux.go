package unixsock

import (
	"errors"
	"net"
	"sync"
	"time"
)

const (
	// MaxConnsPerUser bounds one user's connections to a Server, so that none can crowd out another.
	MaxConnsPerUser = 512
	// acceptPause is the wait for descriptors to become free.
	acceptPause = 50 * time.Millisecond
)

// Server handles a listener's connections, each on its own goroutine.
type Server struct {
	listener *net.UnixListener
	handlers sync.WaitGroup

	mu      sync.Mutex
	conns   map[*Conn]bool // nil once closed
	perUser map[uint32]int
}

// Serve takes over the listener. A connection is closed when handle returns.
func Serve(listener *net.UnixListener, handle func(*Conn)) *Server {
	s := &Server{listener: listener, conns: map[*Conn]bool{}, perUser: map[uint32]int{}}
	s.handlers.Go(func() {
		for {
			c, err := listener.AcceptUnix()
			if errors.Is(err, net.ErrClosed) {
				return
			}
			if err != nil {
				time.Sleep(acceptPause)
			} else if conn, err := newConn(c); err == nil {
				s.start(conn, handle)
			}
		}
	})
	return s
}

func (s *Server) start(conn *Conn, handle func(*Conn)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	uid := conn.Peer.Uid
	if s.conns == nil || s.perUser[uid] >= MaxConnsPerUser {
		conn.Close()
		return
	}
	s.conns[conn] = true
	s.perUser[uid]++
	s.handlers.Go(func() {
		handle(conn)
		conn.Close()
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.conns, conn)
		if s.perUser[uid]--; s.perUser[uid] == 0 {
			delete(s.perUser, uid)
		}
	})
}

// Close stops listening, closes the connections and waits for their handlers.
func (s *Server) Close() {
	s.listener.Close()
	s.mu.Lock()
	conns := s.conns
	s.conns = nil
	s.mu.Unlock()
	for conn := range conns {
		conn.Close()
	}
	s.handlers.Wait()
}
