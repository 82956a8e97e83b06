package jinja

import (
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/cases"
	"golang.org/x/text/language"
)

// Python changes case by Unicode's full mappings, in which one character may become several.

func recase(change func(string) string) builtin {
	return plain(func(r *renderer, self Value) Value {
		s := r.stringArgument(self)
		r.reserve(3 * len(s))
		return like(self, change(s))
	})
}

func isASCII(s string) bool {
	return !strings.ContainsFunc(s, func(c rune) bool { return c >= utf8.RuneSelf })
}

func isLower(c rune) bool { return unicode.In(c, unicode.Ll, unicode.Other_Lowercase) }
func isUpper(c rune) bool { return unicode.In(c, unicode.Lu, unicode.Other_Uppercase) }
func isCased(c rune) bool { return isLower(c) || isUpper(c) || unicode.IsTitle(c) }

// isDigit adds the raised, lowered and circled digits to the decimal ones.
func isDigit(c rune) bool {
	return unicode.IsDigit(c) || strings.ContainsRune("⁰¹²³⁴⁵⁶⁷⁸⁹₀₁₂₃₄₅₆₇₈₉⓪①②③④⑤⑥⑦⑧⑨", c)
}

// onlyCase reports whether s has cased letters, all of one class.
func onlyCase(s string, class func(rune) bool) bool {
	return strings.ContainsFunc(s, class) && !strings.ContainsFunc(s, func(c rune) bool { return isCased(c) && !class(c) })
}

func upper(s string) string {
	if isASCII(s) {
		return strings.ToUpper(s)
	}
	return cases.Upper(language.Und).String(s)
}

func lower(s string) string {
	if isASCII(s) {
		return strings.ToLower(s)
	}
	return cases.Lower(language.Und).String(s)
}

func fold(s string) string { return cases.Fold().String(s) }

// capitalize puts the first character in title case and the rest in lower case.
func capitalize(s string) string {
	_, n := utf8.DecodeRuneInString(s)
	head := s[:n]
	rest := lower(s)[len(lower(head)):] // a final sigma depends on what precedes it
	if isASCII(head) {
		return upper(head) + rest
	}
	return cases.Title(language.Und, cases.NoLower).String(head) + rest
}

// mapRuns applies change to each run of characters that are in a class, and keeps the others.
func mapRuns(s string, class func(rune) bool, change func(string) string) string {
	var b strings.Builder
	for s != "" {
		rest := strings.TrimLeftFunc(s, class)
		b.WriteString(change(s[:len(s)-len(rest)]))
		s = strings.TrimLeftFunc(rest, func(c rune) bool { return !class(c) })
		b.WriteString(rest[:len(rest)-len(s)])
	}
	return b.String()
}

// title is str.title, whose words are runs of cased letters.
func title(s string) string { return mapRuns(s, isCased, capitalize) }

// titleWords is the title filter, whose words end only at space, a hyphen or an opening bracket.
func titleWords(s string) string {
	inWord := func(c rune) bool { return !IsSpace(c) && !strings.ContainsRune("-({[<", c) }
	return mapRuns(s, inWord, func(word string) string {
		_, n := utf8.DecodeRuneInString(word)
		return upper(word[:n]) + lower(word[n:])
	})
}

func swapCase(s string) string {
	var b strings.Builder
	for _, c := range s {
		switch {
		case isUpper(c):
			b.WriteString(lower(string(c)))
		case isLower(c):
			b.WriteString(upper(string(c)))
		default:
			b.WriteRune(c)
		}
	}
	return b.String()
}
