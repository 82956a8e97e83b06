package jinja

import (
	"encoding/json"
	"errors"
	"reflect"
	"strings"
	"sync"
	"testing"
)

// testSteps stands in for maxSteps, so that reaching the bound is quick.
const testSteps = 200_000

func renderBounded(source string, variables *Dict) error {
	template, err := Parse(source)
	if err == nil {
		_, err = template.render(nil, variables, testTime, testSteps)
	}
	return err
}

func TestRunawayTemplatesStop(t *testing.T) {
	repeat := func(start, step, end string) string {
		return "{% set ns = namespace(v=" + start + ") %}{% for i in range(1000) %}{% set ns.v = " + step + " %}{% endfor %}" + end
	}
	for name, source := range map[string]string{
		"nested loops":       "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
		"recursion":          "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
		"wide recursion":     "{% macro m(n) %}{{ m(n - 1) ~ m(n - 1) if n }}{% endmacro %}{{ m(60) }}",
		"recursive loop":     "{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}",
		"doubling string":    repeat("'a'", "ns.v + ns.v", ""),
		"doubling list":      repeat("[1]", "ns.v + ns.v", ""),
		"deep value":         repeat("1", "[ns.v]", "{{ ns.v }}"),
		"deep JSON":          repeat("1", "[ns.v]", "{{ ns.v | tojson }}"),
		"deep comparison":    repeat("1", "[ns.v]", "{{ ns.v == ns.v[0] }}"),
		"deep key":           repeat("1", "(ns.v,)", "{{ {ns.v: 1} }}"),
		"deep generators":    repeat("[1]", "ns.v | select", "{{ ns.v | list }}"),
		"cycle":              "{% set ns = namespace() %}{% set ns.v = ns %}{{ ns }}",
		"repeated string":    "{{ 'ab' * 2000000000 }}",
		"repeated list":      "{{ [1] * 2000000000 }}",
		"padding":            "{{ 'a'.center(2000000000) }}",
		"format width":       "{{ '%2000000000d' % 1 }}",
		"format precision":   "{{ '{:.2000000000f}'.format(1.0) }}",
		"replacement":        "{{ ('a' * 50000).replace('a', 'b' * 50000) }}",
		"indent":             "{{ [[[1]]] | tojson(indent=2000000000) }}",
		"slices":             "{{ [1] | slice(2000000000) | list }}",
		"searches":           "{% set s = 'a' * 1000000 %}{% for i in range(9999) if 'b' in s %}{% endfor %}",
		"output":             "{% set s = 'a' * 1000000 %}{% for i in range(9999) %}{{ s }}{% endfor %}",
		"deep brackets":      "{{ " + strings.Repeat("(", 5000) + "1" + strings.Repeat(")", 5000) + " }}",
		"long chain":         "{{ a" + strings.Repeat(".b", 5000) + " }}",
		"deep blocks":        strings.Repeat("{% if a %}", 5000),
		"long line of signs": "{{ " + strings.Repeat("- ", 5000) + "1 }}",
	} {
		if err := renderBounded(source, nil); !errors.Is(err, errLimit) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestCommonQuadraticIdiomsStayWithinTheBound(t *testing.T) {
	for _, body := range []string{
		"{% set ns.out = ns.out ~ 'a long enough piece of a message, of which there are thousands' %}",
		"{% set ns.found = false %}{% for j in range(i, -1, -1) %}{% if not ns.found %}{% set ns.found = true %}{% endif %}{% endfor %}",
	} {
		if err := renderBounded("{% set ns = namespace(out='') %}{% for i in range(5000) %}"+body+"{% endfor %}", nil); err != nil {
			t.Errorf("%s: %v", body, err)
		}
	}
}

func TestWhatIsNotImplementedIsAnError(t *testing.T) {
	for _, source := range []string{
		"{% include 'a' %}", "{{ 2 ** 64 }}", "{{ 9223372036854775807 + 1 }}", "{{ [1] | random }}",
		"{{ [1] | select }}", "{{ {}.items }}", "{{ (1).real }}", "{{ 'a'.encode() }}", "{{ 2 ** 0.3 }}",
	} {
		if _, err := render(source, nil); !errors.Is(err, errUnsupported) {
			t.Errorf("%s: %v", source, err)
		}
	}
}

func TestErrorsNameTheLineButHoldNoText(t *testing.T) {
	variables := NewDict(1).Set("v", "secret")
	for source, want := range map[string]string{
		"\n{{ raise_exception('Unknown role: ' + v) }}":  "line 2: raise_exception: Unknown role: ",
		"{{ raise_exception(v) }}":                       "line 1: raise_exception",
		"\n\n{{ {}[v].a }}":                              "line 3",
		"{{ message.role }}":                             `"message" is undefined`,
		"{{ v + 1 }}":                                    "cannot add str and int",
		"{{ [1] | map(v) | list }}":                      "unknown filter",
		"{% macro m() %}{% endmacro %}{{ m(**{v: 1}) }}": "unknown or repeated keyword",
	} {
		_, err := render(source, variables)
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "sec") {
			t.Errorf("%q: %v, want %q", source, err, want)
		}
	}
}

func TestRendersShareATemplateAndChangeNothing(t *testing.T) {
	text := testFile(t, "variables.json")
	variables := as[*Dict](decode(t, text))
	var group sync.WaitGroup
	for line := range strings.Lines(testFile(t, "constructs.txt")) {
		if template, err := Parse(line); err == nil {
			for range 2 {
				group.Go(func() { _, _ = template.Render(nil, variables, testTime) })
			}
		}
	}
	group.Wait()
	if !reflect.DeepEqual(variables, decode(t, text)) {
		t.Error("a render changed its variables")
	}
}

func TestLoopsOverContent(t *testing.T) {
	const loop = "{% for m in messages %}%s{% endfor %}"
	within := func(body string) string { return strings.Replace(loop, "%s", body, 1) }
	for source, want := range map[string]bool{
		within("{{ m.content }}"):                                                                                 false,
		within("{% for c in m.tool_calls %}{% endfor %}"):                                                         false,
		within("{% for p in m.content %}{% endfor %}"):                                                            true,
		within("{% for p in m['content'][1:] | list %}{% endfor %}"):                                              true,
		within("{% set c = m.content %}{% for p in c %}{% endfor %}"):                                             false,
		within("{% set content = 1 %}{% for p in content %}{% endfor %}"):                                         true,
		"{% for p in messages[0].content %}{% endfor %}":                                                          false,
		"{% macro f(content) %}{% for p in content %}{% endfor %}{% endmacro %}":                                  false,
		"{% macro f(a, b) %}{% for p in b %}{% endfor %}{% endmacro %}" + within("{{ f(1, m.content) }}"):         true,
		"{% macro f(a, b) %}{% for p in b %}{% endfor %}{% endmacro %}" + within("{{ f(b=m.content) }}"):          true,
		"{% macro f(a, b) %}{% for p in b %}{% endfor %}{% endmacro %}" + within("{{ f(m.content, 1) }}"):         false,
		"{% set rest = messages[1:] %}{% for m in rest %}{% for p in m.content %}{% endfor %}{% endfor %}":        true,
		"{% set ns = namespace(l=messages) %}{% for m in ns.l %}{% for p in m.content %}{% endfor %}{% endfor %}": true,
	} {
		template, err := Parse(source)
		if err != nil || template.LoopsOverContent() != want {
			t.Errorf("%s: want %t (%v)", source, want, err)
		}
	}
}

func TestDecodeFollowsPython(t *testing.T) {
	for text, want := range map[string]string{
		`{"b": 1, "a": 1.0, "b": 1e2}`:                         `{'b': 100.0, 'a': 1.0}`,
		` [-0, -0.0, 1e999, NaN, -Infinity, null] `:            `[0, -0.0, inf, nan, -inf, None]`,
		`[18446744073709551616, -9223372036854775808]`:         `[18446744073709551616, -9223372036854775808]`,
		`["\ud83d\ude00\u00E9\/\n", "12345678\"é123456789\\"]`: `['😀é/\n', '12345678"é123456789\\']`,
	} {
		if got, err := render("{{ v }}", NewDict(1).Set("v", decode(t, text))); got != want {
			t.Errorf("%s: got %s, %v", text, got, err)
		}
	}
	if _, err := (&Decoder{values: maxValues - 2}).DecodeString("[1, 2]"); !errors.Is(err, errHugeJSON) {
		t.Errorf("too many values: got %v", err)
	}
	for want, texts := range map[error][]string{
		ErrInvalidJSON: {``, `01`, `1.`, `[1,]`, `{"a"}`, `{,}`, `"a`, `"\x"`, "\"\n\"", `"\u12"`, `1 2`, `tru`, "1\x00"},
		errNotText:     {`"\ud800"`, `"\ud800\u0041"`, "\"\xff\"", "\"\\n12345678\xff\""},
		errHugeJSON:    {strings.Repeat("[", 5000), strings.Repeat("9", 5000)},
	} {
		for _, text := range texts {
			if _, err := new(Decoder).DecodeString(text); !errors.Is(err, want) {
				t.Errorf("%.20q: got %v, want %v", text, err, want)
			}
		}
	}
}

// FuzzTemplate checks that no source panics or escapes the bounds, and that every error has a kind.
func FuzzTemplate(f *testing.F) {
	for line := range strings.Lines(testFile(f, "constructs.txt")) {
		f.Add(line)
	}
	variables := as[*Dict](decode(f, testFile(f, "variables.json")))
	f.Fuzz(func(t *testing.T, source string) {
		if template, err := Parse(source); err == nil {
			template.LoopsOverContent()
		}
		err := renderBounded(source, variables)
		if err != nil && !errors.Is(err, errSyntax) && !errors.Is(err, errRaised) && !errors.Is(err, errUnsupported) && !errors.Is(err, errLimit) {
			t.Error(err)
		}
	})
}

// FuzzDecode checks Decode and tojson together against encoding/json.
func FuzzDecode(f *testing.F) {
	f.Add(testFile(f, "variables.json"))
	f.Add(`["\ud83d\ude00", 1e5, {"a": -0.5}]`)
	f.Fuzz(func(t *testing.T, text string) {
		var want, got any
		standardErr := json.Unmarshal([]byte(text), &want)
		v, err := new(Decoder).DecodeString(text)
		if errors.Is(err, ErrInvalidJSON) && standardErr == nil {
			t.Fatalf("valid JSON was refused")
		}
		if err != nil && !errors.Is(err, ErrInvalidJSON) && !errors.Is(err, errNotText) && !errors.Is(err, errHugeJSON) {
			t.Fatal(err)
		}
		if err == nil && !json.Valid([]byte(text)) && !strings.ContainsAny(text, "NI") {
			t.Fatalf("invalid JSON was accepted")
		}
		if err != nil || standardErr != nil {
			return
		}
		again, err := render("{{ v | tojson }}", NewDict(1).Set("v", v))
		if errors.Is(err, errLimit) {
			return
		}
		if err := errors.Join(err, json.Unmarshal([]byte(again), &got)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("got %s, %v", again, err)
		}
	})
}
