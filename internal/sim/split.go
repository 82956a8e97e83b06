package sim

import (
	"cmp"
	"encoding/base64"
	"errors"
	"net"
	"net/http"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json"

	"github.com/kvrouter/kvrouter/internal/worker"
)

var errTransfer error = refuse(http.StatusInternalServerError, "The KV cache could not be transferred.")

// A leg is a request's part in a split, in any engine's protocol. The zero value is a whole request.
type leg struct {
	prefills, decodes bool
	peer              string // the prefill worker's host and port
	id                string
	cached            int // the prefill worker's hit, where the request carries it
}

func (p *process) hasConnector() bool { return p.config.Role != worker.Both && !p.Faults().NoConnector }

// withLeg reads a request's leg before it is handled.
func withLeg(handle handler) handler {
	return func(p *process, w *reply, r *request) (err error) {
		switch {
		case !p.hasConnector():
		case p.config.Engine == SGLang:
			err = r.leg.readRoom(r, p.config.Role)
		case p.config.Engine == TRTLLM:
			err = r.leg.readContext(r)
		default:
			err = r.leg.readNIXL(r)
		}
		if err == nil {
			err = handle(p, w, r)
		}
		if err != nil {
			r.leg.abort(p, r, err)
		}
		return err
	}
}

func (l *leg) readNIXL(r *request) error {
	var params fields
	var host string
	var port int
	err := cmp.Or(r.fields.read("kv_transfer_params", &params), params.read("do_remote_decode", &l.prefills, "do_remote_prefill", &l.decodes,
		"remote_host", &host, "remote_port", &port, "remote_request_id", &l.id, "remote_prefill_cached_tokens", &l.cached))
	l.peer = net.JoinHostPort(host, strconv.Itoa(port))
	if l.prefills {
		l.id = newID("cmpl-")
	}
	return err
}

func (l *leg) readRoom(r *request, role worker.Role) error {
	if !r.fields.has("bootstrap_room") || r.URL.Path == "/v1/messages" {
		return invalid("", "Invalid request: Disaggregated request received without bootstrap room id.")
	}
	l.prefills, l.decodes, l.id = role == worker.Prefill, role == worker.Decode, string(r.fields["bootstrap_room"])
	l.peer = net.JoinHostPort(r.fields.text("bootstrap_host"), string(r.fields["bootstrap_port"]))
	return nil
}

func (l *leg) readContext(r *request) error {
	var params, usage, details fields
	err := cmp.Or(r.fields.read("disaggregated_params", &params), params.read("ctx_usage", &usage),
		usage.read("prompt_tokens_details", &details), details.read("cached_tokens", &l.cached))
	kind := params.text("request_type")
	peer, _ := base64.StdEncoding.DecodeString(params.text("encoded_opaque_state"))
	l.prefills, l.decodes, l.id, l.peer = kind == "context_only", kind == "generation_only", string(params["disagg_request_id"]), string(peer)
	return err
}

// begin does what comes before a job is computed.
func (l *leg) begin(j *job) error {
	p, r := j.process, j.request
	switch {
	case l.decodes:
		return l.receive(j)
	case !l.prefills:
		return nil
	case p.config.Engine == VLLM && r.fields.has("min_tokens") && j.maxTokens == 1:
		return invalid("min_tokens", "min_tokens must be less than or equal to max_tokens=1.")
	case p.config.Engine == VLLM:
		return nil
	}
	if ch := j.choices[0]; len(ch.pieces) > 1 {
		j.maxTokens, ch.pieces, ch.request.OutputTokens = 1, ch.pieces[:1], 1
		ch.request.Tokens = ch.request.Tokens[:ch.request.Length+1]
	}
	if p.config.Engine == TRTLLM {
		return nil
	}
	if room, _ := strconv.ParseUint(l.id, 10, 64); room%uint64(len(p.ranks)) != uint64(j.rank.index) {
		return errTransfer
	}
	return p.connector.awaitDecodeLeg(r.Context(), l.id)
}

func (l *leg) receive(j *job) error {
	p, r, ch := j.process, j.request, j.choices[0]
	got, err := fetchKV(r.Context(), l.peer, transferOrder{ID: l.id, Wait: p.config.Engine == SGLang})
	if err != nil || p.Faults().FailTransfers {
		return cmp.Or(r.Context().Err(), errTransfer)
	}
	l.decodes = false // nothing is left to free
	p.record.transfers.Add(1)
	// No engine checks this: it would answer from the wrong KV.
	if got.Digest != digestOf(ch) {
		p.record.wrongTransfers.Add(1)
	}
	if p.config.Engine == SGLang {
		l.cached = got.Cached
	}
	ch.request.Received, j.wasHandedOver = ch.request.Length, true
	ch.cached.Store(int64(l.cached))
	return nil
}

// finish holds a prefill leg's KV for its decode leg, and returns what makes the reply say where, or nil.
func (l *leg) finish(j *job) (amend func(body []byte) []byte) {
	p, ch := j.process, j.choices[0]
	if !l.prefills || (p.config.Engine == TRTLLM && j.finishReason() != "length") {
		return nil
	}
	cached := int(ch.cached.Load())
	p.connector.hold(l.id, heldKV{Digest: digestOf(ch), Cached: cached})
	host, port, _ := net.SplitHostPort(p.config.Listen)
	return func(body []byte) []byte {
		var answer fields
		_ = json.Unmarshal(body, &answer) // it was made here
		switch p.config.Engine {
		case VLLM:
			number, _ := strconv.Atoi(port)
			answer["kv_transfer_params"] = marshal(object{
				"do_remote_prefill": true, "do_remote_decode": false, "remote_block_ids": [][]int{{1}}, "remote_engine_id": p.config.Listen,
				"remote_request_id": l.id, "remote_host": host, "remote_port": number, "tp_size": 1, "remote_prefill_cached_tokens": cached,
			})
		case TRTLLM:
			var choices []fields
			_ = answer.read("choices", &choices)
			id, _ := strconv.ParseUint(l.id, 10, 64)
			choices[0]["disaggregated_params"] = marshal(object{
				"request_type": "context_only", "first_gen_tokens": ch.outputTokens(), "ctx_request_id": id, "disagg_request_id": id,
				"encoded_opaque_state": base64.StdEncoding.EncodeToString([]byte(p.config.Listen)), "ctx_usage": nil,
			})
			answer["choices"], answer["prompt_token_ids"] = marshal(choices), marshal(ch.promptTokens())
		}
		return marshal(answer)
	}
}

// abort follows a request that has failed. vLLM then frees the KV that it would have read, unless the Messages API has refused it.
func (l *leg) abort(p *process, r *request, err error) {
	_, refused := errors.AsType[*refusal](err)
	if l.decodes && p.config.Engine == VLLM && (!refused || !strings.HasPrefix(r.URL.Path, "/v1/messages")) {
		_, _ = fetchKV(p.alive, l.peer, transferOrder{ID: l.id}) // else its lease runs out
	}
}
