package region

import (
	"encoding/binary"
	"sync/atomic"
	"unsafe"
)

// Aligned tells whether b starts on a word boundary, as a region with the
// Atomic right must.
func Aligned(b []byte) bool {
	return uintptr(unsafe.Pointer(unsafe.SliceData(b)))%WordSize == 0
}

// FetchAdd adds delta to an aligned little-endian word and returns what it held.
func FetchAdd(word []byte, delta uint64) uint64 {
	p := wordAt(word)
	for {
		stored := p.Load()
		if old := littleEndian(stored); p.CompareAndSwap(stored, littleEndian(old+delta)) {
			return old
		}
	}
}

// CompareSwap stores swap in an aligned little-endian word if it holds expect,
// and returns what it held.
func CompareSwap(word []byte, expect, swap uint64) uint64 {
	p := wordAt(word)
	for {
		stored := p.Load()
		if old := littleEndian(stored); old != expect || p.CompareAndSwap(stored, littleEndian(swap)) {
			return old
		}
	}
}

func wordAt(b []byte) *atomic.Uint64 {
	if raceDetector {
		storeSame(wordAround(&b[0]))
	}
	return (*atomic.Uint64)(unsafe.Pointer((*[WordSize]byte)(b)))
}

// wordAround returns the aligned four bytes that hold *p, which lie in its page.
//
//go:nocheckptr
func wordAround(p *byte) *uint32 { return (*uint32)(unsafe.Pointer(uintptr(unsafe.Pointer(p)) &^ 3)) }

// littleEndian converts between the host's byte order and little-endian.
func littleEndian(v uint64) uint64 {
	var b [WordSize]byte
	binary.NativeEndian.PutUint64(b[:], v)
	return binary.LittleEndian.Uint64(b[:])
}
