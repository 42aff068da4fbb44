package multiproc

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"runtime/pprof"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/xfab-io/xfab/fabric"
)

// The notes that every side says.
const (
	pidNote    = "pid"
	doneNote   = "done by side"
	failedNote = "failed"
)

// A Side is one process of a test. Its helpers fail the test on any error
// that they were not told to expect. They may be called from goroutines of Go.
type Side struct {
	testing.TB
	Setup
	// Index is the side's place in the Test.
	Index int
	// IP is its host's address, or empty if any will do.
	IP string
	// Ctx ends when the test has failed or hangs.
	Ctx context.Context
	// Config is what Open uses. Its PeerTimeout is so long that no load on the
	// machine loses a peer; see ShortTimeout.
	Config fabric.Config
	// E is the endpoint opened last, and Q a queue of it.
	E *fabric.Endpoint
	Q *fabric.Queue

	open     []*fabric.Endpoint
	notes    Notes
	requests atomic.Int32
	dials    atomic.Int32
	writing  sync.Mutex
}

var errDismissed = errors.New("another side has failed")

func runSide(t testing.TB, part func(*Side), hangTimeout time.Duration) {
	ctx, cancel := context.WithCancelCause(context.Background())
	setup := mine.Setup
	s := &Side{TB: t, Setup: setup, Index: mine.Side, IP: mine.IP, Ctx: ctx}
	s.Config = fabric.Config{
		Backend: setup.Backend, Device: setup.Device, Secret: setup.Secret, Options: setup.Options,
		PeerTimeout: setup.Time(30 * time.Second),
	}
	hung := func() {
		if s.E != nil {
			go func() { fmt.Printf("stats: %+v\n", s.E.Stats()) }()
		}
		cancel(errors.New("the test hangs"))
		time.Sleep(setup.Time(10 * time.Second))
		_ = pprof.Lookup("goroutine").WriteTo(os.Stdout, 1)
		os.Exit(1)
	}
	time.AfterFunc(hangTimeout, hung)
	go func() {
		for lines := json.NewDecoder(input); ; {
			var n note
			if lines.Decode(&n) != nil {
				cancel(errDismissed)
				return
			}
			s.notes.put(n.Name, n.Value)
		}
	}()

	t.Cleanup(func() {
		for _, e := range s.open {
			_ = e.Close() // the other sides leave at the same time
		}
	})
	defer func() {
		if t.Failed() {
			s.Say(Name(failedNote, s.Index))
			s.Say(failedNote)
		}
	}()
	s.Say(Name(pidNote, s.Index), os.Getpid())
	part(s)
	if !t.Failed() {
		s.Say(Name(doneNote, s.Index))
		<-ctx.Done()
	}
}

// Say tells every side that something has happened, with at most one value.
// A name is said once.
func (s *Side) Say(name string, value ...any) {
	s.Helper()
	s.synchronize()
	n := note{Name: name}
	if len(value) > 0 {
		var err error
		n.Value, err = json.Marshal(value[0])
		s.Must(err)
	}
	s.write(n)
}

func (s *Side) write(n note) {
	line, _ := json.Marshal(n) // its Value is already valid
	s.writing.Lock()
	defer s.writing.Unlock()
	fmt.Printf("%s%s\n", noteMark, line)
}

// Await waits until some side has said name.
func (s *Side) Await(name string) {
	s.Helper()
	s.Must(s.notes.Get(s.Ctx, name, nil))
	s.synchronize()
}

// Heard reports whether some side has said name yet.
func (s *Side) Heard(name string) bool { return s.notes.has(name) }

// Hear is Await, and returns the value said.
func Hear[T any](s *Side, name string) (value T) {
	s.Helper()
	s.Must(s.notes.Get(s.Ctx, name, &value))
	s.synchronize()
	return value
}

// Racing reports whether the race detector is built in.
var Racing = sync.OnceValue(func() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
})

// synchronize takes the endpoint's lock. A note orders this side's use of a region
// with a peer's, but the race detector cannot follow it through another process.
func (s *Side) synchronize() {
	if Racing() && s.E != nil {
		s.E.Stats()
	}
}

// Go runs f(0) to f(n-1) at once, and waits for them.
func (s *Side) Go(n int, f func(i int)) {
	var group sync.WaitGroup
	for i := range n {
		group.Go(func() {
			defer func() {
				if s.Failed() {
					s.Say(failedNote) // ends Ctx, and so frees the others
				}
			}()
			f(i)
		})
	}
	group.Wait()
	if s.Failed() {
		s.FailNow()
	}
}

// Eventually waits until holds returns true.
func (s *Side) Eventually(what string, holds func() bool) {
	s.Helper()
	for !holds() {
		if s.Ctx.Err() != nil {
			s.Fatalf("waiting until %s: %v", what, context.Cause(s.Ctx))
		}
		time.Sleep(s.Time(2 * time.Millisecond))
	}
}

// Linger gives what must not happen the time to happen.
func (s *Side) Linger() { time.Sleep(s.Time(150 * time.Millisecond)) }

// ShortTimeout shortens PeerTimeout, for a test that waits it out, and returns it.
func (s *Side) ShortTimeout() time.Duration {
	s.Config.PeerTimeout = s.Time(2 * time.Second)
	return s.Config.PeerTimeout
}

// Within fails the test if f takes longer than limit. It allows half a second
// on top, and the time for which a loaded machine kept this process waiting.
func (s *Side) Within(limit time.Duration, what string, f func()) {
	s.Helper()
	const tick = 10 * time.Millisecond
	start, done, stalls := time.Now(), make(chan struct{}), make(chan time.Duration, 1)
	go func() {
		var stalled time.Duration
		for !isClosed(done) {
			before := time.Now()
			time.Sleep(tick)
			stalled += max(time.Since(before)-2*tick, 0)
		}
		stalls <- stalled
	}()
	func() {
		defer close(done)
		f()
	}()
	if took, stalled := time.Since(start), <-stalls; took > limit+s.Time(500*time.Millisecond)+stalled {
		s.Errorf("%s took %v (%v of it stalled), want at most %v", what, took, stalled, limit)
	}
}
