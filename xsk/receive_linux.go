package xsk

import "golang.org/x/sys/unix"

const (
	// refillBatch is how many used buffers a busy receiver gathers before it
	// gives them back.
	refillBatch = 32
	// joinSpace holds the multi-buffer frames of one Receive.
	joinSpace = 16 * maxJoined
)

type receiver struct {
	rx   ring[unix.XDPDesc] // we consume
	fill ring[uint64]       // we produce
	// offered is the fill index that the kernel knows. Entries from there to
	// fill.next are buffers that we have read, and may still have lent.
	offered uint32
	// woken is offered as it was when the driver was last woken.
	woken   uint32
	buffers uint32
	joined  []byte
	touched byte
}

// Receive puts the frames that have arrived into into, and returns their
// number. They are lent until the next Receive, and may be overwritten.
func (s *Socket) Receive(into [][]byte) int {
	end := s.rx.producer.Load()
	idle := end == s.rx.next
	// Publishing costs two barriers, best paid when nothing waits.
	if used := s.fill.next - s.offered; used >= refillBatch || idle && used > 0 {
		s.rx.consumer.Store(s.rx.next)
		s.fill.producer.Store(s.fill.next)
		s.offered = s.fill.next
		// The oldest offered buffer is filled next. A look at its headroom loads the TLB meanwhile.
		s.touched = s.memory[*s.fill.at(s.fill.next - s.buffers)]
	}
	if idle {
		if s.takeWakeup() {
			_ = kick(unix.SYS_RECVFROM, s.fd)
		}
		return 0
	}

	// Another core wrote the frame, most likely into the oldest offered buffer.
	// Asking for it now overlaps that wait with the one for its descriptor.
	first := s.memory[*s.fill.at(s.fill.next - s.buffers)+headroom:]
	s.touched += first[0] + first[64] + first[128]

	s.joined = s.joined[:0]
	n := 0
	for ; n < len(into) && s.rx.next != end; n++ {
		if !s.continues(s.rx.next) {
			into[n] = s.take()
		} else if into[n] = s.join(end); into[n] == nil {
			break
		}
	}
	return n
}

// takeWakeup is whether to wake a zero-copy driver, which stops looking for buffers
// when it runs dry. Some ask whenever they are idle, but only new buffers can help.
func (r *receiver) takeWakeup() bool {
	if r.woken == r.offered || !r.fill.needsWakeup() {
		return false
	}
	r.woken = r.offered
	return true
}

func (s *Socket) continues(i uint32) bool { return s.rx.at(i).Options&unix.XDP_PKT_CONTD != 0 }

// take consumes one descriptor and queues its buffer for the next refill.
func (s *Socket) take() []byte {
	d := *s.rx.at(s.rx.next)
	s.rx.next++
	s.fill.push(d.Addr &^ uint64(s.cfg.BufferSize-1))
	end := d.Addr + uint64(d.Len)
	return s.memory[d.Addr:end:end]
}

// join copies the next frame's buffers together. It takes nothing and returns
// nil if the frame is not all there or must wait for room.
func (s *Socket) join(end uint32) []byte {
	last, size := s.rx.next, 0
	for ; ; last++ {
		if last == end {
			return nil
		}
		size += int(s.rx.at(last).Len)
		if !s.continues(last) {
			break
		}
	}
	start := len(s.joined)
	if start+size > cap(s.joined) {
		return nil
	}
	for s.rx.next != last+1 {
		s.joined = append(s.joined, s.take()...)
	}
	return s.joined[start : start+size : start+size]
}

// Pending is whether Receive has frames to return. Once it has said no, FD
// polls readable exactly when one arrives. Lent frames stay valid.
func (s *Socket) Pending() bool {
	if s.rx.consumer.Load() != s.rx.next {
		s.rx.consumer.Store(s.rx.next)
	}
	return s.rx.producer.Load() != s.rx.next
}
