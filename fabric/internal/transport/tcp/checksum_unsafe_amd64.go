package tcp

import (
	"hash/crc32"
	"unsafe"

	"golang.org/x/sys/cpu"
)

// With carry-less multiplication of vectors a sum is twice as fast as package crc32's,
// and hides in the time that a copy waits for memory.

const lineSize, blockSize = 64, 512

var (
	haveVectors = cpu.X86.HasAVX2 && cpu.X86.HasVPCLMULQDQ
	// blockShift moves the low and the high half of 16 bytes one block on.
	blockShift = [2]uint64{shift(blockSize + 8), shift(blockSize)}
)

// shift returns x^(8n-33) modulo the polynomial.
func shift(n int) uint64 { return uint64(^crc32.Update(^uint32(1), castagnoli, make([]byte, n-8))) }

// copyAndSum is copyAndSumPlainly, but faster. It prefetches the start of next.
func copyAndSum(sum uint32, to, from, next []byte) uint32 {
	start := int(-uintptr(unsafe.Pointer(unsafe.SliceData(to))) % lineSize)
	end := start + (len(from)-start)/blockSize*blockSize
	if !haveVectors || end-start < 4*blockSize {
		return copyAndSumPlainly(sum, to, from)
	}
	sum = copyAndSumPlainly(sum, to[:start], from[:start])
	sum = ^foldBlocks(^sum, &to[start:end][0], from[start:end], &next[0], &blockShift, new([blockSize]byte))
	return copyAndSumPlainly(sum, to[end:], from[end:])
}

// foldBlocks adds whole blocks to the remainder, and copies them to the start of a cache line.
// It works in last, which must be zero.
//
//go:noescape
func foldBlocks(remainder uint32, to *byte, from []byte, next *byte, shift *[2]uint64, last *[blockSize]byte) uint32
