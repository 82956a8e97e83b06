// Command scheduler-go is an external scheduler: kvrouter picks and books a worker over gRPC, and this program calls
// the worker directly.
//
//	kvrouter demo   # in another terminal
//	go run ./examples/scheduler-go
//
// It asks several questions about each of a few documents. The later ones find the document in a worker's cache.
// KVROUTER_TOKEN and WORKER_KEY give the keys, where the router and the workers need them.
package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	kvrouterv1 "github.com/kvrouter/kvrouter/api/kvrouter/v1"
)

func main() {
	address := flag.String("grpc", "127.0.0.1:8082", "the router's gRPC address")
	caFile := flag.String("ca", "", "the authority of the router's certificate, to use TLS")
	model := flag.String("model", "", "needed if the router serves several")
	flag.Parse()
	err := run(*address, *caFile, *model)
	if status.Code(err) == codes.Unavailable {
		log.Fatalf("no router serves at %s; start kvrouter demo, or name one with -grpc: %v", *address, err)
	} else if err != nil {
		log.Fatal(err)
	}
}

func run(address, caFile, model string) (err error) {
	transport := insecure.NewCredentials()
	if caFile != "" {
		if transport, err = credentials.NewClientTLSFromFile(caFile, ""); err != nil {
			return err
		}
	}
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(transport))
	if err != nil {
		return err
	}
	defer conn.Close()
	router := kvrouterv1.NewRouterClient(conn)

	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	defer cancel()
	if token := os.Getenv("KVROUTER_TOKEN"); token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+token)
	}
	for turn, question := range []string{"What are they?", "What causes them?", "How are they measured?"} {
		for _, topic := range []string{"tides", "glaciers", "volcanoes"} {
			document := strings.Repeat("This is a report about "+topic+". ", 40)
			booked, err := schedule(ctx, router, model, document+question)
			if err != nil {
				return err
			}
			fmt.Printf("%s turn %d: worker %s had %d of %d tokens\n",
				topic, turn+1, booked.GetWorker().GetId(), booked.GetCachedTokens(), booked.GetPromptTokens())
		}
	}
	return nil
}

// schedule takes one prompt through a reservation's life: reserve, renew, prefill done, release.
func schedule(ctx context.Context, router kvrouterv1.RouterClient, model, prompt string) (*kvrouterv1.ReserveResponse, error) {
	booked, err := router.Reserve(ctx, &kvrouterv1.ReserveRequest{Model: model, Prompt: prompt})
	if err != nil {
		return nil, err
	}
	release := &kvrouterv1.ReleaseRequest{ReservationId: booked.GetReservationId(), Unused: true}
	ctx, stopRenewing := context.WithCancel(ctx)
	defer func() {
		stopRenewing()
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
		defer cancel()
		if _, err := router.Release(ctx, release); err != nil {
			log.Printf("the reservation is left to expire: %v", err)
		}
	}()
	go renew(ctx, router, booked)

	stream, err := callWorker(ctx, booked, prompt)
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	events := bufio.NewReader(stream)
	if _, err := events.Peek(1); err != nil {
		return nil, err
	}
	release.Unused = false
	if _, err := router.PrefillDone(ctx, &kvrouterv1.PrefillDoneRequest{ReservationId: booked.GetReservationId()}); err != nil {
		log.Printf("cannot report the first token: %v", err)
	}
	_, err = io.Copy(io.Discard, events) // a real scheduler relays these to its client
	return booked, err
}

func renew(ctx context.Context, router kvrouterv1.RouterClient, booked *kvrouterv1.ReserveResponse) {
	ticks := time.Tick(time.Duration(booked.GetTtlSeconds()) * time.Second / 4)
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
			_, err := router.Renew(ctx, &kvrouterv1.RenewRequest{ReservationId: booked.GetReservationId()})
			if err != nil && ctx.Err() == nil {
				log.Printf("cannot renew: %v", err)
			}
		}
	}
}

// callWorker starts a streamed completion. The model and the salt must be the router's: with others, the engine
// would look in another part of its cache.
func callWorker(ctx context.Context, booked *kvrouterv1.ReserveResponse, prompt string) (io.ReadCloser, error) {
	body, err := json.Marshal(struct {
		Model     string `json:"model"`
		CacheSalt string `json:"cache_salt,omitempty"`
		Prompt    string `json:"prompt"`
		MaxTokens int    `json:"max_tokens"`
		Stream    bool   `json:"stream"`
	}{booked.GetEngineModel(), booked.GetCacheSalt(), prompt, 16, true})
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, booked.GetWorker().GetUrl()+"/v1/completions", bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("X-Data-Parallel-Rank", strconv.Itoa(int(booked.GetWorker().GetDpRank())))
	if key := os.Getenv("WORKER_KEY"); key != "" {
		request.Header.Set("Authorization", "Bearer "+key)
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusOK {
		response.Body.Close()
		return nil, errors.New("worker " + booked.GetWorker().GetId() + " answered " + response.Status)
	}
	return response.Body, nil
}
