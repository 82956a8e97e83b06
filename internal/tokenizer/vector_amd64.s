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

// func aimAndPrefetch(c *wordCache, b *probeBatch, text []byte, bounds []uint32) int
TEXT ·aimAndPrefetch(SB), NOSPLIT, $8-72
	MOVQ c+0(FP), AX
	MOVQ wordCache_slots(AX), R8
	MOVQ (wordCache_slots+8)(AX), R9
	SUBQ $2, R9                       // the mask of an even slot's index
	MOVQ wordCache_seed(AX), R10
	MOVQ b+8(FP), DI                  // the next probe
	LEAQ probeBatch_long(DI), R14     // the next long word
	MOVQ text_base+16(FP), SI
	MOVQ bounds_base+40(FP), R11
	MOVQ $const_hashMultiplier, AX
	MOVQ AX, multiplier-8(SP)
	DECQ bounds_len+48(FP)
	LEAQ ·keyShapes(SB), R13
	XORL R12, R12                     // the word's index

word:
	MOVL (R11)(R12*4), BX
	MOVL 4(R11)(R12*4), CX
	SUBL BX, CX
	MOVQ (SI)(BX*1), AX
	MOVQ 8(SI)(BX*1), DX
	CMPL CX, $const_maxInlineBytes
	JHI long

shape:
	SHLL $5, CX                       // keyShape__size
	ANDQ keyShape_lowMask(R13)(CX*1), AX
	ANDQ keyShape_highMask(R13)(CX*1), DX
	ORQ keyShape_tag(R13)(CX*1), DX
	MOVQ AX, (probe_key+wordKey_low)(DI)
	MOVQ DX, (probe_key+wordKey_high)(DI)
	XORQ R10, AX
	XORQ multiplier-8(SP), DX
	MULQ DX
	XORQ DX, AX
	ANDQ R9, AX
	MOVQ AX, probe_slot(DI)
	SHLQ $5, AX                       // wordSlot__size
	PREFETCHT0 (R8)(AX*1)
	ADDQ $probe__size, DI
	INCQ R12
	CMPQ R12, bounds_len+48(FP)
	JB word

	SUBQ b+8(FP), R14
	SUBQ $probeBatch_long, R14
	SHRQ $1, R14
	MOVQ R14, ret+64(FP)
	RET

long:
	MOVL $(const_maxInlineBytes+1), CX
	MOVW R12, (R14)
	ADDQ $2, R14
	JMP shape

// func prefetch(slot *wordSlot)
TEXT ·prefetch(SB), NOSPLIT, $0-8
	MOVQ slot+0(FP), AX
	PREFETCHT0 (AX)
	RET

// func copyHits(c *wordCache, out []uint32, probes []probe) (words, ids int)
TEXT ·copyHits(SB), NOSPLIT, $0-72
	MOVQ c+0(FP), AX
	MOVQ wordCache_slots(AX), R10
	MOVQ out_base+8(FP), DI
	MOVQ probes_base+32(FP), SI
	MOVQ probes_len+40(FP), R8
	XORL BX, BX // words
	XORL CX, CX // ids
	JMP test

word:
	MOVQ probe_slot(SI), DX
	SHLQ $5, DX
	ADDQ R10, DX
	MOVQ (probe_key+wordKey_low)(SI), R9
	LEAQ wordSlot__size(DX), AX
	CMPQ R9, wordSlot_low(DX)  // only a hint: high is checked first below
	CMOVQNE AX, DX
	MOVQ (probe_key+wordKey_high)(SI), AX
	XORQ wordSlot_high(DX), AX
	XORQ wordSlot_low(DX), R9
	ORQ R9, AX
	JNZ done
	MOVL (wordSlot_ids+4*const_inlineIDs)(DX), AX
	CMPL AX, $const_inlineIDs
	JHI done
	MOVOU wordSlot_ids(DX), X0
	MOVOU X0, (DI)(CX*4)
	ADDQ AX, CX
	ADDQ $probe__size, SI
	INCQ BX

test:
	CMPQ BX, R8
	JB word

done:
	MOVQ BX, words+56(FP)
	MOVQ CX, ids+64(FP)
	RET

// func lowestAVX2(values *[32]uint32) uint32
TEXT ·lowestAVX2(SB), NOSPLIT, $0-12
	MOVQ values+0(FP), SI
	VMOVDQU (SI), Y0
	VMOVDQU 32(SI), Y1
	VPMINUD 64(SI), Y0, Y0
	VPMINUD 96(SI), Y1, Y1
	VPMINUD Y1, Y0, Y0
	VEXTRACTI128 $1, Y0, X1
	VPMINUD X1, X0, X0
	VPSHUFD $0x4E, X0, X1
	VPMINUD X1, X0, X0
	VPSHUFD $0xB1, X0, X1
	VPMINUD X1, X0, X0
	VMOVD X0, AX
	VZEROUPPER
	MOVL AX, ret+8(FP)
	RET
