package openai

import (
	"bytes"
	"fmt"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

// ErrorBody returns an error in the shape of the endpoint's own API.
func ErrorBody(e *apierror.Error, endpoint Endpoint) []byte {
	if endpoint.IsAnthropic() {
		return fmt.Appendf(nil, `{"type":"error","error":{"type":"%s","message":%s}}`, anthropicType(e), Quote(e.Message))
	}
	return fmt.Appendf(nil, `{"error":%s}`, errorObject(e))
}

// NextSequence returns the sequence_number that follows some whole events of the Responses API, if they have any.
func NextSequence(events []byte) (next int, ok bool) {
	last := events[bytes.LastIndex(events, []byte("\ndata:"))+1:]
	start, end := EventData(last)
	number, ok := count(Member(last[start:end], "sequence_number"))
	return number + 1, ok
}

// ErrorEvent returns an error as the last event of the endpoint's stream. Only the Responses API numbers its events.
func ErrorEvent(e *apierror.Error, endpoint Endpoint, sequence int) []byte {
	switch {
	case endpoint.IsAnthropic():
		return fmt.Appendf(nil, "event: error\ndata: %s\n\n", ErrorBody(e, endpoint))
	case endpoint == Responses:
		// The flat fields are the API's; the SDKs raise only on the nested object.
		const data = `{"type":"error","sequence_number":%d,"code":%s,"message":%s,"param":%s,"error":%s}`
		return fmt.Appendf(nil, "event: error\ndata: "+data+"\n\n", sequence, quoteOrNull(e.Code), Quote(e.Message), quoteOrNull(e.Param), errorObject(e))
	}
	return fmt.Appendf(nil, "data: %s\n\n", ErrorBody(e, endpoint))
}

func errorObject(e *apierror.Error) []byte {
	kind := "invalid_request_error"
	switch {
	case e.Kind.IsServerSide():
		kind = "server_error"
	case e.Kind == apierror.TooBusy:
		kind = "rate_limit_error"
	}
	return fmt.Appendf(nil, `{"message":%s,"type":"%s","param":%s,"code":%s}`,
		Quote(e.Message), kind, quoteOrNull(e.Param), quoteOrNull(e.Code))
}

func anthropicType(e *apierror.Error) string {
	switch e.Kind {
	case apierror.Unauthenticated:
		return "authentication_error"
	case apierror.Forbidden:
		return "permission_error"
	case apierror.NotFound:
		return "not_found_error"
	case apierror.TooLarge:
		return "request_too_large"
	case apierror.TooBusy:
		return "rate_limit_error"
	}
	if e.Kind.IsServerSide() {
		return "api_error"
	}
	return "invalid_request_error"
}

func quoteOrNull(text string) []byte {
	if text == "" {
		return []byte("null")
	}
	return Quote(text)
}
