//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// The namespace is ours alone, so ports can be fixed.
const (
	clientPort, adminPort = "8080", "8081"
	clientURL, adminURL   = "http://127.0.0.1:" + clientPort, "http://127.0.0.1:" + adminPort

	ours     = "kvrouter"
	noRouter = "no router"
)

// A contender is a router with its settings. start returns once it can serve from every worker.
type contender struct {
	name  string
	start func(*turn) error
	// chats makes the quality comparison send text, for a router that refuses token ids.
	chats bool
	// check, if set, fails when the router has silently fallen back on another policy.
	check func(*turn) error
}

// withRouter runs measure against fresh workers and a fresh router.
func (b *bench) withRouter(ctx context.Context, c contender, shape fleetShape, measure func(*turn) error) error {
	t, err := b.newTurn(ctx, c.name)
	if err != nil {
		return err
	}
	defer t.close()
	defer client.CloseIdleConnections()
	if err := t.startFleet(shape); err != nil {
		return err
	}
	if err := c.start(t); err != nil {
		return err
	}
	return measure(t)
}

func (t *turn) python(peer string) string { return filepath.Join(t.dir, peer, "bin", "python") }

// awaitAnswer waits until a GET's answer holds a text so many times.
func (t *turn) awaitAnswer(url, text string, times int) error {
	return t.await(func() error {
		answer, err := call(t.alive, http.MethodGet, url, nil)
		if err == nil && strings.Count(string(answer), text) < times {
			return fmt.Errorf("%s still answers %.300q", url, answer)
		}
		return err
	})
}

func (t *turn) awaitCompletion() error {
	return t.await(func() error {
		_, err := call(t.alive, http.MethodPost, clientURL+"/v1/completions", marshal(object{"model": model, "prompt": "Hello", "max_tokens": 1}))
		return err
	})
}

func kvrouter(flags ...string) func(*turn) error { return kvrouterBuild("kvrouter", flags...) }

func kvrouterBuild(binary string, flags ...string) func(*turn) error {
	return func(t *turn) error {
		command := []string{filepath.Join(t.dir, binary), "serve", "--http", "127.0.0.1:" + clientPort, "--admin", "127.0.0.1:" + adminPort}
		for _, w := range t.fleet.workers {
			command = append(command, "--worker", w.Spec())
		}
		if err := t.startRouter(nil, slices.Concat(command, []string{"--tokenizer", t.tokenizer}, flags)...); err != nil {
			return err
		}
		return errors.Join(
			t.awaitAnswer(adminURL+"/v1/router/workers", `"exact"`, len(t.fleet.workers)),
			t.await(t.fleet.subscribed), t.awaitCompletion(),
		)
	}
}

// nginx is the floor: it takes the workers in turn and never parses a body. It runs as one process.
func nginx(t *turn) error {
	var servers strings.Builder
	for _, url := range t.fleet.urls() {
		fmt.Fprintf(&servers, "server %s; ", strings.TrimPrefix(url, "http://"))
	}
	config := filepath.Join(t.scratch, "nginx.conf")
	if err := os.WriteFile(config, fmt.Appendf(nil, nginxConfig, servers.String(), clientPort), 0o644); err != nil {
		return err
	}
	if err := t.startRouter(nil, "nginx", "-p", t.scratch, "-c", config, "-e", "stderr"); err != nil {
		return err
	}
	return t.awaitCompletion()
}

// The process is root in its namespace, so nginx looks up a user, though it starts no worker to run as one.
const nginxConfig = `daemon off; master_process off; pid nginx.pid; user root;
events { worker_connections 4096; }
http {
	access_log off;
	client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
	client_max_body_size 0; client_body_buffer_size 1m; keepalive_requests 1000000;
	upstream workers { %s keepalive 1024; keepalive_requests 1000000; }
	server {
		listen 127.0.0.1:%s;
		location / { proxy_pass http://workers; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off; }
	}
}`

func smg(flags ...string) func(*turn) error {
	return func(t *turn) error {
		command := strings.Fields(`launch --host 127.0.0.1 --prometheus-host 127.0.0.1 --backend vllm
			--disable-tokenizer-autoload --history-backend none --disable-retries --log-level warn
			--worker-startup-check-interval 1 --load-monitor-interval 1 --port ` + clientPort + ` --prometheus-port ` + adminPort)
		command = slices.Concat([]string{filepath.Join(t.dir, "smg", "bin", "smg")}, command, flags, []string{"--worker-urls"}, t.fleet.urls())
		if err := t.startRouter(nil, command...); err != nil {
			return err
		}
		return errors.Join(t.awaitAnswer(clientURL+"/workers", `"is_healthy":true`, len(t.fleet.workers)), t.awaitCompletion())
	}
}

func vllmRouter(flags ...string) func(*turn) error {
	return func(t *turn) error {
		command := strings.Fields(`--host 127.0.0.1 --prometheus-host 127.0.0.1 --disable-retries --log-level error
			--worker-startup-check-interval 1 --port ` + clientPort + ` --prometheus-port ` + adminPort)
		command = slices.Concat([]string{filepath.Join(t.dir, "vllm-router", "bin", "vllm-router")}, command, flags, []string{"--worker-urls"}, t.fleet.urls())
		if err := t.startRouter(nil, command...); err != nil {
			return err
		}
		return t.awaitCompletion()
	}
}

