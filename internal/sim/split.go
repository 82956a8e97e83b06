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
)

var errTransfer error = refuse(http.StatusInternalServerError, "The KV cache could not be transferred.")

// A leg is a request's part in a split, in any engine's protocol. The zero value is a whole request.
type leg struct {
	call              *call
	prefills, decodes bool
	peer              string // the prefill worker's host and port
	id                string
	cached            int                       // the prefill worker's hit, where the request carries it
	amend             func(reply []byte) []byte // nil unless the reply hands KV over
}

func (p *process) hasConnector() bool { return p.config.Role != "" && !p.Faults().NoConnector }

// serve reads the request's leg, and handles the request.
func (l *leg) serve(c *call, handle handler) (err error) {
	l.call = c
	switch {
	case !c.hasConnector():
	case c.config.Engine == SGLang:
		err = l.readRoom()
	case c.config.Engine == TRTLLM:
		err = l.readContext()
	default:
		err = l.readNIXL()
	}
	if err == nil {
		err = handle(c)
	}
	if err != nil {
		l.abort(err)
	}
	return err
}

func (l *leg) readNIXL() error {
	var params fields
	var host string
	var port int
	err := cmp.Or(l.call.fields.read("kv_transfer_params", &params), params.read("do_remote_decode", &l.prefills, "do_remote_prefill", &l.decodes,
		"remote_host", &host, "remote_port", &port, "remote_request_id", &l.id, "remote_prefill_cached_tokens", &l.cached))
	l.peer = net.JoinHostPort(host, strconv.Itoa(port))
	if l.prefills {
		l.id = newID("cmpl-")
	}
	return err
}

func (l *leg) readRoom() error {
	c := l.call
	if !c.fields.has("bootstrap_room") || c.r.URL.Path == "/v1/messages" {
		return invalid("", "Invalid request: Disaggregated request received without bootstrap room id.")
	}
	l.prefills, l.decodes, l.id = c.config.Role == Prefill, c.config.Role == Decode, string(c.fields["bootstrap_room"])
	l.peer = net.JoinHostPort(c.fields.text("bootstrap_host"), string(c.fields["bootstrap_port"]))
	return nil
}

func (l *leg) readContext() error {
	var params, usage, details fields
	err := cmp.Or(l.call.fields.read("disaggregated_params", &params), params.read("ctx_usage", &usage),
		usage.read("prompt_tokens_details", &details), details.read("cached_tokens", &l.cached))
	kind := params.text("request_type")
	peer, _ := base64.StdEncoding.DecodeString(params.text("encoded_opaque_state"))
	l.prefills, l.decodes, l.id, l.peer = kind == "context_only", kind == "generation_only", string(params["disagg_request_id"]), string(peer)
	return err
}

// begin does what comes before a job is computed.
func (l *leg) begin(j *job) error {
	c := l.call
	switch {
	case l.decodes:
		return l.receive(j)
	case !l.prefills:
		return nil
	case c.config.Engine == VLLM && c.fields.has("min_tokens") && j.maxTokens == 1:
		return invalid("min_tokens", "min_tokens must be less than or equal to max_tokens=1.")
	case c.config.Engine == VLLM:
		return nil
	}
	if ch := j.choices[0]; len(ch.pieces) > 1 {
		j.maxTokens, ch.pieces, ch.request.OutputTokens = 1, ch.pieces[:1], 1
		ch.request.Tokens = ch.request.Tokens[:ch.request.Length+1]
	}
	if c.config.Engine == TRTLLM {
		return nil
	}
	if room, _ := strconv.ParseUint(l.id, 10, 64); room%uint64(len(c.ranks)) != uint64(j.rank.index) {
		return errTransfer
	}
	return c.connector.awaitDecodeLeg(c.r.Context(), l.id)
}

func (l *leg) receive(j *job) error {
	c, ch := l.call, j.choices[0]
	got, err := c.connector.fetch(c.r.Context(), l.peer, transferOrder{ID: l.id, Wait: c.config.Engine == SGLang})
	if err != nil || c.Faults().FailTransfers {
		return cmp.Or(c.r.Context().Err(), errTransfer)
	}
	l.decodes = false // nothing is left to free
	c.record.transfers.Add(1)
	// No engine checks this: it would answer from the wrong KV.
	if got.Digest != digestOf(ch) {
		c.record.wrongTransfers.Add(1)
	}
	if c.config.Engine == SGLang {
		l.cached = got.Cached
	}
	ch.request.Received, j.wasHandedOver = ch.request.Length, true
	ch.cached.Store(int64(l.cached))
	return nil
}

// finish holds a prefill leg's KV for its decode leg, and has the reply say where.
func (l *leg) finish(j *job) {
	c, ch := l.call, j.choices[0]
	if !l.prefills || (c.config.Engine == TRTLLM && j.finishReason() != "length") {
		return
	}
	cached := int(ch.cached.Load())
	c.connector.hold(l.id, heldKV{Digest: digestOf(ch), Cached: cached})
	host, port, _ := net.SplitHostPort(c.config.Listen)
	l.amend = func(body []byte) []byte {
		var reply fields
		_ = json.Unmarshal(body, &reply) // it was made here
		switch c.config.Engine {
		case VLLM:
			number, _ := strconv.Atoi(port)
			reply["kv_transfer_params"] = marshal(object{
				"do_remote_prefill": true, "do_remote_decode": false, "remote_block_ids": [][]int{{1}}, "remote_engine_id": c.config.Listen,
				"remote_request_id": l.id, "remote_host": host, "remote_port": number, "tp_size": 1, "remote_prefill_cached_tokens": cached,
			})
		case TRTLLM:
			var choices []fields
			_ = reply.read("choices", &choices)
			id, _ := strconv.ParseUint(l.id, 10, 64)
			choices[0]["disaggregated_params"] = marshal(object{
				"request_type": "context_only", "first_gen_tokens": ch.outputTokens(), "ctx_request_id": id, "disagg_request_id": id,
				"encoded_opaque_state": base64.StdEncoding.EncodeToString([]byte(c.config.Listen)), "ctx_usage": nil,
			})
			reply["choices"], reply["prompt_token_ids"] = marshal(choices), marshal(ch.promptTokens())
		}
		return marshal(reply)
	}
}

// abort follows a request that has failed. vLLM then frees the KV that it would have read, unless the Messages API has refused it.
func (l *leg) abort(err error) {
	c := l.call
	_, refused := errors.AsType[*refusal](err)
	if l.decodes && c.config.Engine == VLLM && (!refused || !strings.HasPrefix(c.r.URL.Path, "/v1/messages")) {
		_, _ = c.connector.fetch(c.alive, l.peer, transferOrder{ID: l.id}) // else its lease runs out
	}
}
