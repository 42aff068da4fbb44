package tcp

import (
	"hash/crc32"

	"golang.org/x/sys/cpu"
)

// Package crc32 takes a third as long over a chunk as the kernel takes to send it.
// With carry-less multiplication in AVX-512 registers it is two to three times as fast.

const blockSize = 512

var (
	haveVectors = cpu.X86.HasAVX512F && cpu.X86.HasAVX512VPCLMULQDQ
	// blockShift moves the low and the high half of 16 bytes one block on.
	blockShift = [2]uint64{shift(blockSize + 8), shift(blockSize)}
)

// shift returns x^(8n-33) modulo the polynomial.
func shift(n int) uint64 { return uint64(^crc32.Update(^uint32(1), castagnoli, make([]byte, n-8))) }

// checksumBlocks sums as much of p as it can do faster than package crc32, and prefetches the start of next.
func checksumBlocks(sum uint32, p, next []byte) (_ uint32, rest []byte) {
	n := len(p) - len(p)%blockSize
	if !haveVectors || n < 4*blockSize {
		return sum, p
	}
	return ^foldBlocks(^sum, p[:n], &next[0], &blockShift, new([blockSize]byte)), p[n:]
}

// foldBlocks adds the whole blocks of p to the remainder. It works in last, which must be zero.
//
//go:noescape
func foldBlocks(remainder uint32, p []byte, next *byte, shift *[2]uint64, last *[blockSize]byte) uint32
