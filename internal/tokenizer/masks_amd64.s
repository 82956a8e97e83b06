//go:build !purego

#include "textflag.h"
#include "go_asm.h"

// Each byte value four times over, for VPBROADCASTD.
#define BYTES(name, value) \
	DATA name<>(SB)/4, $(value*0x01010101); \
	GLOBL name<>(SB), RODATA|NOPTR, $4

// Adding 0x80-first moves a range to the bottom of the signed bytes, where one comparison finds it.
#define RANGE(shift, bound, first, last) \
	BYTES(shift, (0x80-first)); \
	BYTES(bound, (0x81+last-first))

RANGE(lowerShift, lowerBound, 0x61, 0x7A)
RANGE(upperShift, upperBound, 0x41, 0x5A)
RANGE(digitShift, digitBound, 0x30, 0x39)
RANGE(tabToCRShift, tabToCRBound, 0x09, 0x0D)
RANGE(printableShift, printableBound, 0x21, 0x7E)
BYTES(blank, 0x20)
BYTES(lineFeed, 0x0A)
BYTES(carriageReturn, 0x0D)
BYTES(apostrophe, 0x27)
BYTES(slash, 0x2F)

// The window is in Y0 and Y1. These leave the mask of a test in a register.
#define GATHER(out) \
	VPMOVMSKB Y2, out; \
	VPMOVMSKB Y3, DX; \
	SHLQ $32, DX; \
	ORQ DX, out

#define EQUAL(value, out) \
	VPBROADCASTD value<>(SB), Y4; \
	VPCMPEQB Y0, Y4, Y2; \
	VPCMPEQB Y1, Y4, Y3; \
	GATHER(out)

#define WITHIN(shift, bound, out) \
	VPBROADCASTD shift<>(SB), Y4; \
	VPBROADCASTD bound<>(SB), Y5; \
	VPADDB Y0, Y4, Y2; \
	VPADDB Y1, Y4, Y3; \
	VPCMPGTB Y2, Y5, Y2; \
	VPCMPGTB Y3, Y5, Y3; \
	GATHER(out)

// func classify(window *[64]byte, m *masks)
TEXT ·classify(SB), NOSPLIT, $0-16
	MOVQ window+0(FP), SI
	MOVQ m+8(FP), DI
	VMOVDQU (SI), Y0
	VMOVDQU 32(SI), Y1

	WITHIN(upperShift, upperBound, AX)
	MOVQ AX, masks_capitals(DI)
	WITHIN(lowerShift, lowerBound, BX)
	ORQ BX, AX
	MOVQ AX, masks_letters(DI)

	EQUAL(blank, AX)
	MOVQ AX, masks_blanks(DI)
	WITHIN(tabToCRShift, tabToCRBound, BX)
	ORQ BX, AX
	MOVQ AX, masks_spaces(DI)

	EQUAL(lineFeed, AX)
	EQUAL(carriageReturn, BX)
	ORQ BX, AX
	MOVQ AX, masks_newlines(DI)

	WITHIN(digitShift, digitBound, AX)
	MOVQ AX, masks_digits(DI)
	WITHIN(printableShift, printableBound, AX)
	MOVQ AX, masks_printable(DI)
	EQUAL(apostrophe, AX)
	MOVQ AX, masks_apostrophes(DI)
	EQUAL(slash, AX)
	MOVQ AX, masks_slashes(DI)
	VZEROUPPER
	RET

#define SPREAD(i) \
	TZCNTQ AX, DX; \
	BLSRQ AX, AX; \
	ADDL BX, DX; \
	MOVL DX, (4*i)(DI)

#define SPREAD4(i) SPREAD(i); SPREAD((i+1)); SPREAD((i+2)); SPREAD((i+3))

// func spreadBits(offsets *[64]uint32, base uint32, set uint64) int
// It does sixteen bits at a time, which for most windows is all, so the branch is well predicted.
TEXT ·spreadBits(SB), NOSPLIT, $0-32
	MOVQ offsets+0(FP), DI
	MOVL base+8(FP), BX
	MOVQ set+16(FP), AX
	POPCNTQ AX, CX
	MOVQ CX, ret+24(FP)

more:
	SPREAD4(0)
	SPREAD4(4)
	SPREAD4(8)
	SPREAD4(12)
	ADDQ $64, DI
	TESTQ AX, AX
	JNZ more
	RET
