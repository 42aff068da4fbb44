package xdprma

import (
	"sync/atomic"
	"unsafe"

	"github.com/xfab-io/xfab/internal/region"
)

// The layout is that of bpf/c/memory.h, in the host's byte order. An agent may
// be of another version than its clients, so it never changes.
const (
	buckets     = 1024
	bucketSeats = 8
	tablesSize  = int(unsafe.Sizeof(tables{}))

	regionOpen = 1 << 63
)

// tables start the first chunk.
type tables struct {
	regions [region.SharedEntries]entry
	seats   [buckets][bucketSeats]Seat
}

// entry describes a region. It is written only while it is not open.
type entry struct {
	// state is regionOpen, plus how many runs of the program are inside.
	state             atomic.Uint64
	token             [16]byte
	start, length     uint64
	id, rights, chunk uint32
	_                 [3]uint32
}

// Seat lets the program serve a session, and remembers its latest atomic. One
// that is outside the tables, as the zero Seat is, serves the process alone.
type Seat struct {
	// lock guards all but expiry. The program never waits for it.
	lock    atomic.Uint64
	session uint64
	// expiry is on the program's clock.
	expiry     atomic.Uint64
	op, result uint64
	address    [16]byte
	port       uint16
	_          [3]uint16
}

func tablesAt(chunk []byte) *tables {
	return (*tables)(unsafe.Pointer((*[tablesSize]byte)(chunk)))
}
