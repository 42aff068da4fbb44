// Package xsk provides Linux AF_XDP sockets. It knows no protocol: it moves
// whole Ethernet frames between a program and one queue of a network device.
//
// A socket shares a block of memory (the UMEM) and four rings with the kernel:
//
//	fill        we offer empty buffers  ->  rx          the kernel returns them full
//	tx          we offer full buffers   ->  completion  the kernel returns them sent
//
// Frames arrive only if an XDP program redirects them to the socket's
// descriptor. Loading one is the caller's job.
//
// [Open] needs CAP_NET_RAW. A privileged process can instead [Create] and bind
// a [Handle] and pass its descriptors to one that has no privileges at all.
//
// Sending and receiving never block and never allocate. The descriptor is kept
// away from Go's network poller, which would double the latency; to sleep,
// check [Socket.Pending] and then poll [Socket.FD].
package xsk

import (
	"cmp"
	"fmt"
	"math/bits"
)

const (
	// headroom is what the kernel keeps free at the start of a receive buffer.
	headroom = 256
	// maxJoined is the longest frame of a multi-buffer socket.
	maxJoined = 16 << 10
	// maxBuffers bounds each kind of buffer, and so the UMEM.
	maxBuffers = 1 << 16
)

// Config describes a socket. Zero sizes take their defaults.
type Config struct {
	// Ifindex and Queue name the device and its queue.
	Ifindex, Queue int
	// BufferSize is 2048 (the default) or 4096. A buffer holds a frame that is
	// 256 bytes shorter.
	BufferSize int
	// RxBuffers (default 2048) and TxBuffers (default 1024) are powers of two
	// from 64 to 65536.
	RxBuffers, TxBuffers int
	// MultiBuffer lets a frame span buffers, up to 16 KiB. It needs Linux 6.6
	// and a program loaded for fragments, and some drivers copy because of it.
	MultiBuffer bool
	// Copy declines zero-copy, which is otherwise used where the driver has it.
	// In zero-copy the socket's memory receives all of the queue's traffic, also
	// what the program passes to the kernel.
	Copy bool
	// SpareBuffers, at most 65536, are receive buffers beyond those that can fill
	// unread. In zero-copy a device that runs out of buffers receives nothing on
	// that queue, for anyone. To outlast a stopped reader, give as many as its ring
	// holds (ethtool -g), plus what one Receive takes, plus 32.
	SpareBuffers int
}

// MemorySize is how many bytes of memory the socket's buffers lock.
func (c Config) MemorySize() int {
	c = c.withDefaults()
	return (c.fillBuffers() + c.TxBuffers) * c.BufferSize
}

// fillBuffers counts all receive buffers. The spare ones are rounded up, so
// that the memory is whole pages of any size.
func (c Config) fillBuffers() int { return c.RxBuffers + (c.SpareBuffers+63)&^63 }

// fillRing is the power of two that has room for them.
func (c Config) fillRing() int { return 1 << bits.Len(uint(c.fillBuffers()-1)) }

// MaxFrame is the longest Ethernet frame that the socket sends and receives.
func (c Config) MaxFrame() int {
	if c.MultiBuffer {
		return maxJoined
	}
	return c.withDefaults().BufferSize - headroom
}

func (c Config) withDefaults() Config {
	c.BufferSize = cmp.Or(c.BufferSize, 2048)
	c.RxBuffers = cmp.Or(c.RxBuffers, 2048)
	c.TxBuffers = cmp.Or(c.TxBuffers, 1024)
	return c
}

func (c Config) check() error {
	if c.Ifindex <= 0 || c.Queue < 0 {
		return fmt.Errorf("xsk: interface %d, queue %d: interfaces count from 1 and queues from 0", c.Ifindex, c.Queue)
	}
	if c.BufferSize != 2048 && c.BufferSize != 4096 {
		return fmt.Errorf("xsk: BufferSize is %d: use 2048 or 4096", c.BufferSize)
	}
	for _, n := range []int{c.RxBuffers, c.TxBuffers} {
		if n < 64 || n > maxBuffers || n&(n-1) != 0 {
			return fmt.Errorf("xsk: %d buffers: use a power of two from 64 to %d", n, maxBuffers)
		}
	}
	if c.SpareBuffers < 0 || c.SpareBuffers > maxBuffers {
		return fmt.Errorf("xsk: SpareBuffers is %d: use 0 to %d", c.SpareBuffers, maxBuffers)
	}
	return nil
}

// Stats counts what a socket could not deliver.
type Stats struct {
	// RxDropped frames found no free buffer or were too long.
	RxDropped uint64
	// RxRingFull frames found the receive ring full.
	RxRingFull uint64
	// FillRingEmpty counts the times that the kernel found no free buffer.
	FillRingEmpty uint64
	// RxInvalid and TxInvalid count descriptors that the kernel rejected.
	RxInvalid, TxInvalid uint64
	// TxDropped frames were refused by the device.
	TxDropped uint64
}
