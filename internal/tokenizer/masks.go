package tokenizer

import "math/bits"

// windowBytes is how much text one set of masks describes.
const windowBytes = 64

// masks has a bit for each byte of a window, lowest first, in each class that the byte is in. A
// mask shifted left by one therefore says "follows a byte of this class". The assembly knows the
// order of the fields.
type masks struct {
	letters, capitals, digits uint64
	spaces, blanks, newlines  uint64 // all white space; ' '; '\r' and '\n'
	apostrophes, slashes      uint64
	printable                 uint64 // '!' to '~'
}

// wordStarts finds, without a branch per word, where words start in the window that opens text,
// which must open with a word. It leaves out that first word, and stops before anything that depends
// on what it cannot judge: a control character, a byte beyond ASCII or the end of the window.
func (s *scanner) wordStarts(text []byte) uint64 {
	var m masks
	classify((*[windowBytes]byte)(text[:windowBytes]), &m)
	unknown := ^(m.printable | m.spaces)
	if len(text) < windowBytes {
		unknown |= 1 << (len(text) & 63)
	}
	punctuation := m.printable &^ (m.letters | m.digits)
	opensPunctuation := opens(punctuation) &^ (m.blanks << 1)
	lastSpaces := m.spaces &^ (m.spaces >> 1)
	if s.grammar == deepSeekGrammar {
		lastSpaces &^= m.digits >> 1
	}

	var starts uint64
	if s.grammar == gpt2Grammar {
		starts = (opens(m.letters)|opens(m.digits))&^(m.blanks<<1) | opensPunctuation | opens(m.spaces) | lastSpaces
	} else {
		// Newlines after punctuation belong to it. The addition carries through each such run.
		trailing := m.newlines &^ (m.newlines + m.newlines&(punctuation<<1))
		inline := m.spaces &^ m.newlines
		starts = opens(m.letters)&^((inline|opensPunctuation)<<1) | opensPunctuation |
			opens(m.spaces&^trailing) | lastSpaces&inline | indents(inline, m.newlines) | s.digitGroups(m.digits)
		if s.grammar == o200kGrammar {
			starts |= m.capitals & ((m.letters &^ m.capitals) << 1)
			unknown |= m.slashes & (trailing << 1)
		}
	}
	if apostrophes := m.apostrophes & opensPunctuation; apostrophes != 0 && s.contractions {
		starts = s.withContractions(starts, text, apostrophes, m.letters)
	}
	// White space is only split once what follows it is known.
	known := (unknown&-unknown - 1) &^ m.spaces
	return starts &^ 1 & (1<<bits.Len64(known) - 1)
}

// opens returns the first bit of each run.
func opens(mask uint64) uint64 { return mask &^ (mask << 1) }

// indents returns the start of each run of inline white space that follows a newline, unless another
// newline follows it.
func indents(inline, newlines uint64) uint64 {
	starts := inline & (newlines << 1)
	for ends := (inline + starts) & newlines; ends != 0; ends &= ends - 1 {
		starts &^= 1 << 63 >> bits.LeadingZeros64(starts&(ends&-ends-1))
	}
	return starts
}

// digitGroups returns the start of each group of digits.
func (s *scanner) digitGroups(digits uint64) uint64 {
	if s.maxDigits != 3 {
		return digits
	}
	starts := opens(digits)
	fourth := digits & (digits << 1) & (digits << 2) & (digits << 3)
	for next := starts << 3 & fourth; next != 0; next = next << 3 & fourth {
		starts |= next
	}
	return starts
}

// withContractions makes each contraction a word, or in o200k the end of the word before it.
func (s *scanner) withContractions(starts uint64, text []byte, apostrophes, letters uint64) uint64 {
	suffix := s.grammar == o200kGrammar
	if suffix {
		apostrophes &= letters << 1
	}
	for ; apostrophes != 0; apostrophes &= apostrophes - 1 {
		i := bits.TrailingZeros64(apostrophes)
		end := contractionEnd(text, i, s.grammar != gpt2Grammar)
		if end == i {
			continue
		}
		starts = starts&^(1<<end-2<<i) | 1<<end
		if suffix {
			starts &^= 1 << i
			apostrophes &^= 1 << end // a word takes only one
		}
	}
	return starts
}
