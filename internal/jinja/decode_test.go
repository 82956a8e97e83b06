package jinja

import (
	"encoding/json"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

func TestOneDecoderReadsRandomStringsAsTheStandardLibraryDoes(t *testing.T) {
	parts := []string{"a", "é", "好", `\n`, `\"`, `\\`, `\u597d`, `\ud83d\ude00`, `","`, strings.Repeat("b", 30), strings.Repeat("c", 70)}
	rng := rand.New(rand.NewPCG(1, 1))
	var d Decoder
	for range 2000 {
		text := []byte(`["`)
		for range rng.IntN(40) {
			text = append(text, parts[rng.IntN(len(parts))]...)
		}
		text = append(text, `"]`...)
		var want []Value
		if err := json.Unmarshal(text, &want); err != nil {
			t.Fatal(err)
		}
		got, err := d.Decode(text)
		if list, _ := got.(List); err != nil || !slices.Equal(list, want) {
			t.Fatalf("%s gives %q, %v", text, got, err)
		}
		d.Reset()
	}
}

// BenchmarkDecode reads chats whose escapes are rare, common and back to back.
func BenchmarkDecode(b *testing.B) {
	for _, kind := range []struct{ name, text string }{
		{"prose", strings.Repeat("A sentence of about the usual length, in a long paragraph. ", 7) + `\n\n`},
		{"code", `\tif name == \"\" {\n\t\treturn errors.New(\"the name is missing\")\n\t}\n`},
		{"escaped_cjk", `\u4f60\u597d\uff0c\u4e16\u754c`},
	} {
		message := `{"role":"user","content":"` + strings.Repeat(kind.text, 2000/len(kind.text)) + `"},`
		body := []byte("[" + strings.Repeat(message, 20) + "{}]")
		b.Run(kind.name, func(b *testing.B) {
			var d Decoder
			b.SetBytes(int64(len(body)))
			for b.Loop() {
				if _, err := d.Decode(body); err != nil {
					b.Fatal(err)
				}
				d.Reset()
			}
		})
	}
}
