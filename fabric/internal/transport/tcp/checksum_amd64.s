#include "textflag.h"

// FOLD moves a quarter of the block so far on to the next block, and adds that.
#define FOLD(at, sum, high) \
	VPCLMULQDQ $0x11, Z8, sum, high \
	VPCLMULQDQ $0x00, Z8, sum, sum  \
	VPTERNLOGQ $0x96, at(SI), high, sum

// func foldBlocks(remainder uint32, p []byte, shift *[2]uint64) uint32
TEXT ·foldBlocks(SB), 0, $256-44
	MOVL            remainder+0(FP), AX
	MOVQ            p_base+8(FP), SI
	MOVQ            p_len+16(FP), CX
	MOVQ            shift+32(FP), DX
	VBROADCASTI32X4 (DX), Z8
	LEAQ            -256(SI)(CX*1), CX // the last block
	VMOVD           AX, X0
	VPXORQ          (SI), Z0, Z0
	VMOVDQU64       64(SI), Z1
	VMOVDQU64       128(SI), Z2
	VMOVDQU64       192(SI), Z3

next:
	ADDQ $256, SI
	FOLD(0, Z0, Z4)
	FOLD(64, Z1, Z5)
	FOLD(128, Z2, Z6)
	FOLD(192, Z3, Z7)
	CMPQ SI, CX
	JB   next

	// The block that is left has the same remainder as all of p.
	VMOVDQU64 Z0, (SP)
	VMOVDQU64 Z1, 64(SP)
	VMOVDQU64 Z2, 128(SP)
	VMOVDQU64 Z3, 192(SP)
	VZEROUPPER
	XORL      AX, AX
	XORL      CX, CX

word:
	CRC32Q (SP)(CX*8), AX
	INCL   CX
	CMPL   CX, $32
	JB     word
	MOVL   AX, ret+40(FP)
	RET
