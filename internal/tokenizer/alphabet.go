package tokenizer

// byteAlphabet gives each byte the printable character that stands for it in a byte-level
// vocabulary, and alphabetBytes is its inverse, with -1 for other characters.
var byteAlphabet, alphabetBytes = func() (alphabet [256]rune, inverse [0x144]int16) {
	for i := range inverse {
		inverse[i] = -1
	}
	spare := rune(0x100)
	for b := range rune(256) {
		alphabet[b] = b
		if b <= ' ' || 0x7F <= b && b <= 0xA0 || b == 0xAD {
			alphabet[b] = spare
			spare++
		}
		inverse[alphabet[b]] = int16(b)
	}
	return alphabet, inverse
}()

// appendFromByteAlphabet appends the bytes that token stands for, or returns dst and false.
func appendFromByteAlphabet(dst, token []byte) ([]byte, bool) {
	out := dst
	for _, r := range string(token) {
		if int(r) >= len(alphabetBytes) || alphabetBytes[r] < 0 {
			return dst, false
		}
		out = append(out, byte(alphabetBytes[r]))
	}
	return out, true
}
