#include "textflag.h"

TEXT ·Prefetch(SB), NOSPLIT, $0-16
	MOVD first+0(FP), R0
	MOVD n+8(FP), R1
	ADD R0, R1
	AND $-64, R0

line:
	PRFM (R0), PLDL1KEEP
	ADD $64, R0
	CMP R1, R0
	BLO line
	RET

TEXT ·PrefetchStarts(SB), NOSPLIT, $0-32
	MOVD first+0(FP), R0
	MOVD stride+8(FP), R1
	MOVD numbers+16(FP), R2
	MOVD count+24(FP), R3

row:
	MOVD.P 16(R2), R4 // the size of a batch.Lookup
	MUL R1, R4
	ADD R0, R4
	PRFM (R4), PLDL1KEEP
	SUBS $1, R3
	BNE row
	RET
