package xsk

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// Socket is an AF_XDP socket. One goroutine may receive (Receive, Pending)
// while one other sends (Buffer, Commit, Flush, Unsent, Stats).
type Socket struct {
	fd  int
	cfg Config
	// memory holds the send buffers and then the receive buffers.
	memory []byte
	receiver
	sender
}

func newSocket(fd int, cfg Config) *Socket {
	s := &Socket{fd: fd, cfg: cfg}
	s.buffers = uint32(cfg.fillBuffers())
	s.free = newFreeSet(cfg.TxBuffers)
	if cfg.MultiBuffer {
		s.joined = make([]byte, 0, joinSpace)
	}
	return s
}

func (s *Socket) mapRings() error {
	off, err := getOption[unix.XDPMmapOffsets](s.fd, unix.XDP_MMAP_OFFSETS)
	if err != nil {
		return fmt.Errorf("xsk: find the rings: %w", err)
	}
	if err := s.fill.mmap(s.fd, unix.XDP_UMEM_PGOFF_FILL_RING, off.Fr, s.cfg.fillRing()); err != nil {
		return err
	}
	s.fill.next = s.fill.producer.Load()
	s.offered = s.fill.next
	return errors.Join(
		s.rx.mmap(s.fd, unix.XDP_PGOFF_RX_RING, off.Rx, s.cfg.RxBuffers),
		s.tx.mmap(s.fd, unix.XDP_PGOFF_TX_RING, off.Tx, s.cfg.TxBuffers),
		s.completion.mmap(s.fd, unix.XDP_UMEM_PGOFF_COMPLETION_RING, off.Cr, s.cfg.TxBuffers),
	)
}

// FD is the descriptor, for an XSKMAP or for poll. The Socket keeps it.
func (s *Socket) FD() int { return s.fd }

// Queue is the device queue that the socket is bound to.
func (s *Socket) Queue() int { return s.cfg.Queue }

// MaxFrame is the longest frame that the socket carries. The device's MTU may be lower.
func (s *Socket) MaxFrame() int { return s.cfg.MaxFrame() }

// Capacity is how many buffers can fill unread before frames are dropped.
func (s *Socket) Capacity() int { return s.cfg.RxBuffers - refillBatch }

// ZeroCopy is whether the driver works in the socket's buffers directly. It asks the kernel.
func (s *Socket) ZeroCopy() bool { return zeroCopy(s.fd) }

// Stats returns the socket's counts since it was created.
func (s *Socket) Stats() (Stats, error) {
	stats, err := kernelStats(s.fd)
	stats.TxDropped = s.dropped
	return stats, err
}

// Close releases the socket. Frames and buffers that it lent become invalid,
// and no other method may run during or after it. Closing again does nothing.
func (s *Socket) Close() error {
	memory := s.memory
	s.memory = nil
	// A mapped ring would keep the socket, and so the queue, in use.
	return errors.Join(s.fill.unmap(), s.rx.unmap(), s.tx.unmap(), s.completion.unmap(), unmap(memory), closeOnce(&s.fd))
}

func zeroCopy(fd int) bool {
	flags, err := getOption[uint32](fd, unix.XDP_OPTIONS)
	return err == nil && flags&unix.XDP_OPTIONS_ZEROCOPY != 0
}

func kernelStats(fd int) (Stats, error) {
	k, err := getOption[unix.XDPStatistics](fd, unix.XDP_STATISTICS)
	if err != nil {
		return Stats{}, fmt.Errorf("xsk: read statistics: %w", err)
	}
	return Stats{
		RxDropped:     k.Rx_dropped,
		RxRingFull:    k.Rx_ring_full,
		FillRingEmpty: k.Rx_fill_ring_empty_descs,
		RxInvalid:     k.Rx_invalid_descs,
		TxInvalid:     k.Tx_invalid_descs,
	}, nil
}
