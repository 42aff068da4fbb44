#include "textflag.h"

// A block has four quarters. The CRC instruction takes the first 64 bytes of each, and its
// remainder counts as part of the other 64. Those are summed in a register, which carry-less
// multiplication moves on by one block. The two kinds of instruction run side by side.
#define FOLD(at, sum) \
	CRC32Q     at+0(SI), AX \
	CRC32Q     at+8(SI), AX \
	CRC32Q     at+16(SI), AX \
	CRC32Q     at+24(SI), AX \
	CRC32Q     at+32(SI), AX \
	CRC32Q     at+40(SI), AX \
	CRC32Q     at+48(SI), AX \
	CRC32Q     at+56(SI), AX \
	VMOVD      AX, X4 \
	XORL       AX, AX \
	VPXORQ     at+64(SI), Z4, Z4 \
	VPCLMULQDQ $0x11, Z6, sum, Z5 \
	VPCLMULQDQ $0x00, Z6, sum, sum \
	VPTERNLOGQ $0x96, Z4, Z5, sum

// func foldBlocks(remainder uint32, p []byte, next *byte, shift *[2]uint64, last *[blockSize]byte) uint32
TEXT ·foldBlocks(SB), NOSPLIT, $0-60
	MOVL            remainder+0(FP), AX
	MOVQ            p_base+8(FP), SI
	MOVQ            p_len+16(FP), CX
	MOVQ            shift+40(FP), DX
	MOVQ            last+48(FP), DI
	MOVQ            next+32(FP), R9
	ADDQ            SI, CX
	LEAQ            2048(SI), R8
	VBROADCASTI32X4 (DX), Z6
	VPXORQ          Z0, Z0, Z0
	VPXORQ          Z1, Z1, Z1
	VPXORQ          Z2, Z2, Z2
	VPXORQ          Z3, Z3, Z3

block:
	// The processor does not prefetch past the end of a page, nor know what follows p.
	CMPQ       R8, CX
	CMOVQEQ    R9, R8
	PREFETCHT0 (R8)
	PREFETCHT0 64(R8)
	PREFETCHT0 128(R8)
	PREFETCHT0 192(R8)
	PREFETCHT0 256(R8)
	PREFETCHT0 320(R8)
	PREFETCHT0 384(R8)
	PREFETCHT0 448(R8)
	FOLD(0, Z0)
	FOLD(128, Z1)
	FOLD(256, Z2)
	FOLD(384, Z3)
	ADDQ $512, R8
	ADDQ $512, SI
	CMPQ SI, CX
	JB   block

	VMOVDQU64 Z0, 64(DI)
	VMOVDQU64 Z1, 192(DI)
	VMOVDQU64 Z2, 320(DI)
	VMOVDQU64 Z3, 448(DI)
	VZEROUPPER

	// That one block has the same remainder as all of p.
	LEAQ 512(DI), CX

word:
	CRC32Q (DI), AX
	ADDQ   $8, DI
	CMPQ   DI, CX
	JB     word
	MOVL   AX, ret+56(FP)
	RET
