package openai

import (
	"strings"
	"testing"
)

func TestOnlyGeneratedTextIsCountedHoweverItIsCut(t *testing.T) {
	// Each "@" is 40 bytes of text, apart from the quotes that are escaped in it.
	text := `a \"text\":\\\"` + strings.Repeat("x", 26) + `\\`
	for _, form := range []string{
		`{"id":"0123456789","choices":[{"message":{"content":"@","reasoning" : "@","tool_calls":[{"function":{"arguments":"@"}}]}}]}`,
		`{"content":[{"type":"text","id":"0123456789","text":"@"}],"text_of_a_much_longer_name":"0123456789"}`,
		`[{"text":"@","meta_info":{"id":"0123456789"}},{"text":null,"id":"0123456789"}]`,
		"{\"response\":\"@\"}\n{\"response\":\"@\"}\n",
		`{"embeddings":[[0.25,0.5]],"embedding":"AAAAAAAAAAAA"}`,
	} {
		answer, want := []byte(strings.ReplaceAll(form, "@", text)), 10*strings.Count(form, "@")
		for size := 1; size <= len(answer); size++ {
			var counter TextCounter
			for at := 0; at < len(answer); at += size {
				counter.Read(answer[at:min(at+size, len(answer))])
			}
			if counter.Tokens() != want {
				t.Fatalf("%s in pieces of %d has %d tokens, want %d", answer, size, counter.Tokens(), want)
			}
		}
	}
}
