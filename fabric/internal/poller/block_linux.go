package poller

import (
	"sync"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/internal/mono"
)

// blocker is the part of a Set that Block uses, under the Set's lock.
type blocker struct {
	// A timeout for each call would program the hardware twice, at a quarter of a round
	// trip's cost. So a timerfd is left running for as long as it is early enough.
	blockTimer int
	blockAlarm mono.Time
	watched    []unix.PollFd // that timer and the members, or nil if they have changed
	blocked    int           // threads in Block
	blocking   sync.WaitGroup
	unblocked  bool // from a Wake until the last of them has left
}

// Block is Sleep in one system call, which holds the thread: for waits of moments,
// and never until mono.Never. Any number of goroutines may call it at once.
func (s *Set) Block(until mono.Time) {
	now := mono.Now()
	s.mu.Lock()
	defer s.mu.Unlock()
	if until > now && !s.unblocked && !s.closed && (now < s.blockAlarm && s.blockAlarm <= until || s.setBlockTimer(now, until)) {
		if s.watched == nil {
			for _, fd := range append([]int{s.blockTimer}, s.members...) {
				s.watched = append(s.watched, unix.PollFd{Fd: int32(fd), Events: unix.POLLIN})
			}
		}
		watched := s.watched // shared, since nobody reads the results
		s.blocked++
		s.blocking.Add(1)
		s.mu.Unlock()
		_, _ = unix.Ppoll(watched, nil, nil) // a failure is an early return
		s.mu.Lock()
		s.blocked--
		s.blocking.Done()
	}
	s.unblocked = s.unblocked && s.blocked > 0
}

// setBlockTimer also makes the timer unreadable until then.
func (s *Set) setBlockTimer(now, until mono.Time) bool {
	s.blockAlarm = until
	return unix.TimerfdSettime(s.blockTimer, 0, &unix.ItimerSpec{Value: unix.NsecToTimespec(int64(until - now))}, nil) == nil
}

func (s *Set) unblock() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.blocked > 0 && !s.unblocked {
		s.setBlockTimer(0, 1) // If that fails, the earlier setting stands.
	}
	s.unblocked = true
}
