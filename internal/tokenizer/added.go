package tokenizer

import (
	"bytes"
	"slices"
	"strings"
	"unicode/utf8"
)

// addedToken is an entry of the file's added_tokens.
type addedToken struct {
	Content    string `json:"content"`
	SingleWord bool   `json:"single_word"`
	LStrip     bool   `json:"lstrip"`
	RStrip     bool   `json:"rstrip"`
	Normalized bool   `json:"normalized"`
	id         uint32
}

// addedTokens finds added tokens in a text, leftmost and then longest.
type addedTokens struct {
	tokens []addedToken
	root   trieNode
	starts [256]bool
}

// trieNode is a node of a trie with compressed paths.
type trieNode struct {
	label    string
	token    *addedToken
	branches []byte // the first byte of each child's label
	children []trieNode
}

func newAddedTokens(tokens []addedToken) *addedTokens {
	tokens = slices.DeleteFunc(tokens, func(t addedToken) bool { return t.Content == "" })
	slices.SortStableFunc(tokens, func(a, b addedToken) int { return strings.Compare(a.Content, b.Content) })
	tokens = slices.CompactFunc(tokens, func(a, b addedToken) bool { return a.Content == b.Content })
	a := &addedTokens{tokens: tokens}
	a.root.grow(tokens, 0)
	for _, b := range a.root.branches {
		a.starts[b] = true
	}
	return a
}

// grow adds sorted tokens that share their first depth bytes.
func (n *trieNode) grow(tokens []addedToken, depth int) {
	if len(tokens) > 0 && len(tokens[0].Content) == depth {
		n.token, tokens = &tokens[0], tokens[1:]
	}
	for len(tokens) > 0 {
		first, count := tokens[0].Content, 1
		for count < len(tokens) && tokens[count].Content[depth] == first[depth] {
			count++
		}
		last, shared := tokens[count-1].Content, depth
		for shared < len(first) && first[shared] == last[shared] {
			shared++
		}
		child := trieNode{label: first[depth:shared]}
		child.grow(tokens[:count], shared)
		n.branches, n.children = append(n.branches, first[depth]), append(n.children, child)
		tokens = tokens[count:]
	}
}

// longestToken returns the longest token that text starts with, or nil.
func longestToken[T string | []byte](n *trieNode, text T) (token *addedToken) {
	for len(text) > 0 {
		i := bytes.IndexByte(n.branches, text[0])
		if i < 0 {
			break
		}
		n = &n.children[i]
		if len(text) < len(n.label) || len(n.label) > 1 && string(text[:len(n.label)]) != n.label {
			break
		}
		if text = text[len(n.label):]; n.token != nil {
			token = n.token
		}
	}
	return token
}

// tokenSearch is one pass over a text.
type tokenSearch struct {
	*addedTokens
	text []byte
	// ahead remembers the next offset of each of a few start bytes, so that each is searched for
	// with vector instructions and no part of the text twice.
	ahead [6]int
}

// candidate returns the first offset from i on where a token could start, or the text's length.
func (s *tokenSearch) candidate(i int) int {
	if len(s.root.branches) > len(s.ahead) {
		for i < len(s.text) && !s.starts[s.text[i]] {
			i++
		}
		return i
	}
	nearest := len(s.text)
	for k, b := range s.root.branches {
		if s.ahead[k] <= i {
			s.ahead[k] = len(s.text)
			if j := bytes.IndexByte(s.text[i:], b); j >= 0 {
				s.ahead[k] = i + j
			}
		}
		nearest = min(nearest, s.ahead[k])
	}
	return nearest
}

// next returns the first token at or after i, and its offset.
func (s *tokenSearch) next(i int) (*addedToken, int) {
	for i = s.candidate(i); i < len(s.text); i = s.candidate(i) {
		token := longestToken(&s.root, s.text[i:])
		switch {
		case token == nil:
			i++
		case token.SingleWord && touchesWord(s.text, i, i+len(token.Content)):
			i += len(token.Content)
		default:
			return token, i
		}
	}
	return nil, i
}

func touchesWord(text []byte, start, end int) bool {
	before, _ := utf8.DecodeLastRune(text[:start])
	after, _ := utf8.DecodeRune(text[end:])
	return inRanges(wordRanges, before) || inRanges(wordRanges, after)
}

// splitAtAddedTokens emits the added tokens in text, and hands what lies between them to encode.
func (e *encoder) splitAtAddedTokens(added *addedTokens, text []byte, at position, encode func(*encoder, []byte, position)) {
	search := tokenSearch{addedTokens: added, text: text}
	done, spacesEnd := 0, 0
	for token, start := search.next(0); token != nil; {
		matchEnd := start + len(token.Content)
		end := matchEnd
		if token.LStrip {
			start = max(done, start)
			start = done + len(bytes.TrimRightFunc(text[done:start], isSpace))
		}
		if token.RStrip {
			spacesEnd = skip(text, max(end, spacesEnd), space)
			end = spacesEnd
		}
		if done < start {
			encode(e, text[done:start], at)
		}
		if start < end {
			e.queueToken(token.id)
		}
		done, at = end, pieceStart
		// As in Hugging Face, the search goes on inside white space that a token has stripped.
		token, start = search.next(matchEnd)
	}
	if done < len(text) {
		encode(e, text[done:], at)
	}
}

func isSpace(r rune) bool { return classes[r] == space }
