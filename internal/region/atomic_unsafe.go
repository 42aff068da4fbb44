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

// Words returns the aligned words that hold b, which lie in its pages, and how many
// of their bytes come before and after it.
//
//go:nocheckptr
func Words(b []byte) (words []byte, head, tail int) {
	if len(b) == 0 {
		return b, 0, 0
	}
	head = int(uintptr(unsafe.Pointer(&b[0])) % WordSize)
	tail = -(head + len(b)) & (WordSize - 1)
	return unsafe.Slice((*byte)(unsafe.Add(unsafe.Pointer(&b[0]), -head)), head+len(b)+tail), head, tail
}

// FetchAdd adds delta to an aligned little-endian word and returns what it held.
// Given a part of a word, it takes the rest for zero and leaves it as it is.
func FetchAdd(word []byte, delta uint64) uint64 {
	p, mask := wordAt(word)
	for {
		stored := p.Load()
		old := littleEndian(stored & mask)
		if p.CompareAndSwap(stored, stored&^mask|littleEndian(old+delta)&mask) {
			return old
		}
	}
}

// CompareSwap stores swap in an aligned little-endian word if it holds expect,
// and returns what it held. It treats a part of a word as FetchAdd does.
func CompareSwap(word []byte, expect, swap uint64) uint64 {
	p, mask := wordAt(word)
	for {
		stored := p.Load()
		old := littleEndian(stored & mask)
		if old != expect || p.CompareAndSwap(stored, stored&^mask|littleEndian(swap)&mask) {
			return old
		}
	}
}

// wordAt returns the word that holds b, and the mask of b's bytes in it.
//
//go:nocheckptr
func wordAt(b []byte) (word *atomic.Uint64, mask uint64) {
	if raceDetector {
		storeSame(wordAround(&b[0]))
	}
	whole, head, tail := Words(b)
	mask = ^uint64(0) << (8 * head) & (^uint64(0) >> (8 * tail))
	return (*atomic.Uint64)(unsafe.Pointer((*[WordSize]byte)(whole))), littleEndian(mask)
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
