package xdprma

import (
	"sync/atomic"
	"unsafe"

	"github.com/xfab-io/xfab/internal/region"
)

// The layout is that of bpf/c/memory.h, in the host's byte order.
const (
	tablesSize = int(unsafe.Sizeof(tables{}))
	regionOpen = 1 << 63
)

// tables start the first chunk.
type tables struct{ regions [region.SharedEntries]entry }

// entry describes a region. It is written only while it is not open.
type entry struct {
	// state is regionOpen, plus how many runs of the program are inside.
	state             atomic.Uint64
	token             [16]byte
	start, length     uint64
	id, rights, chunk uint32
	_                 [3]uint32
}

func tablesAt(chunk []byte) *tables {
	return (*tables)(unsafe.Pointer((*[tablesSize]byte)(chunk)))
}
