package main

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/kvrouter/kvrouter/internal/prompt"
	"github.com/kvrouter/kvrouter/internal/tokenizer"
)

func TestTokenizePrintsALineForEachRequest(t *testing.T) {
	const chat = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
	ids, err := json.Marshal(tokenizer.Builtin().Encode(nil, chat, false))
	if err != nil {
		t.Fatal(err)
	}
	cases := [][2]string{
		{`{"messages":[{"role":"user","content":"Hi"}]}`, fmt.Sprintf(`{"token_ids":%s,"text":%q}`, ids, chat)},
		{`not JSON`, `{"error":"`},
		{`{"prompt":""}`, `{"token_ids":[],"text":""}`},
		{`{"prompt":[[1,2],[3]]}`, `{"token_ids":[[1,2],[3]]}`},
		{`{}`, `{"error":"prompt must be`},
	}
	var in, out strings.Builder
	for _, c := range cases {
		fmt.Fprintf(&in, "%s\n", c[0])
	}
	command := tokenizeCommand{Tokenizer: prompt.BuiltinName, Text: true}
	if err := command.tokenize(t.Context(), strings.NewReader(in.String()), &out); err != nil {
		t.Fatal(err)
	}
	lines := strings.Split(strings.TrimSpace(out.String()), "\n")
	if len(lines) != len(cases) {
		t.Fatalf("got %q", lines)
	}
	for i, c := range cases {
		if !strings.HasPrefix(lines[i], c[1]) {
			t.Errorf("%s: got %s, want %s", c[0], lines[i], c[1])
		}
	}
}

func TestTokenizeRefusesAnUnknownEndpoint(t *testing.T) {
	command := tokenizeCommand{Tokenizer: prompt.BuiltinName, Endpoint: "/v1/nothing"}
	err := command.tokenize(t.Context(), strings.NewReader(""), &strings.Builder{})
	if err == nil || !strings.Contains(err.Error(), "--endpoint") {
		t.Errorf("got %v", err)
	}
}
