package agent

import "github.com/xfab-io/xfab/xsk"

// Request asks for AF_XDP sockets.
type Request struct {
	Socket, Ifindex, Queues int
	Attach                  bool
}

// Lease is a client's hold on its sockets.
type Lease struct {
	Sockets []*xsk.Socket
	Mode    string
	Queues  int
}

// Claim gets sockets from the interface's agent.
func Claim(Request) (*Lease, error) { return nil, ErrNoAgent }

// Gone is closed when the sockets no longer receive.
func (l *Lease) Gone() <-chan struct{} { return nil }

// Close gives the sockets back.
func (l *Lease) Close() error { return nil }

// Watcher tells when a Claim is worth repeating.
type Watcher struct{ C <-chan struct{} }

// Watch starts a Watcher.
func Watch() (*Watcher, error) { return &Watcher{}, nil }

// Close stops the Watcher.
func (w *Watcher) Close() error { return nil }
