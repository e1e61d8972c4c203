#include "textflag.h"

TEXT ·Prefetch(SB), NOSPLIT, $0-16
	MOVQ first+0(FP), AX
	MOVQ n+8(FP), BX
	ADDQ AX, BX
	ANDQ $-64, AX

line:
	PREFETCHT0 (AX)
	ADDQ $64, AX
	CMPQ AX, BX
	JCS line
	RET

TEXT ·PrefetchStarts(SB), NOSPLIT, $0-32
	MOVQ first+0(FP), AX
	MOVQ stride+8(FP), BX
	MOVQ numbers+16(FP), SI
	MOVQ count+24(FP), CX

row:
	MOVQ (SI), DX
	IMULQ BX, DX
	PREFETCHT0 (AX)(DX*1)
	ADDQ $16, SI // the size of a batch.Lookup
	DECQ CX
	JNE row
	RET

// For quarter q of a page it asks for lines 4q to 4q+3 of the page 5-q further on.
TEXT ·OpenPages(SB), NOSPLIT, $0-16
	MOVQ first+0(FP), AX
	MOVQ n+8(FP), BX
	ADDQ AX, BX

quarter:
	MOVQ AX, CX
	ANDQ $0xc00, CX // 1024q
	MOVQ AX, DX
	ANDQ $-4096, DX
	SHRQ $2, CX
	ADDQ CX, DX
	SHLQ $4, CX
	SUBQ CX, DX
	PREFETCHT0 (5*4096)(DX)
	PREFETCHT0 (5*4096+64)(DX)
	PREFETCHT0 (5*4096+128)(DX)
	PREFETCHT0 (5*4096+192)(DX)
	ADDQ $1024, AX
	CMPQ AX, BX
	JCS quarter
	RET
