//go:build !purego

#include "textflag.h"
#include "go_asm.h"

#define SPLAT(value, vector) \
	MOVL $(value*0x01010101), AX; \
	MOVQ AX, vector; \
	PSHUFD $0, vector, vector

// For 16 bytes, this leaves a bit in ends for each that ends a run, and one in high for each beyond
// ASCII. With its bit 1 flipped, a quote is ' ', and control bytes stay below that.
#define CLASSIFY(offset, ends, high) \
	MOVOU offset(SI)(CX*1), X0; \
	PMOVMSKB X0, high; \
	MOVO X0, X1; \
	PCMPEQB X4, X0; \
	PXOR X5, X1; \
	PMAXUB X6, X1; \
	PCMPEQB X6, X1; \
	POR X1, X0; \
	PMOVMSKB X0, ends

// func lengthInWindows(data []byte) (n int, ascii bool)
TEXT ·lengthInWindows(SB), NOSPLIT, $0-33
	MOVQ data_base+0(FP), SI
	MOVQ data_len+8(FP), DI
	ANDQ $-const_windowBytes, DI
	SPLAT(0x5C, X4)
	SPLAT(0x02, X5)
	SPLAT(0x20, X6)
	XORL CX, CX   // the window's offset
	XORL R10, R10 // the high bits of the run so far
	JMP test

window:
	CLASSIFY(0, AX, R8)
	CLASSIFY(16, BX, R9)
	SHLL $16, R9
	ORL R9, R8
	SHLL $16, BX
	ORL BX, AX
	JNZ found
	ORL R8, R10
	ADDQ $const_windowBytes, CX

test:
	CMPQ CX, DI
	JB window

done:
	MOVQ CX, n+24(FP)
	TESTL R10, R10
	SETEQ ascii+32(FP)
	RET

found:
	BSFL AX, DX
	ADDQ DX, CX
	LEAL -1(AX), BX
	XORL BX, AX // the bits up to the end's own
	ANDL AX, R8
	ORL R8, R10
	JMP done
