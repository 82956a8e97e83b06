package tokenizer

import (
	"bytes"
	"encoding/binary"
	"math/bits"
)

// metaspace replaces spaces, and starts the pieces that scheme names with the replacement.
func metaspace(replacement, scheme string) stage {
	blank, marker := []byte(" "), []byte(replacement)
	return func(e *encoder, next int, text []byte, at position) {
		buffer := &e.buffers[len(e.normalizers)+next-1]
		out := (*buffer)[:0]
		wanted := scheme == "always" && at != midPiece || scheme == "first" && at == textStart
		if wanted && text[0] != ' ' && !bytes.HasPrefix(text, marker) {
			out = append(out, marker...)
		}
		*buffer = padded(appendReplaced(out, text, blank, replacement))
		e.runStage(next, *buffer, at)
	}
}

// isolateDigits makes a piece of each digit or else each run of them, and of each stretch between two.
func isolateDigits(individually bool) stage {
	members := newBitset(1 << 21)
	for r := range eachInRanges(numericRanges) {
		members.add(uint32(r))
	}
	return func(e *encoder, next int, text []byte, at position) {
		done := 0
		for i := skipASCIIButDigits(text, 0); i < len(text); i = skipASCIIButDigits(text, i) {
			r, size := decodeRune(text, i)
			if !members.has(uint32(r)) {
				i += size
				continue
			}
			if done < i {
				e.runStage(next, text[done:i], at)
				done, at = i, pieceStart
			}
			for members.has(uint32(r)) && (i == done || !individually) {
				i += size
				r, size = decodeRune(text, i)
			}
			e.runStage(next, text[done:i], at)
			done, at = i, pieceStart
		}
		e.runStage(next, text[done:], at)
	}
}

// skipASCIIButDigits returns the offset of the first byte from i on that is a digit or not ASCII, or
// the text's length. It reads eight bytes at a time, into the padding.
func skipASCIIButDigits(text []byte, i int) int {
	const each = 0x0101010101010101
	for ; i < len(text); i += 8 {
		b := binary.LittleEndian.Uint64(text[i : i+8])
		// A carry comes only out of a byte that is not ASCII, and the first of those ends the search.
		if stops := (b | ^((b ^ ('0' * each)) + (0x80-10)*each)) & (0x80 * each); stops != 0 {
			return min(i+bits.TrailingZeros64(stops)/8, len(text))
		}
	}
	return len(text)
}

func literalMatcher(literal string) matcher {
	pattern := []byte(literal)
	return func(text []byte, found func(start, end int)) {
		for end := 0; ; {
			i := bytes.Index(text[end:], pattern)
			if i < 0 {
				return
			}
			end += i + len(pattern)
			found(end-len(pattern), end)
		}
	}
}

// splitStage cuts text into matches and the stretches between them, which behavior drops or joins.
func splitStage(match matcher, behavior string, invert bool) stage {
	return func(e *encoder, next int, text []byte, at position) {
		start, end, lastMatched := 0, 0, false // the piece that may still grow
		flush := func() {
			if start > 0 {
				at = pieceStart
			}
			if behavior != "Removed" || !lastMatched {
				e.runStage(next, text[start:end], at)
			}
			start = end
		}
		add := func(partEnd int, matched bool) {
			joins := behavior == "MergedWithPrevious" && matched && !lastMatched ||
				behavior == "MergedWithNext" && !matched && lastMatched ||
				behavior == "Contiguous" && matched == lastMatched
			if !joins {
				flush()
			}
			end, lastMatched = partEnd, matched
		}
		match(text, func(matchStart, matchEnd int) {
			if end < matchStart {
				add(matchStart, invert)
			}
			add(matchEnd, !invert)
		})
		if end < len(text) {
			add(len(text), invert)
		}
		flush()
	}
}
