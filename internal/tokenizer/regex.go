package tokenizer

import (
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/dlclark/regexp2"
)

// regexMatcher runs a pattern that has no scanner on a general backtracking engine.
func regexMatcher(pattern string) (matcher, error) {
	translated, err := translatePattern(pattern)
	if err != nil {
		return nil, err
	}
	re, err := regexp2.Compile(translated, regexp2.Multiline)
	if err != nil {
		return nil, errors.New("it is not a regular expression that can be compiled")
	}
	return func(text []byte, found func(start, end int)) {
		runeIndex, offset := 0, 0
		offsetOf := func(index int) int {
			for ; runeIndex < index; runeIndex++ {
				_, size := utf8.DecodeRune(text[offset:])
				offset += size
			}
			return offset
		}
		// Matching fails only by a timeout, and none is set.
		for m, _ := re.FindRunesMatch([]rune(string(text))); m != nil; m, _ = re.FindNextMatch(m) {
			found(offsetOf(m.Index), offsetOf(m.Index+m.Length))
		}
	}, nil
}

// patternClasses are the escapes that are spelled out from our tables, so that they mean what they
// mean to Hugging Face. Other properties follow Go's version of Unicode.
var patternClasses = map[string]class{
	`\p{L}`: letter, `\p{Ll}`: lower, `\p{M}`: mark, `\p{N}`: number, `\s`: space, symbolsPattern: symbol,
}

// symbolsPattern is one token inside a character class, since our tables do not tell its halves apart.
const symbolsPattern = `\p{P}\p{S}`

// translatePattern rewrites a pattern from Oniguruma's syntax to that of regexp2, and refuses what
// the two would read differently.
func translatePattern(pattern string) (string, error) {
	if pattern == "" {
		return "", errors.New("it is empty")
	}
	var out []byte
	var groups []int // where each open group starts in out
	atom, inClass, quantified := 0, false, false
	for rest := pattern; rest != ""; {
		token := nextPatternToken(rest)
		if inClass && strings.HasPrefix(rest, symbolsPattern) {
			token = symbolsPattern
		}
		rest = rest[len(token):]
		if err := checkPatternToken(token, rest, inClass); err != nil {
			return "", err
		}
		wasQuantified := quantified
		quantified = false
		switch {
		case inClass:
			inClass = token != "]"
		case token == "+" && wasQuantified: // possessive
			out = append(out[:atom], "(?>"+string(out[atom:])+")"...)
			continue
		case token == "?", token == "*", token == "+":
			quantified = true
		case token == "(":
			groups = append(groups, len(out))
		case token == ")" && len(groups) > 0:
			atom, groups = groups[len(groups)-1], groups[:len(groups)-1]
		default:
			atom, inClass = len(out), token == "["
		}
		if set, ok := patternClasses[token]; ok {
			if token = spellOut(set); !inClass {
				token = "[" + token + "]"
			}
		}
		out = append(out, token...)
	}
	return string(out), nil
}

// nextPatternToken returns the first character or escape of a pattern.
func nextPatternToken(pattern string) string {
	_, size := utf8.DecodeRuneInString(pattern)
	if pattern[0] != '\\' {
		return pattern[:size]
	}
	if end := strings.IndexByte(pattern, '}'); end > 2 && pattern[2] == '{' && strings.Contains("pPx", pattern[1:2]) {
		return pattern[:end+1]
	}
	_, size = utf8.DecodeRuneInString(pattern[1:])
	return pattern[:1+size]
}

func checkPatternToken(token, rest string, inClass bool) error {
	switch {
	case inClass && (token == "[" || token == "&" && strings.HasPrefix(rest, "&")):
		return errors.New("it nests or intersects character classes")
	case len(token) == 2 && token[0] == '\\' && isASCIILetter(token[1]) && !strings.Contains("rntfvsSdDwWbBAzux", token[1:]):
		return fmt.Errorf("it uses %s", token)
	case !inClass && (token == "(" && strings.HasPrefix(rest, "?m") || token == "{" && strings.HasPrefix(rest, ",")):
		return fmt.Errorf("it uses %s%.2s", token, rest)
	}
	return nil
}

// spellOut returns the inside of a character class that holds set.
func spellOut(set class) string {
	var out strings.Builder
	for r := 0; r < len(classes); r++ {
		if first := r; classes[r]&set != 0 {
			for classes[r+1]&set != 0 {
				r++
			}
			fmt.Fprintf(&out, `\x{%X}-\x{%X}`, first, r)
		}
	}
	return out.String()
}
