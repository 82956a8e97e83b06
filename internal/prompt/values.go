package prompt

import (
	"unsafe"

	"github.com/kvrouter/kvrouter/internal/jinja"
)

// stringOf shares memory with b.
func stringOf(b []byte) string { return unsafe.String(unsafe.SliceData(b), len(b)) }

// A joiner adds to a text without copying it, if the text is its own last result. With +, many parts would take quadratic time.
type joiner struct{ last []byte }

func (j *joiner) join(text string, more ...string) string {
	if text != stringOf(j.last) {
		j.last = []byte(text)
	}
	for _, part := range more {
		j.last = append(j.last, part...)
	}
	return stringOf(j.last)
}

func asDict(v jinja.Value) *jinja.Dict {
	d, _ := v.(*jinja.Dict)
	return d
}

func asList(v jinja.Value) jinja.List {
	l, _ := v.(jinja.List)
	return l
}

func asString(v jinja.Value) string {
	s, _ := v.(string)
	return s
}

func kindOf(d *jinja.Dict) string { return asString(d.At("type")) }

// object builds a dict from keys and values in turn.
func object(pairs ...jinja.Value) *jinja.Dict {
	d := jinja.NewDict(len(pairs) / 2)
	for i := 0; i+1 < len(pairs); i += 2 {
		d.Set(asString(pairs[i]), pairs[i+1])
	}
	return d
}

// setPresent copies the members of from that are not null.
func setPresent(d, from *jinja.Dict, keys ...string) *jinja.Dict {
	for _, key := range keys {
		if v := from.At(key); v != nil {
			d.Set(key, v)
		}
	}
	return d
}
