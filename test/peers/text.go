//go:build linux

package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"

	"github.com/kvrouter/kvrouter/internal/prompt"
	"github.com/kvrouter/kvrouter/internal/tokenizer"
)

// corpus is natural text that prompts are cut from.
type corpus struct {
	text          string
	bytesPerToken float64
	tokenizer     *tokenizer.Tokenizer
}

func (b *bench) loadCorpus(ctx context.Context) (*corpus, error) {
	const leastBytes = 4 << 20
	text, err := os.ReadFile(b.text)
	if err != nil {
		return nil, err
	}
	if len(text) < leastBytes {
		return nil, fmt.Errorf("%s has less than %d bytes of text", b.text, leastBytes)
	}
	encoder, err := prompt.Load(ctx, prompt.Source{Tokenizer: b.tokenizer})
	if err != nil {
		return nil, err
	}
	c := &corpus{text: string(text), tokenizer: encoder.Tokenizer()}
	c.bytesPerToken = float64(len(text)) / float64(len(c.tokenizer.Encode(nil, c.text, false)))
	return c, nil
}

// passage returns about so many tokens. It starts with a number of its own, so that no cache has seen it whole.
func (c *corpus) passage(random *rand.Rand, tokens int) string {
	const numberTokens = 10
	length := int(float64(tokens-numberTokens) * c.bytesPerToken)
	start := random.IntN(len(c.text) - length)
	return fmt.Sprintf("%09d %s", random.IntN(1e9), strings.ToValidUTF8(c.text[start:start+length], ""))
}

type message struct {
	Role    string `json:"role"`
	Content string `json:"content"`
}

// chat returns a conversation of about so many tokens that ends with the user's turn.
func (c *corpus) chat(random *rand.Rand, tokens int) []message {
	const messageTokens, templateTokens = 500, 5
	messages := make([]message, tokens/messageTokens|1)
	for i := range messages {
		messages[i] = message{[]string{"user", "assistant"}[i%2], c.passage(random, tokens/len(messages)-templateTokens)}
	}
	return messages
}

// followUp adds a short answer and the user's next question.
func (c *corpus) followUp(random *rand.Rand, chat []message) []message {
	return append(chat, message{"assistant", c.passage(random, 70)}, message{"user", c.passage(random, 30)})
}
