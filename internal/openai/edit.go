package openai

import (
	"bytes"
	"slices"
)

// Edits are changes to a request's top-level members. The zero value changes nothing.
type Edits struct{ edits []edit }

type edit struct {
	name  string
	value []byte // nil deletes
}

// Set gives a member a raw JSON value: in place if it exists, else at the end.
func (e *Edits) Set(name string, value []byte) {
	if i := e.find([]byte(name)); i >= 0 {
		e.edits[i].value = value
		return
	}
	e.edits = append(e.edits, edit{name, value})
}

// SetMember makes a member an object with that key. The keys that earlier edits have put in it stay.
func (e *Edits) SetMember(name, key string, value []byte) {
	object := []byte("{}")
	if i := e.find([]byte(name)); i >= 0 && e.edits[i].value != nil {
		object = e.edits[i].value
	}
	e.Set(name, EditObject(object, &Edits{[]edit{{key, value}}}))
}

// Merge is SetMember for each member of a raw JSON object.
func (e *Edits) Merge(name string, object []byte) {
	for m := range members(object) {
		e.SetMember(name, string(m.name(object)), object[m.value:m.end])
	}
}

// Clone returns edits that change apart from these.
func (e *Edits) Clone() Edits { return Edits{slices.Clone(e.edits)} }

// SetString gives a member a string value.
func (e *Edits) SetString(name, value string) { e.Set(name, Quote(value)) }

// Delete removes a member if it exists.
func (e *Edits) Delete(name string) { e.Set(name, nil) }

func (e *Edits) find(name []byte) int {
	return slices.IndexFunc(e.edits, func(ed edit) bool { return ed.name == string(name) })
}

// RequestUsage makes a stream end with usage, and keeps the client's other stream options.
// It reports false, and changes nothing, if stream_options is for the engine to refuse.
func (e *Edits) RequestUsage(r *Request) bool {
	options := Request{Body: r.Field("stream_options")}
	if isNull(options.Body) {
		e.Set("stream_options", []byte(`{"include_usage":true}`))
		return true
	}
	if options.locateFields() != nil {
		return false
	}
	var inner Edits
	inner.Set("include_usage", []byte("true"))
	// This option has no effect until usage is on, and must not gain one.
	inner.Delete("continuous_usage_stats")
	e.Set("stream_options", bytes.Join(options.Splice(&inner), nil))
	return true
}

// Splice returns the edited body in pieces, most of them slices of r.Body. Every
// byte that no edit touches is kept.
func (r *Request) Splice(e *Edits) [][]byte {
	closing := bytes.LastIndexByte(r.Body, '}')
	out := splicer{body: r.Body}
	kept := 0
	for i, f := range r.fields {
		at := e.find(f.name)
		switch {
		case at < 0:
			kept++
		case e.edits[at].value != nil:
			kept++
			if value := e.edits[at].value; !bytes.Equal(value, r.Body[f.value:f.end]) {
				out.replace(f.value, f.end, value)
			}
		case kept > 0: // take the comma before it
			out.replace(r.fields[i-1].end, f.end, nil)
		case i+1 < len(r.fields): // take the comma after it
			out.replace(f.key, r.fields[i+1].key, nil)
		default:
			out.replace(f.key, f.end, nil)
		}
	}
	var added []byte
	for _, ed := range e.edits {
		if ed.value == nil || r.Field(ed.name) != nil {
			continue
		}
		if kept++; kept > 1 {
			added = append(added, ',')
		}
		added = append(append(append(added, Quote(ed.name)...), ':'), ed.value...)
	}
	if added != nil {
		out.replace(closing, closing, added)
	}
	return append(out.pieces, r.Body[out.copied:])
}

type splicer struct {
	body   []byte
	copied int
	pieces [][]byte
}

func (s *splicer) replace(from, to int, with []byte) {
	if from > s.copied {
		s.pieces = append(s.pieces, s.body[s.copied:from])
	}
	if len(with) > 0 {
		s.pieces = append(s.pieces, with)
	}
	s.copied = to
}
