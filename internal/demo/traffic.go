package demo

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
)

const (
	conversations = 24
	turns         = 5
	atOnce        = 8
	trafficLimit  = 2 * time.Minute
)

var words = strings.Fields(`the a of and to in that is for with as on by from this which system request time work
	people report number change value order place question answer small large first last new other each every`)

func prose(random *rand.Rand, length int) string {
	picked := make([]string, length)
	for i := range picked {
		picked[i] = words[random.IntN(len(words))]
	}
	return strings.Join(picked, " ") + "."
}

// measurement is what a client saw. Its tokens are as the workers reported them.
type measurement struct {
	promptTokens, cachedTokens int
	firstTokens                []time.Duration
}

func (m measurement) print(table io.Writer, policy string) {
	var total time.Duration
	for _, wait := range m.firstTokens {
		total += wait
	}
	slices.Sort(m.firstTokens)
	count := len(m.firstTokens)
	fmt.Fprintf(table, "%s\t%.0f%%\t%s\t%s\n", policy, 100*float64(m.cachedTokens)/float64(m.promptTokens),
		milliseconds(total/time.Duration(count)), milliseconds(m.firstTokens[count*9/10]))
}

type message struct {
	Role    string `json:"role"`
	Content string `json:"content"`
}

// converse has each of several users ask about a document of their own. The text is the same on every call.
func converse(ctx context.Context, address string) (measurement, error) {
	ctx, cancel := context.WithTimeout(ctx, trafficLimit)
	defer cancel()
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: atOnce}}
	defer client.CloseIdleConnections()
	users, ctx := errgroup.WithContext(ctx)
	users.SetLimit(atOnce)
	var mu sync.Mutex
	var total measurement
	for user := range uint64(conversations) {
		users.Go(func() error {
			random := rand.New(rand.NewPCG(user, 0))
			history := []message{{"system", "Answer questions about this document: " + prose(random, 2000+random.IntN(4000))}}
			for range turns {
				history = append(history, message{"user", prose(random, 20+random.IntN(60))})
				answer, err := ask(ctx, client, address, history, 8+random.IntN(16))
				if err != nil {
					return err
				}
				history = append(history, message{"assistant", answer.text})
				mu.Lock()
				total.promptTokens += answer.usage.Prompt
				total.cachedTokens += answer.usage.Cached
				total.firstTokens = append(total.firstTokens, answer.firstToken)
				mu.Unlock()
			}
			return nil
		})
	}
	err := users.Wait()
	return total, err
}

type reply struct {
	text       string
	usage      openai.Usage
	firstToken time.Duration
}

func ask(ctx context.Context, client *http.Client, address string, history []message, maxTokens int) (reply, error) {
	body, err := json.Marshal(map[string]any{
		"model": sim.DefaultModel, "messages": history, "max_tokens": maxTokens,
		"stream": true, "stream_options": map[string]bool{"include_usage": true},
	})
	if err != nil {
		return reply{}, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+address+string(openai.Chat), bytes.NewReader(body))
	if err != nil {
		return reply{}, err
	}
	start := time.Now()
	response, err := client.Do(request)
	if err != nil {
		return reply{}, err
	}
	defer response.Body.Close()
	var answer reply
	lines := bufio.NewScanner(response.Body)
	for lines.Scan() {
		data, isData := bytes.CutPrefix(lines.Bytes(), []byte("data: "))
		var chunk struct{ Choices []struct{ Delta message } }
		if !isData || json.Unmarshal(data, &chunk) != nil || answer.usage.Read(data) || len(chunk.Choices) == 0 {
			continue
		}
		if answer.firstToken == 0 {
			answer.firstToken = time.Since(start)
		}
		answer.text += chunk.Choices[0].Delta.Content
	}
	if err := lines.Err(); err != nil || answer.usage.HasPrompt {
		return answer, err
	}
	return reply{}, fmt.Errorf("a request of the demo was answered %s, with no usage", response.Status)
}
