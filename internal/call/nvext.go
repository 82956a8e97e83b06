package call

import (
	"bytes"
	"cmp"
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
)

// pinHeaders name the headers that pin one leg of a request. The first that is set counts.
type pinHeaders struct{ worker, rank []string }

var (
	answerPinHeaders = pinHeaders{
		worker: []string{WorkerHeader, "X-Dynamo-Worker-Instance-Id", "X-Worker-Instance-Id"},
		rank:   []string{"X-Dynamo-Dp-Rank", "X-Dp-Rank"},
	}
	prefillPinHeaders = pinHeaders{
		worker: []string{PrefillWorkerHeader, "X-Dynamo-Prefill-Instance-Id", "X-Prefill-Instance-Id"},
		rank:   []string{"X-Dynamo-Prefill-Dp-Rank", "X-Prefill-Dp-Rank"},
	}
)

// read returns the pin of a body, with what the headers say in its place.
func (p *pinHeaders) read(header http.Header, inBody openai.Pin) (worker string, rank *int, err error) {
	_, worker = firstHeader(header, p.worker)
	name, text := firstHeader(header, p.rank)
	if text != "" {
		var ok bool
		if rank, ok = openai.ParseRank(text); !ok {
			return "", nil, apierror.Invalid("", "the header %s must be a rank: a whole number from 0", strings.ToLower(name))
		}
	}
	return cmp.Or(worker, inBody.Worker), cmp.Or(rank, inBody.Rank), nil
}

// firstHeader takes names in canonical form.
func firstHeader(header http.Header, names []string) (name, value string) {
	for _, name := range names {
		if values := header[name]; len(values) > 0 && values[0] != "" {
			return name, values[0]
		}
	}
	return "", ""
}

func readPins(into *router.Request, header http.Header, body *openai.Request) (err error) {
	if into.Pin, into.PinRank, err = answerPinHeaders.read(header, body.Pin); err != nil {
		return err
	}
	into.PrefillPin, into.PrefillPinRank, err = prefillPinHeaders.read(header, body.PrefillPin)
	return err
}

// WorkerIDs is a decision in the shape of Dynamo's nvext.worker_id.
func WorkerIDs(decision *router.Decision) map[string]any {
	prefill := decision.PromptLeg()
	return map[string]any{
		"prefill_worker_id": prefill.InstanceID, "decode_worker_id": decision.InstanceID,
		"prefill_dp_rank": prefill.Rank, "decode_dp_rank": decision.Rank,
	}
}

// addExtraFields returns a JSON object, or the start of one, with the nvext that the client asked for.
// The timing goes only into one that ends a choice.
func (a *Attempt) addExtraFields(object []byte, ends bool) []byte {
	body, fields := a.call.request.Body, map[string]any{}
	if body.WantsWorkerID {
		fields["worker_id"] = WorkerIDs(a.Decision())
	}
	if body.WantsTiming && ends {
		fields["timing"] = a.timing()
	}
	members, isObject := bytes.CutPrefix(bytes.TrimSpace(object[:min(len(object), 64)]), []byte("{"))
	if len(fields) == 0 || !isObject || !bytes.HasPrefix(bytes.TrimSpace(members), []byte(`"`)) {
		return object
	}
	encoded, _ := json.Marshal(fields) // it holds only numbers
	return slices.Concat([]byte(`{"nvext":`), encoded, []byte(","), object[bytes.IndexByte(object, '{')+1:])
}

func (a *Attempt) timing() map[string]any {
	record := &a.call.record
	elapsed := time.Since(record.Start)
	timing := map[string]any{"request_received_ms": record.Start.UnixMilli(), "total_time_ms": elapsed.Seconds() * 1000}
	if a.call.request.Body.Stream {
		timing["ttft_ms"] = cmp.Or(record.FirstToken, a.record.FirstToken, elapsed).Seconds() * 1000
	}
	return timing
}
