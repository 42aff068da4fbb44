#include "textflag.h"

// func sumInThirds(p []byte, words int, shiftFirst, shiftSecond uint32) uint32
TEXT ·sumInThirds(SB), NOSPLIT, $0-44
	MOVQ  p_base+0(FP), SI
	MOVQ  p_len+8(FP), CX
	MOVQ  words+24(FP), DX
	MOVL  $0xFFFFFFFF, AX
	TESTQ DX, DX
	JZ    words

	MOVQ DX, DI
	SHLQ $3, DI // a stream's bytes
	XORL R8, R8
	XORL R9, R9

thirds:
	CRC32Q (SI), AX
	CRC32Q (SI)(DI*1), R8
	CRC32Q (SI)(DI*2), R9
	ADDQ   $8, SI
	DECQ   DX
	JNZ    thirds

	// Move the first two sums to the end of the third, and add them up.
	MOVQ      AX, X0
	MOVL      shiftFirst+32(FP), X1
	PCLMULQDQ $0, X1, X0
	MOVQ      R8, X2
	MOVL      shiftSecond+36(FP), X1
	PCLMULQDQ $0, X1, X2
	PXOR      X2, X0
	MOVQ      X0, DX
	XORL      AX, AX
	CRC32Q    DX, AX
	XORL      R9, AX
	LEAQ      (SI)(DI*2), SI
	LEAQ      (DI)(DI*2), DI
	SUBQ      DI, CX

words:
	CMPQ   CX, $8
	JB     half
	CRC32Q (SI), AX
	ADDQ   $8, SI
	SUBQ   $8, CX
	JMP    words

half:
	TESTQ  $4, CX
	JZ     quarter
	CRC32L (SI), AX
	ADDQ   $4, SI

quarter:
	TESTQ  $2, CX
	JZ     last
	CRC32W (SI), AX
	ADDQ   $2, SI

last:
	TESTQ  $1, CX
	JZ     done
	CRC32B (SI), AX

done:
	NOTL AX
	MOVL AX, ret+40(FP)
	RET
