package shm

import (
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Each side of a pair writes one file and only reads the other's. A file is a page
// of control words and then a ring of records. A record starts a cache line, with a
// word that holds its position, kind and length. The reader polls that word.

const (
	ringSize   = 256 << 10
	lineSize   = 64
	headerSize = 8
	// maxRecord bounds a record with its header.
	maxRecord = 64 << 10
)

type recordKind uint8

const (
	// bytesRecord holds bytes of the stream.
	bytesRecord recordKind = iota + 1
	// dataRecord does too, from its second line on, which copies faster.
	dataRecord
	// skipRecord stands for data that could not be read, and takes the same room.
	skipRecord
	// askRecord holds the ref of a region that the writer would like to map.
	askRecord
)

// The values of control.state.
const (
	stateOpen = iota
	stateClosed
	stateAborted
)

// control is what a side tells the other besides records.
type control struct {
	// tail is how far it has read the other's ring.
	tail atomic.Uint64
	_    [2*lineSize - 8]byte
	// sleep holds the wake bits, and above them a count that tells one sleep from the next.
	sleep atomic.Uint64
	state atomic.Uint64
	// beat changes for as long as its process runs, and head is how far it had written by the last.
	beat, head atomic.Uint64
}

// ring is one side's file, mapped. The records are mapped twice in a row, so that
// none is ever in two parts.
type ring struct {
	*control
	records *[2 * ringSize]byte
}

var pageSize = unix.Getpagesize()

func ringFileSize() int { return pageSize + ringSize }

func mapRing(fd, protection int) (ring, error) {
	start, err := unix.MmapPtr(fd, 0, nil, uintptr(pageSize+2*ringSize), protection, unix.MAP_SHARED)
	if err != nil {
		return ring{}, err
	}
	r := ring{(*control)(start), (*[2 * ringSize]byte)(unsafe.Add(start, pageSize))}
	_, err = unix.MmapPtr(fd, int64(pageSize), unsafe.Pointer(&r.records[ringSize]), ringSize, protection, unix.MAP_SHARED|unix.MAP_FIXED)
	if err != nil {
		r.unmap()
	}
	return r, err
}

func (r *ring) unmap() {
	if r.control != nil {
		_ = unix.MunmapPtr(unsafe.Pointer(r.control), uintptr(pageSize+2*ringSize)) // fails only for what is not mapped
		*r = ring{}
	}
}

// at returns the ring from a position on.
func (r *ring) at(position uint64) []byte { return r.records[position%ringSize:][:ringSize] }

func (r *ring) header(position uint64) *atomic.Uint64 { return word(r.at(position)) }

// word returns the start of b, which is aligned.
func word(b []byte) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer((*[8]byte)(b))) }

// stamp is what marks the header at a position as new. It is never zero.
func stamp(position uint64) uint32 { return uint32(position/lineSize) | 1<<31 }

// span is the room that a record of size bytes takes.
func span(size int) uint64 { return uint64(size+lineSize-1) &^ (lineSize - 1) }

// publish shows the reader the record at a position, and returns that of the next.
func (r *ring) publish(position uint64, kind recordKind, size int) (next uint64) {
	next = position + span(size)
	// The reader cannot clear what it has read, and old bytes must not pass for a header.
	if old := r.header(next); uint32(old.Load()) == stamp(next) {
		old.Store(0)
	}
	r.header(position).Store(uint64(stamp(position)) | uint64(kind)<<32 | uint64(size)<<40)
	return next
}

// peek returns what the header at a position says, unchecked, if there is one.
func (r *ring) peek(position uint64) (kind recordKind, size int, found bool) {
	h := r.header(position).Load()
	return recordKind(h >> 32), int(h >> 40), uint32(h) == stamp(position)
}
