package openai

import (
	"bytes"
	"cmp"
	"math"
	"strconv"
	"strings"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

// Extensions are what a request says in Dynamo's nvext object, but for its salt.
type Extensions struct {
	QueryOnly       bool
	Pin, PrefillPin Pin
	Priority        int // higher goes first
	// These are the extra_fields that the answer should have.
	WantsWorkerID, WantsTiming bool

	tokenData []byte // a list of ids that has yet to be compared with the prompt's
}

// A Pin is a client's choice of where a request goes. The zero value leaves it to the router.
type Pin struct {
	Worker string // an instance id in decimal, or an id
	Rank   *int
}

// ParseRank reads a data-parallel rank. It returns nil for the largest uint32, which is how Dynamo writes none.
func ParseRank(text string) (rank *int, ok bool) {
	n, err := strconv.ParseUint(text, 10, 32)
	if err != nil || n == math.MaxUint32 {
		return nil, err == nil
	}
	return new(int(n)), true
}

func (r *Request) readExtensions() error {
	extension := r.Field("nvext")
	if isNull(extension) {
		return nil
	}
	if extension[0] != '{' {
		return apierror.Invalid("nvext", "nvext must be an object")
	}
	for _, step := range []func([]byte) error{r.readAnnotations, r.readPins, r.readPriority, r.readExtraFields, r.readTokenData} {
		if err := step(extension); err != nil {
			return err
		}
	}
	return nil
}

// eachText visits a member of nvext that is a list of strings.
func eachText(extension []byte, name string, visit func(text string) error) error {
	raw := Member(extension, name)
	if isNull(raw) {
		return nil
	}
	valid := raw[0] == '['
	for start, end := range items(raw, 0) {
		text, isText := String(raw[start:end])
		if !isText {
			valid = valid && isNull(raw[start:end])
		} else if err := visit(text); err != nil {
			return err
		}
	}
	if !valid {
		return apierror.Invalid("nvext."+name, "nvext.%s must be a list of strings", name)
	}
	return nil
}

func (e *Extensions) readAnnotations(extension []byte) error {
	return eachText(extension, "annotations", func(annotation string) error {
		name, _, _ := strings.Cut(annotation, ":")
		e.QueryOnly = e.QueryOnly || name == "query_instance_id"
		return nil
	})
}

func (e *Extensions) readPins(extension []byte) (err error) {
	worker := func(name string) string {
		raw := Member(extension, name)
		if id, _ := String(raw); id != "" || isNull(raw) {
			return id
		}
		if _, notNumber := strconv.ParseUint(string(raw), 10, 64); notNumber != nil {
			err = apierror.Invalid("nvext."+name, "nvext.%s must be a worker's instance_id", name)
		}
		return string(raw)
	}
	rank := func(name string) *int {
		raw := Member(extension, name)
		number, ok := ParseRank(string(raw))
		if !ok && !isNull(raw) {
			err = apierror.Invalid("nvext."+name, "nvext.%s must be a rank: a whole number from 0", name)
		}
		return number
	}
	// decode_dp_rank is the name in a query's answer, which a client may send back whole.
	e.Pin = Pin{cmp.Or(worker("decode_worker_id"), worker("backend_instance_id")), cmp.Or(rank("dp_rank"), rank("decode_dp_rank"))}
	e.PrefillPin = Pin{worker("prefill_worker_id"), rank("prefill_dp_rank")}
	return err
}

func (e *Extensions) readPriority(extension []byte) error {
	raw := Member(Member(extension, "agent_hints"), "priority")
	if isNull(raw) {
		return nil
	}
	priority, err := strconv.ParseInt(string(raw), 10, 32)
	if err != nil {
		return apierror.Invalid("nvext.agent_hints.priority", "nvext.agent_hints.priority must be a whole number")
	}
	e.Priority = int(priority)
	return nil
}

// readExtraFields passes over what it cannot give. The answer then lacks that field.
func (r *Request) readExtraFields(extension []byte) error {
	if !r.Endpoint.IsCompletion() {
		return nil
	}
	return eachText(extension, "extra_fields", func(name string) error {
		r.WantsWorkerID = r.WantsWorkerID || name == "worker_id"
		r.WantsTiming = r.WantsTiming || name == "timing"
		return nil
	})
}

const tokenDataParam = "nvext.token_data"

// readTokenData makes the ids a completion's prompt. No other route of an engine takes ids, so there they wait for CheckTokenData.
func (r *Request) readTokenData(extension []byte) error {
	raw := Member(extension, "token_data")
	if isNull(raw) {
		return nil
	}
	ids, valid := 0, raw[0] == '['
	for start, end := range items(raw, 0) {
		_, isID := count(raw[start:end])
		ids, valid = ids+1, valid && isID
	}
	switch {
	case !valid:
		return apierror.Invalid(tokenDataParam, "%s must be a list of token ids", tokenDataParam)
	case ids == 0: // as in the answer to a query whose tokens are not known
		return nil
	case r.Endpoint != Completions:
		r.tokenData = raw
		return nil
	}
	var edits Edits
	edits.Set("prompt", raw)
	edits.Delete("nvext") // or the body would hold the ids twice
	r.Body, r.fields = bytes.Join(r.Splice(&edits), nil), nil
	return r.locateFields()
}

// CheckTokenData refuses a request whose token_data is not what the engine will make of its prompt anyway.
// exact returns that, or nil if it is not known.
func (e *Extensions) CheckTokenData(exact func() []uint32) error {
	if e.tokenData == nil {
		return nil
	}
	refuse := func(cause string) error {
		return apierror.Invalid(tokenDataParam, "on this route the engine tokenizes the prompt itself, and %s; leave %s out, or send it to %s",
			cause, tokenDataParam, Completions)
	}
	tokens := exact()
	if tokens == nil {
		return refuse("the router cannot tell whether that gives the same ids")
	}
	at, same := 0, true
	for start, end := range items(e.tokenData, 0) {
		id, _ := count(e.tokenData[start:end])
		at, same = at+1, same && at < len(tokens) && int(tokens[at]) == id
	}
	if !same || at != len(tokens) {
		return refuse("that gives other ids")
	}
	return nil
}
