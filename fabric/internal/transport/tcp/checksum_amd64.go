package tcp

import (
	"hash/crc32"

	"golang.org/x/sys/cpu"
)

// Package crc32 takes a third as long over a chunk as the kernel takes to send it.
// Carry-less multiplication in AVX-512 registers is at least twice as fast.

const blockSize = 256

var (
	haveVectors = cpu.X86.HasAVX512F && cpu.X86.HasAVX512VPCLMULQDQ
	// blockShift moves the low and the high half of 16 bytes one block on.
	blockShift = [2]uint64{shift(blockSize + 8), shift(blockSize)}
)

// shift returns x^(8n-33) modulo the polynomial.
func shift(n int) uint64 { return uint64(^crc32.Update(^uint32(1), castagnoli, make([]byte, n-8))) }

// checksumBlocks sums as much of p as it can do faster than package crc32.
func checksumBlocks(sum uint32, p []byte) (_ uint32, rest []byte) {
	n := len(p) &^ (blockSize - 1)
	if !haveVectors || n < 4*blockSize {
		return sum, p
	}
	return ^foldBlocks(^sum, p[:n], &blockShift), p[n:]
}

// foldBlocks adds two or more whole blocks to the remainder.
//
//go:noescape
func foldBlocks(remainder uint32, p []byte, shift *[2]uint64) uint32
