package yamlfile

import (
	"fmt"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// withLikelyCause adds to a syntax error what an editor or a paste may have left in the file.
// The library does not name these, and most cannot be seen.
func withLikelyCause(syntaxErr error, data []byte) error {
	text, _, _ := transform.String(unicode.BOMOverride(transform.Nop), string(data)) // what does not convert gets no hint
	for i, line := range strings.Split(text, "\n") {
		if cause := slipIn(line); cause != "" {
			return fmt.Errorf("%w; line %d %s", syntaxErr, i+1, cause)
		}
	}
	return syntaxErr
}

func slipIn(line string) string {
	unindented := strings.TrimLeft(line, " ")
	switch {
	case !utf8.ValidString(line) || strings.ContainsRune(line, 0):
		return "is not UTF-8 text, so save the file as that"
	case strings.HasPrefix(unindented, "#"):
	case strings.HasPrefix(unindented, "\t"):
		return "is indented with a tab, so use spaces"
	case strings.ContainsRune(line, '\u00a0'):
		return "has a no-break space, so type a plain one"
	case strings.HasPrefix(unindented, "```"):
		return "is a Markdown fence, so delete it"
	}
	return ""
}

// Warning returns a likely slip in a valid file, which is a value in curly quotes, or else "".
func Warning(data []byte) string {
	root, _ := Root(data) // decoding reports the error
	if node := firstCurlyQuoted(root); node != nil {
		return At(node, `curly quotes stay part of the value; type plain ones (")`).Error()
	}
	return ""
}

func firstCurlyQuoted(node *yaml.Node) *yaml.Node {
	if node == nil {
		return nil
	}
	if first, _ := utf8.DecodeRuneInString(node.Value); node.Style == 0 && strings.ContainsRune("“”„‘’‚", first) {
		return node
	}
	for _, child := range node.Content {
		if found := firstCurlyQuoted(child); found != nil {
			return found
		}
	}
	return nil
}
