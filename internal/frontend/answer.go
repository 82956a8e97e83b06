package frontend

import (
	"bytes"
	"io"
	"net/http"
	"strconv"

	"github.com/kvrouter/kvrouter/internal/call"
	"github.com/kvrouter/kvrouter/internal/intake"
)

// An answer up to this size is read whole before any of it is sent, so that it can still be retried.
const maxHeldAnswer = 32 << 20

func (x *exchange) relayAnswer(a *call.Attempt, response *http.Response) (final bool) {
	if x.endpoint.IsPassed() && response.StatusCode == http.StatusOK && response.ContentLength < 0 {
		return x.relayPieces(a, response)
	}
	buffer := takeBuffer()
	reply, whole, err := holdAnswer(response, *buffer, &x.extraShare)
	switch {
	case err != nil:
		return a.Close(err, nil)
	case !a.Answer(reply, whole):
		return false // the call keeps the reply, and with it the buffer
	}
	x.keepalive.stop()
	if whole || x.status != 0 {
		x.passOnLast(reply)
	} else {
		x.passOnInPieces(reply, response.Body, func(piece []byte) []byte {
			x.call.ReadUsage(piece)
			return a.MakePublic(piece)
		})
	}
	giveBack(buffer)
	return true
}

// relayPieces passes on a stream of unknown form, such as speech or lines of JSON, each piece as it comes.
func (x *exchange) relayPieces(a *call.Attempt, response *http.Response) (final bool) {
	buffer := takeBuffer()
	defer giveBack(buffer)
	for piece := (*buffer)[:cap(*buffer)]; ; {
		n, readErr := response.Body.Read(piece)
		public, err := a.FeedPiece(piece[:n], readErr)
		if err != nil {
			if final = a.Close(err, nil); x.status != 0 {
				x.abortAnswer()
			}
			return final
		}
		if x.status == 0 {
			x.commitWorker(response.StatusCode, response.Header)
		}
		if x.write(public) != nil || x.flush() != nil || readErr != nil {
			return true
		}
		a.Listen()
	}
}

// holdAnswer reads into body, and beyond its capacity as far as maxHeldAnswer and the byte budget allow.
// The work is done by then, so an answer that does not fit is never refused: its rest is left to be read.
func holdAnswer(response *http.Response, body []byte, share *intake.Share) (reply *call.Reply, whole bool, err error) {
	reply = &call.Reply{Status: response.StatusCode, Header: response.Header, Body: body}
	for taken := int64(0); !whole; {
		held := len(reply.Body)
		if held == cap(reply.Body) {
			size := min(max(2*int64(held), response.ContentLength+1), maxHeldAnswer) // the byte more is for reading the end
			if held >= maxHeldAnswer || share.Take(size-taken) != nil {
				break
			}
			reply.Body, taken = append(make([]byte, 0, size), reply.Body...), size
		}
		n, err := response.Body.Read(reply.Body[held:cap(reply.Body)])
		reply.Body, whole = reply.Body[:held+n], err == io.EOF
		if err != nil && !whole {
			return nil, false, err
		}
	}
	return reply, whole, nil
}

// passOn sends an answer that is whole.
func (x *exchange) passOn(reply *call.Reply) {
	x.writer.Header()["Content-Length"] = []string{strconv.Itoa(len(reply.Body))}
	x.commitWorker(reply.Status, reply.Header)
	_ = x.write(reply.Body) // nothing is left to do for a client that has gone
}

// passOnInPieces sends the start of an answer, and then its rest as it comes. If that breaks off, so does the client's connection.
func (x *exchange) passOnInPieces(reply *call.Reply, rest io.Reader, makePublic func([]byte) []byte) {
	x.commitWorker(reply.Status, reply.Header)
	for held := reply.Body; ; {
		cut := cutBetweenNames(held)
		if x.write(makePublic(held[:cut])) != nil || x.flush() != nil {
			return
		}
		held = held[:copy(held, held[cut:])]
		n, err := rest.Read(held[len(held):cap(held)])
		held = held[:len(held)+n]
		if err == io.EOF {
			_ = x.write(makePublic(held)) // nothing is left to do for a client that has gone
			return
		}
		if err != nil {
			x.abortAnswer()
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

// abortAnswer breaks the connection when a worker's answer does, so that a part cannot look like the whole. It does not return.
func (x *exchange) abortAnswer() {
	if x.client.Context().Err() == nil {
		x.code = "worker_failed"
	}
	panic(http.ErrAbortHandler)
}
