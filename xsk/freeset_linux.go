package xsk

import "math/bits"

// freeSet is a bitmap of free send buffers. It offers the lowest first, so a
// sender keeps reusing the few that are in its cache, and it can offer
// neighbours, so a frame that spans buffers is still one slice.
type freeSet []uint64

// newFreeSet holds the buffers below n, a multiple of 64.
func newFreeSet(n int) freeSet {
	f := make(freeSet, n/64)
	for i := range f {
		f[i] = ^uint64(0)
	}
	return f
}

// find returns the first of count free neighbours within one word, or -1.
func (f freeSet) find(count int) int {
	for i, word := range f {
		for range count - 1 {
			word &= word >> 1
		}
		if word != 0 {
			return i*64 + bits.TrailingZeros64(word)
		}
	}
	return -1
}

func (f freeSet) add(i int)    { f[i>>6] |= 1 << (i & 63) }
func (f freeSet) remove(i int) { f[i>>6] &^= 1 << (i & 63) }
