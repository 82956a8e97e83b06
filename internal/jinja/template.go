// Package jinja renders chat templates as Hugging Face transformers does: Jinja 3.1 in its immutable
// sandbox, with trim_blocks, lstrip_blocks, loop controls, Python's json.dumps as tojson,
// raise_exception and strftime_now.
//
// It fails where Python raises. What it does not implement (other templates, integers beyond 64 bits,
// text that would hold a memory address) is an error that says so, never a guess.
// Every render is bounded in work, depth and output, and no error holds text from the variables.
//
// A Template is immutable and safe for concurrent use. A render never changes the values it is given.
package jinja

import (
	"errors"
	"fmt"
	"time"
)

// Kinds of failure.
var (
	// errSyntax means that the source is not a valid template.
	errSyntax = errors.New("invalid template")
	// errRaised means that Python raises an exception for the same template and variables.
	errRaised = errors.New("template failed")
	// errUnsupported means that Python may render it, but this package cannot.
	errUnsupported = errors.New("unsupported in templates")
	// errLimit means that a render ran past its bound on work, depth or size.
	errLimit = errors.New("template limit reached")
)

const (
	// maxSteps bounds a render's time and memory. A step is a statement, an item visited or made,
	// bytesPerStep bytes of new text, or scannedPerStep bytes searched.
	maxSteps       = 20_000_000
	bytesPerStep   = 16
	scannedPerStep = 128
	// maxText bounds the output and every string.
	maxText = 128 << 20
	// maxDepth bounds the nesting of syntax, calls and values.
	maxDepth = 200
)

// Template is a compiled template.
type Template struct {
	source string
	tree   []*statement
	run    action
	slots  int      // size of the top-level frame
	free   []string // names that are read from the variables
}

// Parse compiles a template.
func Parse(source string) (t *Template, err error) {
	defer catch(&err)
	t = &Template{source: normalizeNewlines(source)}
	t.tree = parse(lex(t.source))
	compile(t)
	return t, nil
}

// Render appends the template's output to dst. strftime_now formats now. Variables may be nil.
func (t *Template) Render(dst []byte, variables *Dict, now time.Time) ([]byte, error) {
	return t.render(dst, variables, now, maxSteps)
}

func (t *Template) render(dst []byte, variables *Dict, now time.Time, steps int) (out []byte, err error) {
	out = dst
	defer catch(&err)
	r := &renderer{source: t.source, out: dst, now: now, steps: steps, free: make([]Value, len(t.free))}
	r.scratch, _ = scratches.Get().(*scratch)
	defer r.release()
	for i, name := range t.free {
		if v, ok := variables.Get(name); ok {
			r.free[i] = v
		} else if f, ok := globals[name]; ok {
			r.free[i] = f
		} else {
			r.free[i] = &undefined{name: name}
		}
	}
	r.frame = &frame{slots: make([]Value, t.slots)}
	t.run(r)
	return r.out, nil
}

// renderer is the state of one render.
type renderer struct {
	*scratch
	source  string
	out     []byte
	last    string // the end of out, as it was written
	now     time.Time
	free    []Value // parallel to Template.free
	frame   *frame
	pieces  []string // a stack of the strings being concatenated
	longest []byte   // the longest string that was concatenated
	line    int
	steps   int // left
	depth   int
}

// frame holds the variables of the top level or of one macro call.
type frame struct {
	slots []Value
	outer *frame // where the macro was defined
}

// failure unwinds the parser or the renderer. It never leaves the package.
type failure struct{ err error }

func throw(kind error, line int, format string, args ...any) {
	panic(failure{fmt.Errorf("%w: line %d: %s", kind, line, fmt.Sprintf(format, args...))})
}

func catch(err *error) {
	switch p := recover().(type) {
	case nil:
	case failure:
		*err = p.err
	default: // a fault of ours must cost a cache hit, not the process
		*err = fmt.Errorf("bug in the template engine: %v", p)
	}
}

// raise fails where Python raises. Its arguments must not come from the variables.
func (r *renderer) raise(format string, args ...any) Value {
	throw(errRaised, r.line, format, args...)
	return nil
}

func (r *renderer) unsupported(format string, args ...any) Value {
	throw(errUnsupported, r.line, format, args...)
	return nil
}

func (r *renderer) spend(steps int) {
	r.steps -= steps
	if r.steps < 0 {
		r.exceed("too much work")
	}
}

func (r *renderer) exceed(what string) { throw(errLimit, r.line, "%s", what) }

// reserve accounts for a string of n bytes before it is made.
func (r *renderer) reserve(n int) {
	if n < 0 || n > maxText {
		r.exceed("text too long")
	}
	r.spend(1 + n/bytesPerStep)
}

// scan accounts for a pass over s that makes nothing.
func (r *renderer) scan(s string) { r.spend(len(s) / scannedPerStep) }

func (r *renderer) enter() {
	r.depth++
	if r.depth > maxDepth {
		r.exceed("nested too deeply")
	}
}

func (r *renderer) leave() { r.depth-- }

func (r *renderer) write(s string) {
	if len(r.out)+len(s) > maxText {
		r.exceed("output too long")
	}
	r.spend(1 + len(s)/scannedPerStep)
	r.out, r.last = append(r.out, s...), s
}

// take removes and returns what was written from start on. Strings are built at the output's end.
func (r *renderer) take(start int) string {
	s := r.last // often all there is: a macro that hands back a message's text
	if len(s) != len(r.out)-start {
		r.reserve(len(r.out) - start)
		s = borrow(append(r.texts.take(len(r.out)-start), r.out[start:]...))
	}
	r.out, r.last = r.out[:start], ""
	return s
}
