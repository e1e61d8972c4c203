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
