//go:build linux

package main

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"io"
	"log"
	"net/http"
	"os"
	"time"

	"github.com/kvrouter/kvrouter/internal/openai"
)

const selectorProxyCommand = "selector-proxy"

// selectorBehindProxy puts Dynamo's policy in front of the shared workers, which its own frontend cannot use.
func selectorBehindProxy(environment ...string) func(*turn) error {
	return func(t *turn) error {
		self, err := os.Executable()
		if err != nil {
			return err
		}
		if err := dynamoSelector(environment...)(t); err != nil {
			return err
		}
		if _, err := t.startOnRouterCore("proxy", nil, self, selectorProxyCommand); err != nil {
			return err
		}
		return t.awaitAnswer(clientURL+"/health", "", 0)
	}
}

func serveSelectorProxy() error {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /health", func(http.ResponseWriter, *http.Request) {})
	mux.HandleFunc("POST /v1/completions", func(w http.ResponseWriter, r *http.Request) {
		if err := relaySelected(w, r); err != nil {
			log.Print(err)
			panic(http.ErrAbortHandler) // the client counts it as a failure
		}
	})
	return (&http.Server{Addr: "127.0.0.1:" + clientPort, Handler: mux, ReadHeaderTimeout: time.Minute}).ListenAndServe()
}

// relaySelected streams a completion of token ids, and tells the selector of each stage of its life.
func relaySelected(w http.ResponseWriter, r *http.Request) error {
	ctx, id := context.WithoutCancel(r.Context()), rand.Text()
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return err
	}
	var choice struct{ Endpoint string }
	question := marshal(object{"selection_id": id, "model_name": model, "token_ids": json.RawMessage(openai.Member(body, "prompt"))})
	if err := callJSON(ctx, http.MethodPost, adminURL+"/select_and_reserve", question, &choice); err != nil {
		return err
	}
	reservation := adminURL + "/reservations/" + id
	if err := relayStream(ctx, w, choice.Endpoint+r.URL.Path, body, reservation); err != nil {
		log.Print(err) // the client sees a stream with no end
	}
	_, err = call(ctx, http.MethodDelete, reservation, nil)
	return err
}

func relayStream(ctx context.Context, w http.ResponseWriter, url string, body []byte, reservation string) error {
	stream, err := open(ctx, http.MethodPost, url, body)
	if err != nil {
		return err
	}
	defer stream.Close()
	out := flusher{w}
	if _, err := io.CopyN(out, stream, int64(len("data: {}\n"))); err != nil {
		return err
	}
	prefilled := make(chan error, 1)
	go func() {
		_, err := call(ctx, http.MethodPost, reservation+"/prefill_complete", []byte("{}"))
		prefilled <- err
	}()
	_, err = io.Copy(out, stream)
	return errors.Join(err, <-prefilled)
}

type flusher struct{ http.ResponseWriter }

func (f flusher) Write(data []byte) (int, error) {
	n, err := f.ResponseWriter.Write(data)
	return n, errors.Join(err, http.NewResponseController(f.ResponseWriter).Flush())
}
