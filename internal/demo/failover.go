package demo

import (
	"context"
	"fmt"
	"io"
	"strings"
	"time"
)

const (
	answerTokens = 24
	killAfter    = 10 // tokens
)

// killInMidStream kills the worker that is writing an answer, checks that the client gets all of it, and restarts the worker.
func killInMidStream(ctx context.Context, out io.Writer, f *fleet) (requestID string, _ error) {
	ctx, cancel := context.WithTimeout(ctx, trafficLimit)
	defer cancel()
	question := []message{{"user", "Will you finish this answer, whatever happens?"}}
	// The simulated model always gives the same answer to the same question.
	unbroken, err := f.client.ask(ctx, question, answerTokens, nil)
	if err != nil {
		return "", err
	}
	// On a busy machine, a worker that did not wait could finish before it is killed.
	release := f.hold(killAfter)
	defer release()
	var killedAt time.Time
	var pause time.Duration
	got, err := f.client.ask(ctx, question, answerTokens, func(a *answer) {
		switch len(a.tokens) {
		case killAfter:
			killedAt = time.Now()
			f.workers[a.worker].Kill()
			release()
		case killAfter + 1:
			pause = time.Since(killedAt)
		}
	})
	if err != nil {
		return "", err
	}
	if got.text() != unbroken.text() || got.usage.Output != unbroken.usage.Output {
		return "", fmt.Errorf("the answer is not whole: it is %q in %d tokens, and an unbroken one is %q in %d",
			got.text(), got.usage.Output, unbroken.text(), unbroken.usage.Output)
	}
	attempts, err := f.client.attempts(ctx, got.requestID)
	if err != nil {
		return "", err
	}
	last := attempts[len(attempts)-1]
	if !last.Resumed {
		return "", fmt.Errorf("%s was killed, but the router reports no resumed stream", got.worker)
	}
	fmt.Fprintf(out, `   %s writes   %s
   %[1]s is killed
   %[3]s goes on  ...%s

   The client saw one stream, with no error and a pause of %s.
   Checked: its %d tokens are the same as those of an unbroken answer.
`, got.worker, strings.Join(got.tokens[:killAfter], ""), last.WorkerId, strings.Join(got.tokens[killAfter:], ""), milliseconds(pause), len(got.tokens))
	return got.requestID, f.workers[got.worker].Restart()
}
