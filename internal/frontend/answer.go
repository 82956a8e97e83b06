package frontend

import (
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
	whole  bool // or else body is only its start
}

func (a *attempt) relayAnswer(response *http.Response) *failure {
	buffer := takeBuffer()
	reply, err := a.holdAnswer(response, *buffer)
	if err != nil {
		return a.broke(err)
	}
	v, verdict := a.reservation, router.JudgeStatus(reply.status)
	if verdict == router.Served {
		a.record.Usage.Read(reply.body)
		if a.record.Endpoint == openai.Responses {
			a.noteResponse(reply.body)
		}
	} else {
		reply.body = a.appendWithoutEngineNames(nil, reply.body)
	}
	// Finishing first means that the client's next request already sees this one's outcome.
	v.Finish(verdict, a.record.Usage)
	switch {
	case !reply.whole:
	case verdict == router.Failed || verdict == router.Overloaded:
		return &failure{answer: reply, retry: true, elsewhere: true}
	case reply.status == http.StatusNotFound && v.Target.Adapter.Digest != "":
		return &failure{answer: reply, retry: true} // the engine has restarted, and lost the adapter
	}
	if a.engineName != nil {
		reply.body = openai.AppendRenamed(make([]byte, 0, len(reply.body)+len(a.publicName)), reply.body, a.engineName, a.publicName)
	}
	if a.passOn(reply); !reply.whole {
		a.copyRest(response.Body)
	}
	giveBack(buffer)
	return nil
}

// holdAnswer reads into body, and beyond its capacity as far as maxHeldAnswer and the byte budget allow.
// The work is done by then, so an answer that does not fit is never refused: its rest is left to be read.
func (x *exchange) holdAnswer(response *http.Response, body []byte) (*answer, error) {
	reply := &answer{status: response.StatusCode, header: response.Header, body: body}
	for taken := int64(0); !reply.whole; {
		held := len(reply.body)
		if held == cap(reply.body) {
			size := min(max(2*int64(held), response.ContentLength+1), maxHeldAnswer) // the byte more is for reading the end
			if fits := held < maxHeldAnswer && x.share.Take(size-taken) == nil; !fits {
				break
			}
			reply.body, taken = append(make([]byte, 0, size), reply.body...), size
		}
		n, err := response.Body.Read(reply.body[held:cap(reply.body)])
		if reply.body, reply.whole = reply.body[:held+n], err == io.EOF; err != nil && !reply.whole {
			return nil, err
		}
	}
	return reply, nil
}

func (x *exchange) passOn(reply *answer) {
	if reply.whole {
		x.writer.Header()["Content-Length"] = []string{strconv.Itoa(len(reply.body))}
	}
	x.commitWorker(reply.status, reply.header)
	_ = x.write(reply.body) // nothing is left to do for a client that has gone
}

// copyRest relays a body as it comes. If it breaks off, so does the client's connection.
func (x *exchange) copyRest(body io.Reader) {
	buffer := takeBuffer()
	defer giveBack(buffer)
	for piece := (*buffer)[:cap(*buffer)]; x.flush() == nil; {
		n, err := body.Read(piece)
		if x.write(piece[:n]) != nil || err == io.EOF {
			return
		}
		if err != nil {
			panic(http.ErrAbortHandler)
		}
	}
}
