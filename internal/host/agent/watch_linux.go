package agent

import (
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/xfab-io/xfab/internal/host/unixsock"
)

const (
	watcherKind = "watcher"
	// watchPause bounds what anyone can make a watching process do by knocking.
	watchPause = 20 * time.Millisecond
)

// Watcher tells when a Claim is worth repeating: an agent has come, gone or resumed, or
// a queue has become free. It costs nothing in between. Start it before the
// first Claim, and nothing is missed.
type Watcher struct {
	C <-chan struct{}

	listener *net.UnixListener
}

// Watch starts a Watcher for the calling thread's network namespace.
func Watch() (*Watcher, error) {
	listener, err := unixsock.Listen(watcherKind)
	if err != nil {
		return nil, explain(fmt.Errorf("watch for agents: %w", err))
	}
	c := make(chan struct{}, 1)
	go func() {
		for {
			knock, err := listener.Accept()
			if errors.Is(err, net.ErrClosed) {
				return
			}
			if err == nil {
				knock.Close()
				select {
				case c <- struct{}{}:
				default:
				}
			}
			time.Sleep(watchPause)
		}
	}()
	return &Watcher{C: c, listener: listener}, nil
}

// Close stops the Watcher.
func (w *Watcher) Close() error { return w.listener.Close() }

// wakeWatchers knocks at every Watcher. One that it misses stays on kernel UDP.
func wakeWatchers() error {
	names, err := unixsock.Find(watcherKind)
	for _, name := range names {
		if conn, dialErr := unixsock.Dial(name); dialErr == nil {
			conn.Close()
		} else if dialErr = explain(dialErr); explained(dialErr) {
			err = dialErr
		}
	}
	return err
}
