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

// A TCP connection starts with a ticket, which the client got over the fabric,
// and its lane's number. So the baseline is closed to whoever lacks the Secret.

const (
	ticketSize  = 26 // of rand.Text, at least
	tcpPatience = 10 * time.Second
	// maxStrangers bounds the connections that have yet to show a ticket. More wait in the kernel.
	maxStrangers = 256
)

func dialTCP(ctx context.Context, host string, ready reply, lane int) (*net.TCPConn, error) {
	dialer := net.Dialer{Timeout: tcpPatience, Control: tuneTCP}
	conn, err := dialer.DialContext(ctx, "tcp", net.JoinHostPort(host, strconv.Itoa(ready.Port)))
	if err != nil {
		return nil, fmt.Errorf("%w; let TCP port %d through the firewall, or leave out --baseline", err, ready.Port)
	}
	if _, err := conn.Write(binary.LittleEndian.AppendUint16([]byte(ready.Ticket), uint16(lane))); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn.(*net.TCPConn), nil
}

// tcpListener hands each connection to the lane whose ticket it shows.
type tcpListener struct {
	listener *net.TCPListener
	mu       sync.Mutex
	tickets  map[string]*tcpTicket
}

type tcpTicket struct {
	text  string
	conns []chan *net.TCPConn // one for each lane
}

// listenTCP listens where the endpoint does. It takes another port if a back
// end or another program has that one.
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
	l, err := config.Listen(context.Background(), "tcp", net.JoinHostPort(host, port))
	if err != nil {
		l, err = config.Listen(context.Background(), "tcp", net.JoinHostPort(host, "0"))
	}
	if err != nil {
		return nil, fmt.Errorf("listen for the TCP baseline: %w", err)
	}
	return &tcpListener{listener: l.(*net.TCPListener), tickets: map[string]*tcpTicket{}}, nil
}

func (l *tcpListener) port() int { return l.listener.Addr().(*net.TCPAddr).Port }
func (l *tcpListener) close()    { _ = l.listener.Close() }

func (l *tcpListener) serve(ctx context.Context) {
	strangers := make(chan struct{}, maxStrangers)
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
	var shown [ticketSize + 2]byte
	_ = conn.SetDeadline(time.Now().Add(tcpPatience)) // fails only if the read will
	if _, err := io.ReadFull(conn, shown[:]); err != nil {
		return false
	}
	_ = conn.SetDeadline(time.Time{})

	l.mu.Lock()
	defer l.mu.Unlock()
	ticket, lane := l.tickets[string(shown[:ticketSize])], int(binary.LittleEndian.Uint16(shown[ticketSize:]))
	if ticket == nil || lane >= len(ticket.conns) {
		return false
	}
	select {
	case ticket.conns[lane] <- conn:
		return true
	default:
		return false
	}
}

func (l *tcpListener) issue(lanes int) *tcpTicket {
	ticket := &tcpTicket{text: rand.Text()[:ticketSize]}
	for range lanes {
		ticket.conns = append(ticket.conns, make(chan *net.TCPConn, 1))
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.tickets[ticket.text] = ticket
	return ticket
}

// revoke ends a ticket, which may be nil, and closes the connections that no lane took.
func (l *tcpListener) revoke(ticket *tcpTicket) {
	if ticket == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.tickets, ticket.text)
	for _, arrival := range ticket.conns {
		select {
		case conn := <-arrival:
			_ = conn.Close()
		default:
		}
	}
}
