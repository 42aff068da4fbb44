package poller

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xfab-io/xfab/internal/mono"
)

// The states of a Set.
const (
	awake int32 = iota
	asleep
	woken // Wake was called, and no Sleep has yet returned for it
)

// Set is some descriptors to sleep on. One goroutine at a time calls Sleep;
// the other methods may be called at any time, from anywhere.
type Set struct {
	state atomic.Int32
	file  *os.File // the epoll, as the netpoller knows it
	conn  syscall.RawConn
	fired func(uintptr) bool // s.collect, bound once so that Sleep does not allocate

	mu      sync.Mutex
	closed  bool
	epoll   int
	timer   int
	alarm   mono.Time // when the timer will fire, or mono.Never
	members []int
	armed   bool // whether the members are in the epoll
	events  [16]unix.EpollEvent
	blocker
}

// New returns an empty Set.
func New() (*Set, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create an epoll: %w", err)
	}
	// os.NewFile hands only a non-blocking descriptor to the netpoller.
	err = unix.SetNonblock(epoll, true)
	s := &Set{file: os.NewFile(uintptr(epoll), "epoll"), epoll: epoll, timer: -1, alarm: mono.Never, blocker: blocker{blockTimer: -1}}
	s.fired = s.collect
	if err == nil {
		err = s.start()
	}
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (s *Set) start() (err error) {
	// This fails if the netpoller did not take the file.
	if err = s.file.SetReadDeadline(time.Time{}); err != nil {
		return fmt.Errorf("watch an epoll: %w", err)
	}
	if s.conn, err = s.file.SyscallConn(); err != nil {
		return err
	}
	if s.timer, err = unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK); err != nil {
		return fmt.Errorf("create a timerfd: %w", err)
	}
	if s.blockTimer, err = unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC); err != nil {
		return fmt.Errorf("create a timerfd: %w", err)
	}
	// Edge-triggered, so that it need never be read.
	return s.control(unix.EPOLL_CTL_ADD, s.timer, unix.EPOLLIN|unix.EPOLLET)
}

// Add makes Sleep, also one under way, return while fd is readable or in error.
func (s *Set) Add(fd int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return os.ErrClosed
	}
	if err := s.control(unix.EPOLL_CTL_ADD, fd, unix.EPOLLIN|unix.EPOLLONESHOT); err != nil {
		return err
	}
	if s.members, s.watched = append(s.members, fd), nil; !s.armed {
		return s.control(unix.EPOLL_CTL_DEL, fd, 0)
	}
	return nil
}

// Remove undoes Add. Call it before closing fd.
func (s *Set) Remove(fd int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.armed && !s.closed {
		_ = s.control(unix.EPOLL_CTL_DEL, fd, 0) // fails only if it is no member
	}
	s.members = slices.DeleteFunc(s.members, func(member int) bool { return member == fd })
	s.watched = nil
}

func (s *Set) control(op, fd int, events uint32) error {
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(s.epoll, op, fd, &unix.EpollEvent{Events: events, Fd: int32(fd)}))
}

// Sleep blocks until a member is readable, the time given (which may be
// mono.Never), Wake or Close. It may return early.
func (s *Set) Sleep(until mono.Time) {
	if s.state.CompareAndSwap(awake, asleep) && s.arm(until) {
		if err := s.conn.Read(s.fired); err != nil {
			_ = s.file.SetReadDeadline(time.Time{}) // fails only after Close
		}
	}
	s.state.Store(awake)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.armed && !s.closed {
		s.disarm()
	}
}

// disarm takes the members out of the epoll. Even a silenced one would make the
// kernel take the epoll's lock for every packet, while its owner is polling.
func (s *Set) disarm() {
	for _, fd := range s.members {
		_ = s.control(unix.EPOLL_CTL_DEL, fd, 0) // fails only if arm did
	}
	s.armed = false
}

// arm readies the members and the timer, and reports whether to sleep.
func (s *Set) arm(until mono.Time) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	wait := int64(until - mono.Now())
	if s.closed || wait <= 0 {
		return false
	}
	s.armed = true
	for _, fd := range s.members {
		// Adding looks at the descriptor, so what came meanwhile is not missed.
		if s.control(unix.EPOLL_CTL_ADD, fd, unix.EPOLLIN|unix.EPOLLONESHOT) != nil {
			// The kernel is short of memory, and only the timer will wake us.
			wait = min(wait, int64(time.Millisecond))
			until = mono.Now().Add(time.Duration(wait))
		}
	}
	if until == s.alarm {
		return true
	}
	var spec unix.ItimerSpec // zero stops the timer
	if until != mono.Never {
		spec.Value = unix.NsecToTimespec(wait)
	}
	if unix.TimerfdSettime(s.timer, 0, &spec, nil) != nil {
		return false
	}
	s.alarm = until
	return true
}

// collect takes the epoll's events and reports whether there were any.
func (s *Set) collect(uintptr) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	n, err := unix.EpollWait(s.epoll, s.events[:], 0)
	if err != nil {
		return true
	}
	for _, event := range s.events[:n] {
		if event.Fd == int32(s.timer) {
			s.alarm = mono.Never
		}
	}
	return n > 0
}

// Wake ends the current or the next Sleep, and likewise Block.
func (s *Set) Wake() {
	s.unblock()
	if s.state.Swap(woken) == asleep {
		_ = s.file.SetReadDeadline(time.Unix(1, 0)) // fails only after Close
	}
}

// Close ends every Sleep and Block, now and later. The members stay open.
func (s *Set) Close() error {
	s.mu.Lock()
	already := s.closed
	s.closed = true
	s.mu.Unlock()
	if already {
		return nil
	}
	s.unblock()
	s.blocking.Wait()
	err := s.file.Close() // waits for collect
	for _, fd := range []int{s.timer, s.blockTimer} {
		if fd >= 0 {
			err = errors.Join(err, unix.Close(fd))
		}
	}
	return err
}

// Yield offers this core to other threads, if any are waiting for it.
func Yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
