package sim

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim/core"
)

func chat(p *process, w *reply, r *request) error {
	j, err := chatJob(p, r, openai.Chat, r.fields)
	if err != nil {
		return err
	}
	return complete(w, j, true)
}

// chatJob prepares the job of a conversation, in any of the APIs.
func chatJob(p *process, r *request, endpoint openai.Endpoint, chat fields) (*job, error) {
	j, err := newJob(p, r)
	if err != nil {
		return nil, err
	}
	prompt, err := p.prompts.encodeChat(endpoint, chat)
	if err != nil {
		return nil, err
	}
	return j, j.addPrompt(prompt, false)
}

func completions(p *process, w *reply, r *request) error {
	j, err := completionsJob(p, r)
	if err != nil {
		return err
	}
	return complete(w, j, false)
}

func completionsJob(p *process, r *request) (*job, error) {
	j, err := newJob(p, r)
	if err != nil {
		return nil, err
	}
	prompts, err := p.prompts.encodeTexts(r.fields, "prompt")
	if err != nil {
		return nil, err
	}
	for _, tokens := range prompts {
		if err := j.addPrompt(core.Prompt{Tokens: tokens}, true); err != nil {
			return nil, err
		}
	}
	return j, nil
}

func complete(w *reply, j *job, chat bool) error {
	prefix, kind := "cmpl-", "text_completion"
	if chat {
		prefix, kind = "chatcmpl-", "chat.completion"
	}
	if chat && j.stream {
		kind += ".chunk"
	}
	head := fmt.Sprintf(`{"id":%q,"object":%q,"created":%d,"model":%s,"choices":[`, newID(prefix), kind, time.Now().Unix(), marshal(j.model))
	j.onToken = func(ch *choice, position int) { w.events = appendTextChunk(w.events, head, ch, position) }
	if chat {
		j.onToken = func(ch *choice, position int) { w.events = appendChatChunk(w.events, head, ch, position) }
	}
	if err := j.run(w); err != nil {
		return err
	}
	if !j.stream {
		return w.send(http.StatusOK, "application/json", wholeCompletion(j, head, chat))
	}
	if j.streamUsage {
		w.events = fmt.Appendf(w.events, "data: %s],\"usage\":%s}\n\n", head, usageJSON(j, chat))
	}
	w.events = append(w.events, "data: [DONE]\n\n"...)
	return w.writeEvents()
}

// Chunks are appended by hand, because routers are benchmarked against them.
// Generated text is letters and spaces, and needs no escaping.

func appendChunkStart(out []byte, head string, ch *choice) []byte {
	out = append(append(append(out, "data: "...), head...), `{"index":`...)
	return strconv.AppendInt(out, int64(ch.index), 10)
}

func appendChunkEnd(out []byte, ch *choice, position int) []byte {
	out = append(out, `,"logprobs":null,"finish_reason":`...)
	if position < len(ch.pieces)-1 {
		out = append(out, "null"...)
	} else {
		out = append(append(append(out, '"'), ch.job.finishReason()...), `","stop_reason":null`...)
	}
	out = append(append(out, `,"token_ids":`...), ch.job.ids(ch.outputTokens()[position:position+1])...)
	return append(out, "}],\"kv_transfer_params\":null}\n\n"...)
}

func appendChatChunk(out []byte, head string, ch *choice, position int) []byte {
	if position == 0 {
		out = fmt.Appendf(appendChunkStart(out, head, ch),
			`,"delta":{"role":"assistant","content":""},"logprobs":null,"finish_reason":null}],"prompt_token_ids":%s}`+"\n\n",
			ch.job.ids(ch.promptTokens()))
	}
	out = append(appendChunkStart(out, head, ch), `,"delta":{"content":"`...)
	return appendChunkEnd(append(append(out, ch.pieces[position]...), `"}`...), ch, position)
}

func appendTextChunk(out []byte, head string, ch *choice, position int) []byte {
	out = append(appendChunkStart(out, head, ch), `,"text":"`...)
	out = append(append(out, ch.pieces[position]...), '"')
	if position == 0 {
		out = append(append(out, `,"prompt_token_ids":`...), ch.job.ids(ch.promptTokens())...)
	}
	return appendChunkEnd(out, ch, position)
}

// ids returns tokens as JSON if the client asked for them, and else null.
func (j *job) ids(tokens []uint32) string {
	if !j.tokenIDs {
		return "null"
	}
	return string(marshal(tokens))
}

func (c *choice) text() string { return strings.Join(c.pieces, "") }

func wholeCompletion(j *job, head string, chat bool) []byte {
	body := []byte(head)
	for _, ch := range j.choices {
		if ch.index > 0 {
			body = append(body, ',')
		}
		if chat {
			body = fmt.Appendf(body, `{"index":%d,"message":{"role":"assistant","content":"%s","refusal":null}`, ch.index, ch.text())
		} else {
			body = fmt.Appendf(body, `{"index":%d,"text":"%s","prompt_token_ids":%s`, ch.index, ch.text(), j.ids(ch.promptTokens()))
		}
		body = fmt.Appendf(body, `,"logprobs":null,"finish_reason":%q,"stop_reason":null,"token_ids":%s}`, j.finishReason(), j.ids(ch.outputTokens()))
	}
	body = fmt.Appendf(body, `],"service_tier":null,"usage":%s`, usageJSON(j, chat))
	if chat {
		body = fmt.Appendf(body, `,"prompt_token_ids":%s`, j.ids(j.choices[0].promptTokens()))
	}
	return append(body, `,"kv_transfer_params":null}`...)
}

func usageJSON(j *job, chat bool) string {
	u, engine, details := j.usage(), j.process.config.Engine, "null"
	switch {
	case !u.hasCached, u.cached == 0 && engine == SGLang:
	case chat && engine == VLLM:
		details = fmt.Sprintf(`{"cached_tokens":%d,"created_cache_tokens":%d}`, u.cached, u.created)
	default:
		details = fmt.Sprintf(`{"cached_tokens":%d}`, u.cached)
	}
	return fmt.Sprintf(`{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d,"prompt_tokens_details":%s}`,
		u.prompt, u.prompt+u.output, u.output, details)
}
