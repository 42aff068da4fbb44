#include "textflag.h"

// A block has four quarters. The CRC instruction takes the first 64 bytes of each, and its
// remainder counts as part of the other 64. Those are summed in two registers, which carry-less
// multiplication moves on by one block. The two kinds of instruction run side by side.
#define FOLD(at, low, high) \
	CRC32Q at+0(SI), AX \
	CRC32Q at+8(SI), AX \
	CRC32Q at+16(SI), AX \
	CRC32Q at+24(SI), AX \
	CRC32Q at+32(SI), AX \
	CRC32Q at+40(SI), AX \
	CRC32Q at+48(SI), AX \
	CRC32Q at+56(SI), AX \
	VMOVD  AX, X10 \
	XORL   AX, AX \
	VPXOR  at+64(SI), Y10, Y10 \
	ADVANCE(low, Y10) \
	ADVANCE(high, at+96(SI))

#define ADVANCE(sum, data) \
	VPCLMULQDQ $0x11, Y8, sum, Y9 \
	VPCLMULQDQ $0x00, Y8, sum, sum \
	VPXOR      data, Y9, Y9 \
	VPXOR      Y9, sum, sum

// The processor does not prefetch past the end of a page, nor know what follows the run.
#define PREFETCH(at) \
	PREFETCHT0 at+0(R8) \
	PREFETCHT0 at+64(R8)

// Ordinary stores would first fetch each line from the cache of whoever last read it.
#define COPY(at) \
	VMOVDQU  at+0(SI), Y11 \
	VMOVDQU  at+32(SI), Y12 \
	VMOVDQU  at+64(SI), Y13 \
	VMOVDQU  at+96(SI), Y14 \
	VMOVNTDQ Y11, at+0(DI) \
	VMOVNTDQ Y12, at+32(DI) \
	VMOVNTDQ Y13, at+64(DI) \
	VMOVNTDQ Y14, at+96(DI)

#define STORE(at, low, high) \
	VMOVDQU low, at+64(DI) \
	VMOVDQU high, at+96(DI)

// func foldBlocks(remainder uint32, to *byte, from []byte, next *byte, shift *[2]uint64, last *[blockSize]byte) uint32
TEXT ·foldBlocks(SB), NOSPLIT, $0-68
	MOVL           remainder+0(FP), AX
	MOVQ           to+8(FP), DI
	MOVQ           from_base+16(FP), SI
	MOVQ           from_len+24(FP), CX
	MOVQ           next+40(FP), R9
	MOVQ           shift+48(FP), DX
	ADDQ           SI, CX
	LEAQ           2048(SI), R8
	VBROADCASTI128 (DX), Y8
	VPXOR          Y0, Y0, Y0
	VPXOR          Y1, Y1, Y1
	VPXOR          Y2, Y2, Y2
	VPXOR          Y3, Y3, Y3
	VPXOR          Y4, Y4, Y4
	VPXOR          Y5, Y5, Y5
	VPXOR          Y6, Y6, Y6
	VPXOR          Y7, Y7, Y7

block:
	CMPQ    R8, CX
	CMOVQEQ R9, R8
	PREFETCH(0)
	PREFETCH(128)
	PREFETCH(256)
	PREFETCH(384)
	CMPQ    SI, DI
	JEQ     fold
	COPY(0)
	COPY(128)
	COPY(256)
	COPY(384)

fold:
	FOLD(0, Y0, Y1)
	FOLD(128, Y2, Y3)
	FOLD(256, Y4, Y5)
	FOLD(384, Y6, Y7)
	ADDQ $512, R8
	ADDQ $512, SI
	ADDQ $512, DI
	CMPQ SI, CX
	JB   block

	SFENCE
	MOVQ last+56(FP), DI
	STORE(0, Y0, Y1)
	STORE(128, Y2, Y3)
	STORE(256, Y4, Y5)
	STORE(384, Y6, Y7)
	VZEROUPPER

	// That one block has the same remainder as all of them.
	LEAQ 512(DI), CX

word:
	CRC32Q (DI), AX
	ADDQ   $8, DI
	CMPQ   DI, CX
	JB     word
	MOVL   AX, ret+64(FP)
	RET
