#include "textflag.h"

// func sumInThirds(start []byte, thirds *byte, words int, shiftFirst, shiftSecond uint32) uint32
TEXT ·sumInThirds(SB), NOSPLIT, $0-52
	MOVQ start_base+0(FP), DI
	MOVQ start_len+8(FP), CX
	MOVL $0xFFFFFFFF, AX

words:
	CMPQ   CX, $8
	JB     half
	CRC32Q (DI), AX
	ADDQ   $8, DI
	SUBQ   $8, CX
	JMP    words

half:
	TESTQ  $4, CX
	JZ     quarter
	CRC32L (DI), AX
	ADDQ   $4, DI

quarter:
	TESTQ  $2, CX
	JZ     last
	CRC32W (DI), AX
	ADDQ   $2, DI

last:
	TESTQ  $1, CX
	JZ     split
	CRC32B (DI), AX
	INCQ   DI

split:
	MOVQ  thirds+24(FP), SI
	MOVQ  words+32(FP), CX
	TESTQ CX, CX
	JZ    done
	MOVQ  CX, DX
	SHLQ  $3, DX // a stream's bytes
	XORL  R8, R8
	XORL  R9, R9
	LEAQ  (DX)(DX*2), BX
	ADDQ  SI, BX // the end
	CMPQ  SI, DI
	JE    fetch

	// Each word is read once, so the sum fits the copy even if the source is changing.
	// Three short streams defeat the processor's prefetcher, so this asks for the next packet's data.
copying:
	PREFETCHT0 (BX)
	ADDQ   $24, BX
	MOVQ   (SI), R10
	MOVQ   (SI)(DX*1), R11
	MOVQ   (SI)(DX*2), R12
	CRC32Q R10, AX
	CRC32Q R11, R8
	CRC32Q R12, R9
	MOVQ   R10, (DI)
	MOVQ   R11, (DI)(DX*1)
	MOVQ   R12, (DI)(DX*2)
	ADDQ   $8, SI
	ADDQ   $8, DI
	DECQ   CX
	JNZ    copying
	JMP    join

fetch:
	PREFETCHT0 (DI)
	ADDQ       $64, DI
	CMPQ       DI, BX
	JB         fetch

inPlace:
	CRC32Q (SI), AX
	CRC32Q (SI)(DX*1), R8
	CRC32Q (SI)(DX*2), R9
	ADDQ   $8, SI
	DECQ   CX
	JNZ    inPlace

	// Move the first two sums to the end of the third, and add them up.
join:
	MOVQ      AX, X0
	MOVL      shiftFirst+40(FP), X1
	PCLMULQDQ $0, X1, X0
	MOVQ      R8, X2
	MOVL      shiftSecond+44(FP), X1
	PCLMULQDQ $0, X1, X2
	PXOR      X2, X0
	MOVQ      X0, DX
	XORL      AX, AX
	CRC32Q    DX, AX
	XORL      R9, AX

done:
	NOTL AX
	MOVL AX, ret+48(FP)
	RET
