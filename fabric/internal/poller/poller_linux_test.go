package poller

import (
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/internal/mono"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// withPipe returns a Set whose one member is the reading end of a pipe.
func withPipe(t *testing.T) (s *Set, r, w int) {
	t.Helper()
	s, err := New()
	must(t, err)
	var fds [2]int
	must(t, unix.Pipe2(fds[:], unix.O_CLOEXEC))
	t.Cleanup(func() {
		must(t, s.Close())
		must(t, unix.Close(fds[0]))
		must(t, unix.Close(fds[1]))
	})
	must(t, s.Add(fds[0]))
	return s, fds[0], fds[1]
}

func fill(t *testing.T, w int) {
	t.Helper()
	_, err := unix.Write(w, []byte{1})
	must(t, err)
}

// ends fails unless a Sleep without a deadline returns, once then has run.
func ends(t *testing.T, s *Set, then func()) {
	t.Helper()
	done := make(chan struct{})
	go func() { s.Sleep(mono.Never); close(done) }()
	time.Sleep(2 * time.Millisecond)
	then()
	select {
	case <-done:
	case <-time.After(time.Minute):
		t.Fatal("still asleep")
	}
}

func lasts(t *testing.T, s *Set) {
	t.Helper()
	until := mono.Now() + mono.Time(5*time.Millisecond)
	s.Sleep(until)
	if early := until - mono.Now(); early > 0 {
		t.Fatalf("woke %v early", time.Duration(early))
	}
}

func TestSleepEndsWhileAMemberIsReadable(t *testing.T) {
	s, r, w := withPipe(t)
	lasts(t, s)
	ends(t, s, func() { fill(t, w) })
	ends(t, s, func() {})
	_, err := unix.Read(r, []byte{0})
	must(t, err)
	lasts(t, s)
	fill(t, w)
	s.Remove(r)
	lasts(t, s)
	ends(t, s, func() { must(t, s.Add(r)) })
}

func TestArrivalsWakeNobodyBetweenSleeps(t *testing.T) {
	s, _, w := withPipe(t)
	ends(t, s, func() { fill(t, w) })
	fill(t, w)
	n, err := unix.Poll([]unix.PollFd{{Fd: int32(s.epoll), Events: unix.POLLIN}}, 0)
	if n > 0 {
		t.Fatalf("the epoll is readable (%v)", err)
	}
}

func TestWakeEndsOneSleep(t *testing.T) {
	s, _, _ := withPipe(t)
	s.Wake()
	s.Wake()
	ends(t, s, func() {})
	lasts(t, s)
	ends(t, s, s.Wake)
}

func TestNoWakeIsLost(t *testing.T) {
	s, _, _ := withPipe(t)
	const rounds = 2000
	var sent atomic.Int64
	seen := make(chan struct{})
	go func() {
		for i := range int64(rounds) {
			for sent.Load() == i {
				s.Sleep(mono.Never)
			}
			seen <- struct{}{}
		}
	}()
	for i := range rounds {
		sent.Add(1)
		s.Wake()
		select {
		case <-seen:
		case <-time.After(time.Minute):
			t.Fatalf("wake %d was lost", i)
		}
	}
}

func TestCloseEndsEverySleep(t *testing.T) {
	s, r, _ := withPipe(t)
	ends(t, s, func() { must(t, s.Close()) })
	ends(t, s, s.Wake)
	if s.Add(r) == nil {
		t.Error("Add worked after Close")
	}
}

func TestSleepDoesNotAllocate(t *testing.T) {
	s, _, w := withPipe(t)
	fill(t, w)
	if n := testing.AllocsPerRun(100, func() { s.Sleep(mono.Now() + mono.Time(time.Hour)) }); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

// An event on the epoll wakes a thread of the netpoller, whether or not anyone sleeps.
func TestMembersAreSilentBetweenSleeps(t *testing.T) {
	for name, before := range map[string]func(*Set){
		"added":     func(*Set) {},
		"woken":     func(s *Set) { ends(t, s, s.Wake) },
		"timed out": func(s *Set) { lasts(t, s) },
	} {
		s, _, w := withPipe(t)
		before(s)
		fill(t, w)
		if n, err := unix.Poll([]unix.PollFd{{Fd: int32(s.epoll), Events: unix.POLLIN}}, 0); n > 0 {
			t.Errorf("%s: the epoll has an event (%v)", name, err)
		}
		ends(t, s, func() {})
	}
}

func TestBlockEnds(t *testing.T) {
	for name, end := range map[string]func(s *Set, w int){
		"readable": func(_ *Set, w int) { fill(t, w) },
		"woken":    func(s *Set, _ int) { s.Wake() },
		"closed":   func(s *Set, _ int) { must(t, s.Close()) },
		"due":      func(s *Set, _ int) { s.Block(mono.Now().Add(time.Millisecond)) },
	} {
		s, _, w := withPipe(t)
		s.Wake()
		s.Block(mono.Now().Add(time.Hour)) // takes that Wake, and no later Block does
		const threads = 2
		done := make(chan struct{}, threads)
		for range threads {
			go func() { s.Block(mono.Now().Add(time.Hour)); done <- struct{}{} }()
		}
		for blocked := 0; blocked < threads && len(done) == 0; time.Sleep(time.Millisecond) {
			s.mu.Lock()
			blocked = s.blocked
			s.mu.Unlock()
		}
		if len(done) > 0 {
			t.Fatalf("%s: Block returned for no reason", name)
		}
		end(s, w)
		for range threads {
			select {
			case <-done:
			case <-time.After(10 * time.Second):
				t.Fatalf("%s: Block did not return", name)
			}
		}
	}
}
