package bench

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
	"sync"
	"time"
)

// A TCP connection starts with a token, which the client got over the fabric,
// and its flow's number. So the baseline is closed to whoever lacks the Secret.

const (
	tokenSize  = 26 // of rand.Text, at least
	tcpTimeout = 10 * time.Second
	// maxUnverified bounds the connections that have yet to show a token. More wait in the kernel.
	maxUnverified = 256
)

func dialTCP(ctx context.Context, host string, ready reply, flow int) (*net.TCPConn, error) {
	dialer := net.Dialer{Timeout: tcpTimeout, Control: tuneTCP}
	conn, err := dialer.DialContext(ctx, "tcp", net.JoinHostPort(host, strconv.Itoa(ready.Port)))
	if err != nil {
		return nil, fmt.Errorf("%w; let TCP port %d through the firewall, or leave out --baseline", err, ready.Port)
	}
	if _, err := conn.Write(binary.LittleEndian.AppendUint16([]byte(ready.Token), uint16(flow))); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn.(*net.TCPConn), nil
}

// tcpListener hands each connection to the flow whose token it shows.
type tcpListener struct {
	listener *net.TCPListener
	mu       sync.Mutex
	tokens   map[string]*tcpToken
}

type tcpToken struct {
	text  string
	conns []chan *net.TCPConn // one for each flow
}

// listenTCP listens at the endpoint's address, on the port after its own, or on any if that is taken.
func listenTCP(asked, dialable string) (*tcpListener, error) {
	host, port, err := net.SplitHostPort(dialable)
	if err != nil {
		return nil, err
	}
	if askedHost, _, err := net.SplitHostPort(asked); err == nil {
		asked = askedHost
	}
	if asked = strings.Trim(asked, "[]"); asked == "" || net.ParseIP(asked).IsUnspecified() {
		host = asked
	}
	config := net.ListenConfig{Control: tuneTCP}
	config.SetMultipathTCP(false)
	number, _ := strconv.Atoi(port) // it comes from the endpoint
	l, err := config.Listen(context.Background(), "tcp", net.JoinHostPort(host, strconv.Itoa(number+1)))
	if err != nil {
		l, err = config.Listen(context.Background(), "tcp", net.JoinHostPort(host, "0"))
	}
	if err != nil {
		return nil, fmt.Errorf("listen for the TCP baseline: %w", err)
	}
	return &tcpListener{listener: l.(*net.TCPListener), tokens: map[string]*tcpToken{}}, nil
}

func (l *tcpListener) port() int { return l.listener.Addr().(*net.TCPAddr).Port }
func (l *tcpListener) close()    { _ = l.listener.Close() }

func (l *tcpListener) serve(ctx context.Context) {
	strangers := make(chan struct{}, maxUnverified)
	for {
		conn, err := l.listener.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(100 * time.Millisecond) // out of descriptors, until a test ends
			continue
		}
		select {
		case strangers <- struct{}{}:
			go func() {
				if !l.admit(conn) {
					_ = conn.Close()
				}
				<-strangers
			}()
		case <-ctx.Done():
			_ = conn.Close()
		}
	}
}

func (l *tcpListener) admit(conn *net.TCPConn) bool {
	var shown [tokenSize + 2]byte
	_ = conn.SetDeadline(time.Now().Add(tcpTimeout)) // fails only if the read will
	if _, err := io.ReadFull(conn, shown[:]); err != nil {
		return false
	}
	_ = conn.SetDeadline(time.Time{})

	l.mu.Lock()
	defer l.mu.Unlock()
	token, flow := l.tokens[string(shown[:tokenSize])], int(binary.LittleEndian.Uint16(shown[tokenSize:]))
	if token == nil || flow >= len(token.conns) {
		return false
	}
	select {
	case token.conns[flow] <- conn:
		return true
	default:
		return false
	}
}

func (l *tcpListener) issue(flows int) *tcpToken {
	token := &tcpToken{text: rand.Text()[:tokenSize]}
	for range flows {
		token.conns = append(token.conns, make(chan *net.TCPConn, 1))
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.tokens[token.text] = token
	return token
}

// revoke ends a token, which may be nil, and closes the connections that no flow took.
func (l *tcpListener) revoke(token *tcpToken) {
	if token == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.tokens, token.text)
	for _, arrival := range token.conns {
		select {
		case conn := <-arrival:
			_ = conn.Close()
		default:
		}
	}
}
