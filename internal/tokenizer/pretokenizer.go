package tokenizer

import (
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"
)

// stage is a step of the pre-tokenizer. It hands each piece of text to e.runStage(next, ...).
type stage func(e *encoder, next int, text []byte, at position)

// matcher calls found with the bounds of each match in text, from left to right.
type matcher func(text []byte, found func(start, end int))

// preTokenizerBuilder turns the file's pre_tokenizer into a Tokenizer's stages and scanner.
type preTokenizerBuilder struct {
	*Tokenizer
	byteLevel bool
}

func (b *preTokenizerBuilder) add(spec *componentSpec) error {
	if spec == nil {
		return nil
	}
	if b.byteLevel && spec.Type != "Sequence" {
		return fmt.Errorf("unsupported pre-tokenizer %q after ByteLevel", spec.Type)
	}
	switch spec.Type {
	case "Sequence":
		return b.addSequence(spec.PreTokenizers)
	case "ByteLevel":
		b.byteLevel = true
		if spec.AddPrefixSpace == nil || *spec.AddPrefixSpace {
			b.addPrefixStage(metaspace(" ", "always"))
		}
		if spec.UseRegex == nil || *spec.UseRegex {
			b.addScanner(scanners[gpt2Pattern])
		}
	case "Digits":
		b.addStage(isolateDigits(spec.IndividualDigits))
	case "WhitespaceSplit", "BertPreTokenizer":
		b.cuts.onlyAtTokens = true
		b.addStage(splitStage(runeMatcher(unicode.IsSpace), "Removed", false))
		if spec.Type == "BertPreTokenizer" {
			b.addStage(splitStage(runeMatcher(isBertPunctuation), "Isolated", false))
		}
	case "Metaspace":
		return b.addMetaspace(spec)
	case "Split":
		return b.addSplit(spec)
	default:
		return fmt.Errorf("unsupported pre-tokenizer %q", spec.Type)
	}
	return nil
}

func (b *preTokenizerBuilder) addSequence(steps []*componentSpec) error {
	for len(steps) > 0 {
		if !b.byteLevel && startsAsDeepSeek(steps) {
			b.addScanner(deepSeekScanner)
			steps = steps[len(deepSeekPatterns):]
			continue
		}
		if err := b.add(steps[0]); err != nil {
			return err
		}
		steps = steps[1:]
	}
	return nil
}

// addStage appends a stage. A scanner that was to come last becomes a stage before it.
func (b *preTokenizerBuilder) addStage(s stage) {
	b.demoteScanner()
	b.stages = append(b.stages, s)
}

func (b *preTokenizerBuilder) addScanner(s *scanner) {
	b.demoteScanner()
	b.scanner = s
}

func (b *preTokenizerBuilder) demoteScanner() {
	s := b.scanner
	if s == nil {
		return
	}
	b.scanner, b.cuts.onlyAtTokens = nil, true
	b.stages = append(b.stages, func(e *encoder, next int, text []byte, at position) {
		for start := 0; start < len(text); at = pieceStart {
			end := s.wordEnd(text, start)
			e.runStage(next, text[start:end], at)
			start = end
		}
	})
}

// addPrefixStage appends a stage that treats the start of a piece specially, so it must know where pieces start.
func (b *preTokenizerBuilder) addPrefixStage(s stage) {
	if len(b.stages) > 0 {
		b.cuts.onlyAtTokens = true
	}
	b.addStage(s)
}

func (b *preTokenizerBuilder) addMetaspace(spec *componentSpec) error {
	scheme := spec.prependScheme()
	if scheme != "always" && scheme != "first" && scheme != "never" {
		return fmt.Errorf("unsupported Metaspace prepend_scheme %q", scheme)
	}
	if utf8.RuneCountInString(spec.Replacement) != 1 {
		return fmt.Errorf("the Metaspace replacement %q is not one character", spec.Replacement)
	}
	b.addPrefixStage(metaspace(spec.Replacement, scheme))
	b.cuts.noteReplacement(" ", spec.Replacement)
	if spec.Split == nil || *spec.Split {
		b.addStage(splitStage(literalMatcher(spec.Replacement), "MergedWithNext", false))
	}
	return nil
}

var escapeNewlines = strings.NewReplacer("\r", `\r`, "\n", `\n`)

func (b *preTokenizerBuilder) addSplit(spec *componentSpec) error {
	switch spec.Behavior {
	case "Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous":
	default:
		return fmt.Errorf("unsupported Split behavior %q", spec.Behavior)
	}
	if literal := spec.Pattern.String; literal != "" {
		// Gemma splits at spaces, which its normalizer has already replaced.
		if literal != " " || spec.Invert || b.cuts.space == "" || strings.Contains(b.cuts.space, " ") || b.cuts.onlyAtTokens || len(b.cuts.forms) > 0 {
			b.cuts.onlyAtTokens = true
			b.addStage(splitStage(literalMatcher(literal), spec.Behavior, spec.Invert))
		}
		return nil
	}
	pattern := spec.Pattern.Regex
	// Keeping only the matches is the same as isolating them, since a scanner matches every character.
	if s := scanners[escapeNewlines.Replace(pattern)]; s != nil && (spec.Behavior == "Isolated" || spec.Behavior == "Removed" && spec.Invert) {
		b.addScanner(s)
		return nil
	}
	match, err := regexMatcher(pattern)
	if err != nil {
		return fmt.Errorf("unsupported split pattern %q: %w", pattern, err)
	}
	b.cuts.onlyAtTokens = true
	b.addStage(splitStage(match, spec.Behavior, spec.Invert))
	return nil
}
