package frontend

import (
	"bytes"
	"io"
	"net/http"
	"strconv"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
)

// An answer up to this size is read whole before any of it is sent, so that it can still be retried.
const maxHeldAnswer = 32 << 20

type answer struct {
	status int
	header http.Header
	body   []byte
}

func (a *attempt) relayAnswer(response *http.Response) *failure {
	buffer := takeBuffer()
	held := bytes.NewBuffer(*buffer)
	if _, err := held.ReadFrom(io.LimitReader(response.Body, maxHeldAnswer)); err != nil {
		return a.broke(err)
	}
	v, whole := a.reservation, held.Len() < maxHeldAnswer
	reply := &answer{status: response.StatusCode, header: response.Header, body: held.Bytes()}
	verdict := router.JudgeStatus(reply.status)
	if verdict == router.Served {
		a.record.Usage.Read(reply.body)
		if a.record.Endpoint == openai.Responses {
			a.noteResponse(reply.body)
		}
	}
	// Finishing first means that the client's next request already sees this one's outcome.
	v.Finish(verdict, a.record.Usage)
	switch {
	case verdict == router.Failed || verdict == router.Overloaded:
		return &failure{answer: reply, retry: true, elsewhere: true}
	case reply.status == http.StatusNotFound && v.Target.Adapter.Digest != "":
		return &failure{answer: reply, retry: true} // the engine has restarted, and lost the adapter
	}
	if a.engineName != nil {
		reply.body = openai.AppendRenamed(make([]byte, 0, len(reply.body)+len(a.publicName)), reply.body, a.engineName, a.publicName)
	}
	if a.passOn(reply, whole); !whole {
		a.copyRest(response.Body)
	}
	*buffer = held.Bytes()
	giveBack(buffer)
	return nil
}

func (x *exchange) passOn(reply *answer, whole bool) {
	if whole {
		x.writer.Header()["Content-Length"] = []string{strconv.Itoa(len(reply.body))}
	}
	x.commitWorker(reply.status, reply.header)
	_ = x.write(reply.body) // nothing is left to do for a client that has gone
}

// copyRest relays a body as it comes. If it breaks off, so does the client's connection.
func (x *exchange) copyRest(body io.Reader) {
	buffer := takeBuffer()
	defer giveBack(buffer)
	for piece := (*buffer)[:cap(*buffer)]; ; {
		n, err := body.Read(piece)
		if x.write(piece[:n]) != nil || x.flush() != nil || err == io.EOF {
			return
		}
		if err != nil {
			panic(http.ErrAbortHandler)
		}
	}
}
