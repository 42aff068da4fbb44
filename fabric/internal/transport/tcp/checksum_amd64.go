package tcp

import (
	"hash/crc32"

	"golang.org/x/sys/cpu"
)

// With carry-less multiplication of vectors a sum is twice as fast as package crc32's,
// and hides in the time that a copy waits for memory.

const blockSize = 512

var (
	haveVectors = cpu.X86.HasAVX2 && cpu.X86.HasVPCLMULQDQ
	// blockShift moves the low and the high half of 16 bytes one block on.
	blockShift = [2]uint64{shift(blockSize + 8), shift(blockSize)}
)

// shift returns x^(8n-33) modulo the polynomial.
func shift(n int) uint64 { return uint64(^crc32.Update(^uint32(1), castagnoli, make([]byte, n-8))) }

// sumBlocks is copyAndSum for as many bytes as it can do faster than package crc32.
func sumBlocks(sum uint32, to, from, next []byte) (_ uint32, n int) {
	n = len(from) - len(from)%blockSize
	if !haveVectors || n < 4*blockSize {
		return sum, 0
	}
	return ^foldBlocks(^sum, &to[:n][0], from[:n], &next[0], &blockShift, new([blockSize]byte)), n
}

// foldBlocks copies whole blocks, and adds the copy to the remainder. It works in last, which must be zero.
//
//go:noescape
func foldBlocks(remainder uint32, to *byte, from []byte, next *byte, shift *[2]uint64, last *[blockSize]byte) uint32