func vllmRouterWithEvents(t *turn) error {
	endpoints, followed, err := t.peerEvents()
	if err != nil {
		return err
	}
	flags := []string{"--policy", "kv_aware", "--kv-event-model", model, "--kv-event-block-size", strconv.Itoa(t.fleet.blockSize)}
	for i, url := range t.fleet.urls() {
		flags = append(flags, "--kv-event-source", url+"="+endpoints[i])
	}
	if err := vllmRouter(flags...)(t); err != nil {
		return err
	}
	return t.await(followed)
}

var vllmRouterLookups = regexp.MustCompile(`kv_placement_lookups_total\{result="(\w+)"\} (\d+)`)

func vllmRouterUsedItsIndex(t *turn) error {
	metrics, err := call(t.alive, http.MethodGet, adminURL+"/metrics", nil)
	counts := map[string]string{}
	for _, match := range vllmRouterLookups.FindAllStringSubmatch(string(metrics), -1) {
		counts[match[1]] = match[2]
	}
	if err == nil && strings.Trim(counts["hit"], "0") == "" {
		return fmt.Errorf("its index never hit: %v", counts)
	}
	return err
}

// dynamoEnvironment keeps Dynamo on loopback, and gives it jemalloc, as its documentation advises.
func (t *turn) dynamoEnvironment() []string {
	environment := []string{
		"DYN_LOG=warn", "DYN_FILE_KV=" + filepath.Join(t.scratch, "discovery"),
		"DYN_TCP_RPC_HOST=127.0.0.1", "DYN_TCP_RESPONSE_STREAM_HOST=127.0.0.1", "DYN_EVENT_PLANE_HOST=127.0.0.1",
	}
	found, _ := filepath.Glob("/usr/lib/*/libjemalloc.so.2") // the pattern is well formed
	if len(found) == 0 {
		fmt.Fprintln(os.Stderr, "Dynamo runs without jemalloc; install libjemalloc2 for its best result")
		return environment
	}
	return append(environment, "LD_PRELOAD="+found[0])
}

// dynamoFrontend leaves the fleet idle: the frontend speaks only to workers on Dynamo's runtime, so it gets Dynamo's own mocker.
func dynamoFrontend(tokenizer string) func(*turn) error {
	return func(t *turn) error {
		folder, err := t.modelFolder()
		if err != nil {
			return err
		}
		workers, environment := strconv.Itoa(len(t.fleet.workers)), t.dynamoEnvironment()
		_, err = t.start("mocker", environment, t.python("dynamo"), "-m", "dynamo.mocker", "--discovery-backend", "file",
			"--model-path", folder, "--model-name", model, "--num-workers", workers, "--kv-bytes-per-token", "131072",
			"--block-size", strconv.Itoa(t.fleet.blockSize), "--num-gpu-blocks-override", strconv.Itoa(cacheTokens/t.fleet.blockSize),
			"--speedup-ratio", fmt.Sprint(min(t.fleet.speedup, 1e6)))
		if err != nil {
			return err
		}
		err = t.startRouter(environment, t.python("dynamo"), "-m", "dynamo.frontend", "--discovery-backend", "file",
			"--http-host", "127.0.0.1", "--http-port", clientPort, "--router-mode", "kv", "--router-min-initial-workers", workers,
			"--tokenizer", tokenizer, "--no-tokenizer-fallback")
		if err != nil {
			return err
		}
		return t.awaitCompletion()
	}
}

// modelFolder is the tokenizer with the config.json that Dynamo demands. The end token is Qwen 3's.
func (t *turn) modelFolder() (string, error) {
	folder := filepath.Join(t.scratch, "model")
	if err := os.CopyFS(folder, os.DirFS(t.tokenizer)); err != nil {
		return "", err
	}
	config := object{"architectures": []string{"Qwen3ForCausalLM"}, "model_type": "qwen3", "max_position_embeddings": 131_072, "eos_token_id": 151_645}
	return folder, os.WriteFile(filepath.Join(folder, "config.json"), marshal(config), 0o644)
}

// dynamoSelector starts the selection service on the admin port.
func dynamoSelector(settings ...string) func(*turn) error {
	return func(t *turn) error {
		endpoints, followed, err := t.peerEvents()
		if err != nil {
			return err
		}
		err = t.startRouter(append(t.dynamoEnvironment(), settings...), t.python("dynamo"), "-m", "dynamo.select_service", "--port", adminPort, "--threads", "1")
		if err != nil {
			return err
		}
		if err := t.awaitAnswer(adminURL+"/health", "", 0); err != nil {
			return err
		}
		for i, url := range t.fleet.urls() {
			_, err := call(t.alive, http.MethodPost, adminURL+"/workers", marshal(object{
				"worker_id": i, "model_name": model, "endpoint": url, "kv_events_endpoints": object{"0": endpoints[i]},
				"block_size": t.fleet.blockSize, "total_kv_blocks": cacheTokens / t.fleet.blockSize,
				"data_parallel_start_rank": 0, "data_parallel_size": 1, "max_num_batched_tokens": 8192,
			}))
			if err != nil {
				return err
			}
		}
		return errors.Join(t.awaitAnswer(adminURL+"/ready", "", 0), t.await(followed))
	}
}

// dynamoKeptItsIndex fails if Dynamo dropped events that it could not place, which it only logs.
func dynamoKeptItsIndex(t *turn) error {
	log, err := os.ReadFile(t.logPath("router.log"))
	if dropped := strings.Count(string(log), "Failed to find parent block"); dropped > qualityRequests/10 {
		return fmt.Errorf("it dropped %d cache events", dropped)
	}
	return err
}
