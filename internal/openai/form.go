package openai

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"net/textproto"
	"regexp"
	"unicode/utf8"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

const (
	formType = "multipart/form-data"
	// These two are the limits of the engines' web framework.
	maxFormParts     = 1000
	maxFormTextBytes = 1 << 20
)

// fieldName matches what needs no escaping, on which parsers differ.
var fieldName = regexp.MustCompile(`^[\w.\[\]-]+$`)

// A form is what a multipart body has beside its text fields. Those are the members of the request's Body.
type form struct {
	boundary string // our own
	files    []formFile
}

type formFile struct {
	header  textproto.MIMEHeader
	content []byte
}

// ParseBody is Parse for a client's body, which may be a form where the endpoint allows one.
func ParseBody(endpoint Endpoint, contentType string, body []byte) (*Request, error) {
	if !endpoint.IsOpaque() {
		return Parse(endpoint, body)
	}
	kind, parameters, _ := mime.ParseMediaType(contentType) // a malformed type has no boundary
	switch {
	case kind != formType && endpoint.IsPassed():
		return Parse(endpoint, body)
	case kind != formType || parameters["boundary"] == "":
		return nil, apierror.Invalid("", "%s takes a form: Content-Type must be %s with a boundary, as curl -F sends it", endpoint, formType)
	}
	f := &form{boundary: multipart.NewWriter(nil).Boundary()}
	text, err := f.read(body, parameters["boundary"])
	if err != nil {
		return nil, apierror.Invalid("", "the request body is not a valid form: %.200v", err)
	}
	r, err := Parse(endpoint, text)
	if err != nil {
		return nil, err
	}
	if r.Salt != "" && !endpoint.NeedsSalt() {
		return nil, apierror.Invalid("cache_salt", "no engine takes a cache salt on %s; leave cache_salt out", endpoint)
	}
	r.form = f
	return r, nil
}

// ParseGet returns a view of a request that has no body.
func ParseGet(endpoint Endpoint, model string) (*Request, error) {
	r, err := Parse(endpoint, append(append([]byte(`{"model":`), Quote(model)...), '}'))
	if err == nil {
		r.isGet = true
	}
	return r, err
}

// read keeps the files, and returns the text fields as a JSON object. Neither refers to body.
func (f *form) read(body []byte, boundary string) ([]byte, error) {
	parts := multipart.NewReader(bytes.NewReader(body), boundary)
	contents := bytes.NewBuffer(make([]byte, 0, len(body)+bytes.MinRead)) // so it never moves
	text, textBytes := []byte("{"), 0
	for range maxFormParts + 1 {
		part, err := parts.NextRawPart()
		if err == io.EOF { //nolint:errorlint // a form that is cut short gives an error that wraps it
			return append(bytes.TrimSuffix(text, []byte(",")), '}'), nil
		}
		start := contents.Len()
		if err == nil {
			_, err = contents.ReadFrom(part)
		}
		if err != nil {
			return nil, errors.New("it ends too early, or its parts do not match the boundary in Content-Type")
		}
		name, content := part.FormName(), contents.Bytes()[start:]
		_, disposition, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition")) // a malformed one has no name
		filename, isFile := disposition["filename"]
		textBytes += len(name) + len(filename)
		if !isFile {
			textBytes += len(content)
		}
		switch {
		case !fieldName.MatchString(name):
			return nil, errors.New("each part needs a name of letters, digits and _-.[]")
		case textBytes > maxFormTextBytes:
			return nil, errors.New("its text fields are larger than 1 MiB; send a file with a filename")
		case isFile:
			f.files = append(f.files, formFile{content: content, header: textproto.MIMEHeader{
				"Content-Disposition": {multipart.FileContentDisposition(name, filename)},
				"Content-Type":        {cmp.Or(part.Header.Get("Content-Type"), "application/octet-stream")},
			}})
		case name == "vllm_xargs" && len(content) > 0 && formValue(name, content)[0] == '"': // the engine might still read it
			return nil, errors.New("vllm_xargs must be a JSON object of at most 1,024 members")
		case !utf8.Valid(content):
			return nil, errors.New("a text field is not UTF-8; send a file with a filename")
		default:
			text = append(append(append(append(text, Quote(name)...), ':'), formValue(name, content)...), ',')
		}
	}
	return nil, errors.New("it has more than 1,000 parts")
}

// formValue returns a text field as JSON. Two fields are JSON already, and what is in them must be seen.
func formValue(name string, content []byte) []byte {
	if name == "vllm_xargs" || name == "nvext" {
		if view := (Request{Body: content}); view.locateFields() == nil {
			return content
		}
	}
	return Quote(string(content))
}

// encode writes the form anew, so that the engine cannot read other fields in it than the router did.
// The text comes last, since the last part of a name wins.
func (f *form) encode(text []byte) (pieces [][]byte) {
	var out bytes.Buffer // which takes every write
	writer := multipart.NewWriter(&out)
	_ = writer.SetBoundary(f.boundary)
	for _, file := range f.files {
		_, _ = writer.CreatePart(file.header)
		pieces = append(pieces, bytes.Clone(out.Bytes()), file.content)
		out.Reset()
	}
	for m := range members(text) {
		value, isText := String(text[m.value:m.end])
		if !isText {
			value = string(text[m.value:m.end])
		}
		_ = writer.WriteField(string(m.name(text)), value)
	}
	_ = writer.Close()
	return append(pieces, out.Bytes())
}

// Encode is Splice in the encoding that the client chose.
func (r *Request) Encode(edits *Edits) [][]byte {
	switch {
	case r.isGet:
		return nil
	case r.form != nil:
		return r.form.encode(bytes.Join(r.Splice(edits), nil))
	}
	return r.Splice(edits)
}

// Method is the request's HTTP method.
func (r *Request) Method() string {
	if r.isGet {
		return http.MethodGet
	}
	return http.MethodPost
}

// ContentType is that of Encode's result. Any body but a form is JSON whatever the client called it, and engines refuse curl's default type.
func (r *Request) ContentType() string {
	if r.form != nil {
		return formType + "; boundary=" + r.form.boundary
	}
	return "application/json"
}

// FileBytes is the size of a form's files.
func (r *Request) FileBytes() (size int) {
	if r.form != nil {
		for _, file := range r.form.files {
			size += len(file.content)
		}
	}
	return size
}
