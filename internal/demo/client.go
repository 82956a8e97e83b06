package demo

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"google.golang.org/protobuf/encoding/protojson"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/app"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
)

// client talks to a router over HTTP, as any program would. It is safe for concurrent use.
type client struct {
	http  *http.Client
	ports app.Ports
}

func newClient(ports app.Ports) *client {
	return &client{&http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: atOnce}}, ports}
}

type message struct {
	Role    string `json:"role"`
	Content string `json:"content"`
}

// answer is a streamed chat, as far as it has come.
type answer struct {
	requestID  string
	worker     string   // on which it began
	tokens     []string // the text of each
	usage      openai.Usage
	firstToken time.Duration
}

func (a *answer) text() string { return strings.Join(a.tokens, "") }

// ask streams a chat, and fails unless the stream ends as it should. onToken may be nil.
func (c *client) ask(ctx context.Context, history []message, maxTokens int, onToken func(*answer)) (*answer, error) {
	body, err := json.Marshal(map[string]any{
		"model": sim.DefaultModel, "messages": history, "max_tokens": maxTokens,
		"stream": true, "stream_options": map[string]bool{"include_usage": true},
	})
	if err != nil {
		return nil, err
	}
	start := time.Now()
	response, err := c.send(ctx, http.MethodPost, c.ports.HTTP+string(openai.Chat), body)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	a := &answer{requestID: response.Header.Get("X-Request-Id"), worker: response.Header.Get("X-Kvrouter-Worker")}
	lines := bufio.NewScanner(response.Body)
	for lines.Scan() {
		data, isData := bytes.CutPrefix(lines.Bytes(), []byte("data: "))
		var chunk struct {
			Choices []struct{ Delta message }
			Error   *struct{ Message string }
		}
		switch {
		case !isData || json.Unmarshal(data, &chunk) != nil:
		case chunk.Error != nil:
			return nil, fmt.Errorf("a stream of the demo ended with an error: %s", chunk.Error.Message)
		case a.usage.Read(data) || len(chunk.Choices) == 0 || chunk.Choices[0].Delta.Content == "":
		default:
			if a.tokens = append(a.tokens, chunk.Choices[0].Delta.Content); len(a.tokens) == 1 {
				a.firstToken = time.Since(start)
			}
			if onToken != nil {
				onToken(a)
			}
		}
	}
	if err := lines.Err(); err != nil || a.usage.HasPrompt {
		return a, err
	}
	return nil, fmt.Errorf("a stream of the demo ended after %d tokens, with no usage", len(a.tokens))
}

// attempts returns the router's account of where a request was sent.
func (c *client) attempts(ctx context.Context, requestID string) ([]*pb.ExplainedAttempt, error) {
	response, err := c.send(ctx, http.MethodGet, c.ports.Admin+"/v1/router/requests/"+requestID, nil)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	var account pb.ExplainRequestResponse
	if err == nil {
		err = protojson.Unmarshal(body, &account)
	}
	return account.AttemptDetails, err
}

// send fails on any status but 200.
func (c *client) send(ctx context.Context, method, address string, body []byte) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, "http://"+address, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	response, err := c.http.Do(request)
	if err == nil && response.StatusCode != http.StatusOK {
		response.Body.Close()
		return nil, fmt.Errorf("the demo's request to %s was answered %s", address, response.Status)
	}
	return response, err
}
