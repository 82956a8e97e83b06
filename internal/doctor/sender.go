package doctor

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/kvrouter/kvrouter/internal/call"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
)

const (
	answerTimeout  = time.Minute
	maxAnswerBytes = 1 << 20
)

// sender takes probes through the router, as a door takes requests.
type sender struct {
	gate   *call.Gate
	http   *http.Client
	newID  func() string
	worker string // that is being examined
}

type answer struct {
	router.Decision
	usage openai.Usage
}

// send books the probe like any request, so that the agent hears of its scope and other requests see its load.
func (s sender) send(ctx context.Context, probe call.Request) (answer, error) {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	c := s.gate.Begin(call.Doctor, s.newID(), "")
	defer c.End(0, "")
	if err := c.Admit(probe); err != nil {
		return answer{}, err
	}
	// A prefill leg is sent by the call, and its failure comes from Next.
	next := func() (*call.Attempt, error) {
		a, err := c.Next(ctx)
		if reply, ok := errors.AsType[*call.Reply](err); ok {
			return nil, &engine.StatusError{Path: string(probe.Body.Endpoint), Status: reply.Status, Body: string(reply.Body)}
		}
		return a, err
	}
	a, err := next()
	if err != nil {
		return answer{}, err
	}
	request, err := a.Request()
	if err != nil {
		return answer{}, err
	}
	defer a.Stop()
	response, err := s.http.Do(request)
	if err != nil && a.Decision().Prefill != nil {
		a.Close(err, nil)
		_, cause := next()
		err = cmp.Or(cause, err)
	}
	if err != nil {
		return answer{}, err
	}
	defer response.Body.Close()
	reply, err := io.ReadAll(io.LimitReader(response.Body, maxAnswerBytes))
	if err != nil {
		return answer{}, err
	}
	a.Answer(&call.Reply{Status: response.StatusCode, Body: reply}, true)
	if response.StatusCode != http.StatusOK {
		return answer{}, &engine.StatusError{Path: string(probe.Body.Endpoint), Status: response.StatusCode, Body: string(reply)}
	}
	return answer{s.ownLeg(*a.Decision()), a.Usage()}, nil
}

func (s sender) query(ctx context.Context, request call.Request) (router.Decision, error) {
	c := s.gate.Begin(call.Doctor, "", "")
	if err := c.Admit(request); err != nil {
		return router.Decision{}, err
	}
	decision, err := c.Query(ctx)
	return s.ownLeg(decision), err
}

// ownLeg returns a decision with the examined worker's part on top.
func (s sender) ownLeg(d router.Decision) router.Decision {
	if d.Prefill != nil && d.Prefill.Worker == s.worker {
		d.Decision = *d.Prefill
	}
	return d
}
