package xsk

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// leastBudget is how many frames one system call copies, where txBudget cannot be set.
const leastBudget = 32

type sender struct {
	tx         ring[unix.XDPDesc] // we produce
	completion ring[uint64]       // we consume
	free       freeSet
	// lent is the first buffer of the run that Buffer last returned.
	lent    int
	dropped uint64
}

// Buffer returns room for a frame of size bytes, to be followed by Commit. It
// returns nil if size is beyond MaxFrame, or while all buffers are in flight.
// A Buffer that is not committed costs nothing.
func (s *Socket) Buffer(size int) []byte {
	if size <= 0 || size > s.cfg.BufferSize-headroom && size > s.MaxFrame() {
		return nil
	}
	count := 1
	if size > s.cfg.BufferSize {
		count = (size + s.cfg.BufferSize - 1) / s.cfg.BufferSize
	}
	if s.lent = s.free.find(count); s.lent < 0 {
		s.reap()
		if s.lent = s.free.find(count); s.lent < 0 {
			return nil
		}
	}
	start := s.lent * s.cfg.BufferSize
	return s.memory[start : start+size : start+size]
}

// Commit queues the first n bytes of the last Buffer for the next Flush.
func (s *Socket) Commit(n int) {
	for i := s.lent; n > 0; i++ {
		part := min(n, s.cfg.BufferSize)
		d := unix.XDPDesc{Addr: uint64(i * s.cfg.BufferSize), Len: uint32(part)}
		if n -= part; n > 0 {
			d.Options = unix.XDP_PKT_CONTD
		}
		s.free.remove(i)
		s.tx.push(d)
	}
}

// Flush sends the committed frames, as far as the device takes them; Unsent
// tells if some remain. An error is ENETDOWN while the device is down, and
// ENXIO once it is gone.
func (s *Socket) Flush() error {
	if s.tx.producer.Load() != s.tx.next {
		s.tx.producer.Store(s.tx.next)
	}
	var err error
	droppedBefore := s.dropped
	// A kernel that has spent a call's budget may not show its progress until
	// the end, so make as many calls as the frames could need.
	for calls := s.Unsent()/leastBudget + 1; calls > 0 && s.Unsent() > 0 && s.tx.needsWakeup(); {
		switch errno := kick(unix.SYS_SENDTO, s.fd); errno {
		case 0:
			// All was copied, or a zero-copy driver is now at work.
			calls = 0
		case unix.EBUSY:
			// A dropped frame ends the call early. There cannot be more than the ring holds.
			if s.dropped++; s.dropped-droppedBefore >= uint64(s.cfg.TxBuffers) {
				calls = 0
			}
		case unix.EAGAIN, unix.ENOBUFS, unix.EINTR:
			// The call's budget is spent, or the device's queue is full.
			calls--
		default:
			err, calls = sendError(errno), 0
		}
	}
	s.reap()
	return err
}

// Unsent is how many committed buffers the kernel has yet to take. While it is
// above zero, call Flush again soon.
func (s *Socket) Unsent() int { return int(s.tx.next - s.tx.consumer.Load()) }

// reap frees the buffers that the kernel is done with.
func (s *Socket) reap() {
	c := &s.completion
	end := c.producer.Load()
	if end == c.next {
		return
	}
	for ; c.next != end; c.next++ {
		s.free.add(int(uint32(*c.at(c.next)) / uint32(s.cfg.BufferSize)))
	}
	c.consumer.Store(end)
}

// sendError is an errno that fits in an interface without allocation.
type sendError uint8

func (e sendError) Error() string { return fmt.Sprintf("xsk: send: %v", unix.Errno(e)) }
func (e sendError) Unwrap() error { return unix.Errno(e) }
