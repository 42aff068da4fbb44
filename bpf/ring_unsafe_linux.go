package bpf

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// recordAlign is the kernel's alignment of records, and the size of its header before each.
	recordAlign = unix.BPF_RINGBUF_HDR_SZ
	// lengthSize is what precedes the frame in struct record, and longestRecord is JUMBO_RECORD.
	lengthSize, longestRecord = 2, 9208
)

// Ring is the reading end of a ring buffer, for one goroutine at a time. Programs on
// any core advance the producer's position, and we advance the consumer's.
//
// The kernel interrupts itself to wake a reader whenever it adds a record right at
// the consumer's position. So we publish a position just short of ours while we
// poll, and the true one only before a sleep.
type Ring struct {
	producer, consumer *atomic.Uintptr
	// data is mapped twice in a row, so that no record wraps.
	data            []byte
	next, published uintptr
	size, peak      uintptr
	// copies holds the frames of one Receive, since data is read-only.
	copies  []byte
	touched byte

	fd                 int
	writable, readOnly []byte
}

// MapRing maps a ring of that size from NewRing. It keeps a descriptor of its own.
func MapRing(fd, size int) (_ *Ring, err error) {
	page := os.Getpagesize()
	r := &Ring{size: uintptr(size), copies: make([]byte, 0, 8*longestRecord)}
	if r.fd, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0); err == nil {
		r.writable, err = unix.Mmap(fd, 0, page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	if err == nil {
		r.readOnly, err = unix.Mmap(fd, int64(page), page+2*size, unix.PROT_READ, unix.MAP_SHARED)
	}
	if err != nil {
		_ = r.Close() // as far as it was opened
		return nil, fmt.Errorf("map a ring: %w", err)
	}
	r.consumer, r.producer = (*atomic.Uintptr)(unsafe.Pointer(&r.writable[0])), (*atomic.Uintptr)(unsafe.Pointer(&r.readOnly[0]))
	r.data = r.readOnly[page:]
	return r, nil
}

// Receive puts the frames that have arrived into into, and returns their number.
// They are lent until the next Receive, and may be overwritten.
func (r *Ring) Receive(into [][]byte) (n int) {
	end := r.producer.Load()
	if end == r.next {
		return 0
	}
	r.peak = max(r.peak, end-r.next)
	for copies := r.copies; r.next != end && n < len(into) && cap(copies)-len(copies) >= longestRecord; {
		record := r.data[r.next&(r.size-1):]
		// Another core wrote it. Asking for a short record's cache lines together overlaps the waits.
		r.touched += record[64] + record[128] + record[160]
		header := (*atomic.Uint32)(unsafe.Pointer(&record[0])).Load()
		if header&unix.BPF_RINGBUF_BUSY_BIT != 0 {
			break
		}
		if header&unix.BPF_RINGBUF_DISCARD_BIT == 0 {
			start, length := len(copies), binary.NativeEndian.Uint16(record[recordAlign:])
			copies = append(copies, record[recordAlign+lengthSize:][:length]...)
			into[n] = copies[start:len(copies):len(copies)]
			n++
		}
		r.next += recordAlign + uintptr(header&^unix.BPF_RINGBUF_DISCARD_BIT) // the program's sizes are aligned
	}
	if r.next-r.published >= r.size/16 {
		r.publish(r.next - recordAlign)
	}
	return n
}

func (r *Ring) publish(position uintptr) {
	r.published = position
	r.consumer.Store(position)
}

// Pending is whether Receive has frames to return. Once it has said no, FD polls
// readable exactly when one arrives.
func (r *Ring) Pending() bool {
	r.publish(r.next)
	return r.producer.Load() != r.next
}

// Outgrown is whether the ring has been more than half full, and is empty now.
func (r *Ring) Outgrown() bool { return r.peak > r.size/2 && r.producer.Load() == r.next }

// Size is the ring's size in bytes.
func (r *Ring) Size() int { return int(r.size) }

// FD is the descriptor to poll.
func (r *Ring) FD() int { return r.fd }

// Close unmaps the ring.
func (r *Ring) Close() (err error) {
	for _, m := range [][]byte{r.writable, r.readOnly} {
		if m != nil {
			err = errors.Join(err, unix.Munmap(m))
		}
	}
	if r.fd >= 0 {
		err = errors.Join(err, unix.Close(r.fd))
	}
	*r = Ring{fd: -1}
	return err
}
