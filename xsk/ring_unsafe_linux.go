package xsk

import (
	"fmt"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ring is one of the four queues shared with the kernel. It has one producer
// and one consumer, and each writes only its own index. Entries are read after
// loading the other side's index and written before storing ours, and Go's
// atomics supply that order. A store is a full barrier, so callers advance
// next entry by entry and publish it once a batch.
type ring[T any] struct {
	producer, consumer, flags *atomic.Uint32
	entries                   []T
	mask                      uint32
	// next is our index, which may be ahead of the published one.
	next    uint32
	mapping []byte
}

func (r *ring[T]) mmap(fd int, page int64, off unix.XDPRingOffset, size int) error {
	var entry T
	length := int(off.Desc) + size*int(unsafe.Sizeof(entry))
	m, err := unix.Mmap(fd, page, length, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err != nil {
		return fmt.Errorf("xsk: map a ring: %w", err)
	}
	*r = ring[T]{
		producer: (*atomic.Uint32)(unsafe.Pointer(&m[off.Producer])),
		consumer: (*atomic.Uint32)(unsafe.Pointer(&m[off.Consumer])),
		flags:    (*atomic.Uint32)(unsafe.Pointer(&m[off.Flags])),
		entries:  unsafe.Slice((*T)(unsafe.Pointer(&m[off.Desc])), size),
		mask:     uint32(size - 1),
		mapping:  m,
	}
	return nil
}

func (r *ring[T]) at(i uint32) *T { return &r.entries[i&r.mask] }

func (r *ring[T]) push(entry T) {
	*r.at(r.next) = entry
	r.next++
}

func (r *ring[T]) needsWakeup() bool { return r.flags.Load()&unix.XDP_RING_NEED_WAKEUP != 0 }

func (r *ring[T]) unmap() error {
	m := r.mapping
	*r = ring[T]{}
	return unmap(m)
}

func unmap(m []byte) error {
	if m == nil {
		return nil
	}
	return unix.Munmap(m)
}

// kick asks the kernel to work on the rings; call is sendto or recvfrom. It
// cannot block, so the scheduler need not hear of it.
func kick(call uintptr, fd int) unix.Errno {
	_, _, errno := syscall.RawSyscall6(call, uintptr(fd), 0, 0, unix.MSG_DONTWAIT, 0, 0)
	return errno
}

func getOption[T any](fd, name int) (T, error) {
	var value T
	size := uint32(unsafe.Sizeof(value))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_XDP, uintptr(name),
		uintptr(unsafe.Pointer(&value)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return value, errno
	}
	return value, nil
}

func registerMemory(fd int, memory []byte, bufferSize int) error {
	reg := unix.XDPUmemReg{
		Addr: uint64(uintptr(unsafe.Pointer(&memory[0]))),
		Len:  uint64(len(memory)),
		Size: uint32(bufferSize),
	}
	_, _, errno := unix.Syscall6(unix.SYS_SETSOCKOPT, uintptr(fd), unix.SOL_XDP, unix.XDP_UMEM_REG,
		uintptr(unsafe.Pointer(&reg)), unsafe.Sizeof(reg), 0)
	if errno != 0 {
		return errno
	}
	return nil
}
