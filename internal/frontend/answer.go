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
	}
	// Finishing first means that the client's next request already sees this one's outcome.
	v.Finish(verdict, a.record.Usage)
	makePublic := func(text []byte) []byte {
		if a.engineName != nil {
			text = openai.AppendRenamed(make([]byte, 0, len(text)+len(a.publicName)), text, a.engineName, a.publicName)
		}
		if verdict != router.Served {
			text = a.appendWithoutEngineNames(nil, text)
		}
		return text
	}
	if !reply.whole {
		a.passOnInPieces(reply, response.Body, makePublic)
		giveBack(buffer)
		return nil
	}
	switch reply.body = makePublic(reply.body); {
	case verdict == router.Failed || verdict == router.Overloaded:
		return &failure{answer: reply, retry: true, elsewhere: true}
	case reply.status == http.StatusNotFound && v.Target.Adapter.Digest != "":
		return &failure{answer: reply, retry: true} // the engine has restarted, and lost the adapter
	}
	a.passOn(reply)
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
			if fits := held < maxHeldAnswer && x.extraShare.Take(size-taken) == nil; !fits {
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

// passOn sends an answer that is whole.
func (x *exchange) passOn(reply *answer) {
	x.writer.Header()["Content-Length"] = []string{strconv.Itoa(len(reply.body))}
	x.commitWorker(reply.status, reply.header)
	_ = x.write(reply.body) // nothing is left to do for a client that has gone
}

// passOnInPieces sends the start of an answer, and then its rest as it comes. If that breaks off, so does the client's connection.
func (x *exchange) passOnInPieces(reply *answer, rest io.Reader, makePublic func([]byte) []byte) {
	x.commitWorker(reply.status, reply.header)
	for held := reply.body; ; {
		cut := cutBetweenNames(held)
		if x.write(makePublic(held[:cut])) != nil || x.flush() != nil {
			return
		}
		held = held[:copy(held, held[cut:])]
		n, err := rest.Read(held[len(held):cap(held)])
		if held = held[:len(held)+n]; err == io.EOF {
			_ = x.write(makePublic(held)) // nothing is left to do for a client that has gone
			return
		}
		if err != nil {
			panic(http.ErrAbortHandler)
		}
	}
}

// cutBetweenNames returns an offset near the end of text that splits neither a JSON member
// which names a model, nor a word.
func cutBetweenNames(text []byte) int {
	near := max(0, len(text)-bufferBytes/4)
	for _, separator := range []byte(", ") {
		if at := bytes.LastIndexByte(text[near:], separator); at >= 0 {
			return near + at
		}
	}
	return len(text)
}
