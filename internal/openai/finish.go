package openai

import "bytes"

var (
	idKey   = []byte(`"id"`)
	stopKey = []byte(`"stop_reason"`)
)

// finishReasons is a closed list, because a tool's arguments may have a member of the same name.
var finishReasons = []string{
	"stop", "length", "tool_calls", "function_call", "content_filter", "abort", "error", "repetition",
	"end_turn", "max_tokens", "stop_sequence", "tool_use", "pause_turn", "refusal",
}

// AppendFinishReasons appends why each choice ended, from an answer or from some of its events. It keeps the first 128.
func AppendFinishReasons(reasons []string, endpoint Endpoint, text []byte) []string {
	key := finishKey
	if endpoint == Messages {
		key = stopKey
	}
	for at := valueAfter(text, key, 0); at >= 0 && len(reasons) < 128; at = valueAfter(text, key, at) {
		given := plainString(text[at:])
		for _, reason := range finishReasons {
			if string(given) == reason {
				reasons = append(reasons, reason)
			}
		}
	}
	return reasons
}

// FirstID returns the first id in an answer or in its first events, which is the answer's own, or else "".
func FirstID(text []byte) string {
	if at := valueAfter(text, idKey, 0); at >= 0 {
		return string(plainString(text[at:]))
	}
	return ""
}

// plainString returns the string with which a JSON text starts, up to any quote in it, or nil.
func plainString(text []byte) []byte {
	rest, isString := bytes.CutPrefix(text, []byte(`"`))
	if !isString {
		return nil
	}
	value, _, _ := bytes.Cut(rest, []byte(`"`))
	return value
}
