package bulk

import (
	"net"
	"slices"
	"sync"
	"testing"

	"github.com/xfab-io/xfab/internal/lab"
	"github.com/xfab-io/xfab/internal/lab/labtest"
)

type harm int

const (
	flip    harm = iota + 1 // one bit
	reset                   // every connection
	outage                  // reset, and then swallow
	swallow                 // all that comes, until mend
	hold                    // all that comes, and pass it on after mend
)

// The directions of a connection.
const toListener, toDialer = 0, 1

// greetingSize is how many bytes precede the first chunk. They are never harmed.
var greetingSize = [...]int{toListener: 36, toDialer: 32}

// A relay stands between the TCP port of a listener and those who dial it.
type relay struct {
	mu      sync.Mutex
	changed sync.Cond
	conns   []*net.TCPConn
	// hellos has the first bytes from each dialer.
	hellos [][]byte

	// planned strikes once any connection has passed after more bytes in direction.
	planned          harm
	direction, after int
	passed           map[net.Conn]int
	struck           chan struct{}
	inForce          harm
}

// direct dials from the one address that reaches the listener's port, and not the relay.
var direct = net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 3)}}

func newRelay(t *testing.T, n *lab.Namespace) *relay {
	r := &relay{passed: map[net.Conn]int{}}
	r.changed.L = &r.mu
	var l net.Listener
	labtest.Must(t, n.Do(func() (err error) {
		l, err = net.Listen("tcp", "127.0.0.1:7001")
		return err
	}))
	labtest.Run(t, n, "nft", `table ip relay {
		chain out { type nat hook output priority -100; ip saddr != 127.0.0.3 tcp dport 7000 redirect to :7001; }
	}`)
	t.Cleanup(func() {
		l.Close()
		r.mend()
		r.mu.Lock()
		defer r.mu.Unlock()
		r.resetAll()
	})
	go func() {
		for in, err := l.Accept(); err == nil; in, err = l.Accept() {
			var out net.Conn
			if n.Do(func() (err error) {
				out, err = direct.Dial("tcp", address)
				return err
			}) != nil {
				in.Close()
				continue
			}
			r.mu.Lock()
			r.conns = append(r.conns, in.(*net.TCPConn), out.(*net.TCPConn))
			r.mu.Unlock()
			go r.pass(in, out, toListener)
			go r.pass(out, in, toDialer)
		}
	}()
	return r
}

// plan returns a channel that is closed when the harm has struck.
func (r *relay) plan(h harm, direction, after int) <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.planned, r.direction, r.after, r.struck = h, direction, after, make(chan struct{})
	clear(r.passed)
	return r.struck
}

func (r *relay) mend() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.inForce == swallow {
		r.resetAll()
	}
	r.inForce = 0
	r.changed.Broadcast()
}

func (r *relay) resetAll() {
	for _, c := range r.conns {
		_ = c.SetLinger(0) // fails if it is closed already
		c.Close()
	}
	r.conns = nil
}

func (r *relay) pass(from, to net.Conn, direction int) {
	for buf, first := make([]byte, 64*kib), true; ; first = false {
		n, err := from.Read(buf)
		r.mu.Lock()
		if first {
			if r.passed[from] = -greetingSize[direction]; direction == toListener {
				r.hellos = append(r.hellos, slices.Clone(buf[:n]))
			}
		}
		if at := r.after - r.passed[from]; r.planned != 0 && direction == r.direction && at < n {
			r.strike(&buf[at])
		}
		r.passed[from] += n
		for r.inForce == hold {
			r.changed.Wait()
		}
		swallowed := r.inForce == swallow
		r.mu.Unlock()
		if !swallowed && err == nil {
			_, err = to.Write(buf[:n])
		}
		if err != nil {
			if !swallowed {
				to.Close()
			}
			return
		}
	}
}

func (r *relay) strike(at *byte) {
	switch r.planned {
	case flip:
		*at ^= 4
	case reset:
		r.resetAll()
	case outage:
		r.resetAll()
		r.inForce = swallow
	default:
		r.inForce = r.planned
	}
	r.planned = 0
	close(r.struck)
}
