package container

import (
	"math/bits"
	"sync"
)

// MaxBuffer is the largest size that NewBuffer takes.
const MaxBuffer = 64 << 10

// Buffer is memory from the one pool that all endpoints of a process share.
type Buffer struct{ Bytes []byte }

// pools has one pool for each size class.
var pools [8*10 + 1]sync.Pool

// sizeClass rounds n up to one of eight steps in each doubling.
func sizeClass(n int) (class, size int) {
	const smallest = 64
	if n <= smallest {
		return 0, smallest
	}
	shift := bits.Len(uint(n-1)) - 4
	steps := (n-1)>>shift + 1 // 9 to 16
	return 8*(shift-3) + steps - 8, steps << shift
}

// NewBuffer returns an empty buffer with room for size bytes, and at most an eighth more.
func NewBuffer(size int) *Buffer {
	class, size := sizeClass(size)
	if b, ok := pools[class].Get().(*Buffer); ok {
		return b
	}
	return &Buffer{make([]byte, 0, size)}
}

// Free gives b back to the pool.
func (b *Buffer) Free() {
	class, _ := sizeClass(cap(b.Bytes))
	b.Bytes = b.Bytes[:0]
	pools[class].Put(b)
}
