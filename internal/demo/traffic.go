package demo

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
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

// converse has each of several users ask about a document of their own. The text is the same on every call.
func converse(ctx context.Context, client *client) (measurement, error) {
	ctx, cancel := context.WithTimeout(ctx, trafficLimit)
	defer cancel()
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
				answer, err := client.ask(ctx, history, 8+random.IntN(16), nil)
				if err != nil {
					return err
				}
				history = append(history, message{"assistant", answer.text()})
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

func milliseconds(d time.Duration) string { return fmt.Sprintf("%d ms", d.Milliseconds()) }
