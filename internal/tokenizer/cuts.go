package tokenizer

import (
	"slices"
	"strings"
	"unicode/utf8"
)

// cutRules says where a text may be cut into chunks that encode, each on its own, to the ids of the
// whole. The prefix cache and the sharing of long texts both rest on it. A cut is judged from the
// text around it, and lies either before an added token or at the end of a word.
type cutRules struct {
	onlyAtTokens bool // some step is too general to promise that a word ends anywhere
	forms        []*normalForm
	space        string // what a space becomes, if it is replaced

	insideToken      bitset // pairs of bytes that are adjacent in some added token
	endsToken        [256]bool
	startsSingleWord [256]bool
}

func (c *cutRules) noteReplacement(pattern, replacement string) {
	if pattern != " " || replacement != "▁" {
		c.onlyAtTokens = true
	}
	if pattern == " " {
		c.space = replacement
	}
}

func (t *Tokenizer) finishCutRules() {
	c, m := &t.cuts, t.model
	if m == nil || t.scanner == nil && (len(m.unmergeable) > 0 || m.lossy) || len(c.forms) > 0 && (t.scanner == nil || c.space != "") {
		c.onlyAtTokens = true
	}
	c.insideToken = newBitset(1 << 16)
	for _, token := range slices.Concat(t.rawTokens.tokens, t.normalizedTokens.tokens) {
		// A normalized token is matched after spaces are replaced, but cuts are judged before.
		for _, text := range []string{token.Content, strings.ReplaceAll(token.Content, "▁", " ")} {
			for i := 1; i < len(text); i++ {
				c.insideToken.add(bytePair(text[i-1], text[i]))
			}
			c.endsToken[text[len(text)-1]] = true
			c.startsSingleWord[text[0]] = c.startsSingleWord[text[0]] || token.SingleWord
		}
	}
}

// nextCut returns the first offset from i on, which must be above zero, where text may be cut, or its length.
func (t *Tokenizer) nextCut(text string, i int) int {
	for ; i < len(text); i++ {
		b := text[i]
		if b < utf8.RuneSelf && classes[b]&(symbol|space) == 0 || !utf8.RuneStart(b) {
			continue
		}
		if t.cuts.insideToken.has(bytePair(text[i-1], b)) {
			continue
		}
		if t.startsPlainToken(text[i:]) || t.endsWord(text, i) {
			return i
		}
	}
	return len(text)
}

// startsPlainToken reports whether text starts with an added token that neither looks at what is
// before it nor changes how a token before it matches.
func (t *Tokenizer) startsPlainToken(text string) bool {
	b := text[0]
	if !t.rawTokens.starts[b] || b >= utf8.RuneSelf || classes[b] != symbol || b == '_' {
		return false
	}
	token := longestToken(&t.rawTokens.root, text)
	return token != nil && !token.LStrip && !token.SingleWord
}

// endsWord reports whether a letter or digit meets white space or punctuation at i. Every scanner
// ends a word there without looking further, unless an apostrophe starts a contraction.
func (t *Tokenizer) endsWord(text string, i int) bool {
	c := &t.cuts
	if c.onlyAtTokens || c.endsToken[text[i-1]] || c.startsSingleWord[text[i]] {
		return false
	}
	before, _ := utf8.DecodeLastRuneInString(text[:i])
	after, _ := utf8.DecodeRuneInString(text[i:])
	if classes[before]&(letter|number) == 0 || after == '\'' || after >= utf8.RuneSelf && after != '。' && after != '，' {
		return false
	}
	for _, form := range c.forms {
		// The character after these could turn them into another.
		if form.unstable.has(uint32(before)) || form.unstable.has(uint32(after)) || '<' <= after && after <= '>' {
			return false
		}
	}
	if t.scanner != nil {
		return true
	}
	firstByte := text[i]
	if after == ' ' && c.space != "" {
		after, firstByte = '▁', c.space[0]
	}
	return !t.model.junctions.joins(before, after, text[i-1], firstByte)
}
