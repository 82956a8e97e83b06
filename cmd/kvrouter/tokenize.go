package main

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/prompt"
)

// maxTokenizeLine bounds one request.
const maxTokenizeLine = 128 << 20

// tokenizeCommand prints the token ids of the requests on standard input, one line for each.
type tokenizeCommand struct {
	Tokenizer    string `required:"" placeholder:"DIR|HUB_ID" help:"A model's folder, a tokenizer.json, a Hugging Face id, or \"builtin\"."`
	ChatTemplate string `placeholder:"FILE" help:"A Jinja file that replaces the model's chat template."`
	Variables    string `placeholder:"JSON" help:"Default template variables, as a JSON object."`
	Engine       string `default:"vllm" enum:"vllm, sglang, trtllm, generic" placeholder:"NAME" help:"The engine whose way of loading and rendering to follow: ${enum}. The last two are taken to do as vLLM does."`
	Endpoint     string `placeholder:"PATH" help:"The route that the requests are for, such as /v1/messages. By default chat or completions, by their fields."`
	Text         bool   `help:"Also print the rendered prompt."`
}

// tokenizeResult is one line of output. TokenIDs is a list, or for a batch a list of lists.
type tokenizeResult struct {
	TokenIDs any     `json:"token_ids,omitempty"`
	Text     *string `json:"text,omitempty"`
	// EstimatedLength is there only if the ids may not be the whole prompt.
	EstimatedLength int    `json:"estimated_length,omitempty"`
	Error           string `json:"error,omitempty"`
}

// Run reads until the input ends or ctx is cancelled.
func (c *tokenizeCommand) Run(ctx context.Context) error {
	done := make(chan error, 1)
	go func() { done <- c.tokenize(ctx, os.Stdin, os.Stdout) }() // a read of a terminal cannot be interrupted
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return nil
	}
}

func (c *tokenizeCommand) tokenize(ctx context.Context, in io.Reader, out io.Writer) error {
	if c.Endpoint != "" && !slices.Contains(openai.Endpoints, openai.Endpoint(c.Endpoint)) {
		return fmt.Errorf("--endpoint must be one of %v", openai.Endpoints)
	}
	encoder, err := prompt.Load(ctx, prompt.Source{
		Tokenizer: c.Tokenizer, ChatTemplate: c.ChatTemplate, Variables: []byte(c.Variables), Engine: c.Engine,
	})
	if err != nil {
		return err
	}
	lines, results := bufio.NewScanner(asUTF8(in)), json.NewEncoder(out)
	lines.Buffer(nil, maxTokenizeLine)
	results.SetEscapeHTML(false)
	requests, failed := 0, 0
	for lines.Scan() {
		if len(bytes.TrimSpace(lines.Bytes())) == 0 {
			continue
		}
		requests++
		result, err := c.tokenizeLine(encoder, lines.Bytes())
		if err != nil {
			result, failed = tokenizeResult{Error: err.Error()}, failed+1
		}
		if err := results.Encode(result); err != nil {
			return err
		}
	}
	if failed > 0 { // no failure of the command: a program that sends one request reads its error from the output
		fmt.Fprintf(os.Stderr, "%d of %d requests failed; their lines of output have an \"error\"\n", failed, requests)
	}
	if errors.Is(lines.Err(), bufio.ErrTooLong) {
		return fmt.Errorf("a line is longer than %d MiB", maxTokenizeLine>>20)
	}
	return lines.Err()
}

func (c *tokenizeCommand) tokenizeLine(encoder *prompt.Encoder, line []byte) (result tokenizeResult, err error) {
	req, err := openai.Parse(cmp.Or(openai.Endpoint(c.Endpoint), openai.Chat), line)
	if err != nil {
		return result, fmt.Errorf("%w; each line must be one whole request", err)
	}
	if c.Endpoint == "" && req.Field("messages") == nil {
		req.Endpoint = openai.Completions
	}
	prompts, err := encoder.Encode(req, block.NewScope(req.Model, "", req.Salt))
	if err != nil {
		return result, err
	}
	batch, length, exact := make([][]uint32, len(prompts)), 0, true
	for i, p := range prompts {
		batch[i], length, exact = append([]uint32{}, p.Tokens...), length+p.Length, exact && p.Exact
	}
	if !exact {
		result.EstimatedLength = length
	}
	if result.TokenIDs = batch; len(batch) > 1 {
		return result, nil
	}
	if result.TokenIDs = batch[0]; c.Text {
		text, err := encoder.Render(req)
		result.Text = &text
		return result, err
	}
	return result, nil
}
