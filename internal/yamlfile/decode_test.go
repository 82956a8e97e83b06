package yamlfile

import (
	"reflect"
	"strings"
	"testing"
	"time"
)

type sample struct {
	Name   string        `yaml:"name"`
	Note   string        `yaml:"note,omitempty"`
	Count  int           `yaml:"count"`
	Share  float64       `yaml:"fair-share"`
	On     bool          `yaml:"on"`
	Wait   time.Duration `yaml:"wait"`
	Tags   []string      `yaml:"tags"`
	Nested *sample       `yaml:"nested"`
}

func TestPlainFieldsNeedNoParser(t *testing.T) {
	var got sample
	err := Unmarshal([]byte(`{name: &n 007, note: , count: 010, fair_share: 0.5, on: true, wait: 2s, tags: *n, nested: {count: "5", tags: []}}`), &got)
	want := sample{Name: "007", Count: 10, Share: 0.5, On: true, Wait: 2 * time.Second, Tags: []string{"007"}, Nested: &sample{Count: 5, Tags: []string{}}}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestABadValueIsNamedByItsLineAndNeverQuoted(t *testing.T) {
	for text, want := range map[string]string{
		"count: secret":                  "count must be a whole number",
		"count: 1.5":                     "count must be a whole number",
		"wait: secret":                   "wait must be a duration",
		"on: secret":                     "on must be a bool",
		"name: [secret]":                 "name must be one value",
		"name:":                          "name must be one value",
		"tags: [a, null]":                "each item of tags must be one value",
		"nested: secret":                 "expected a mapping",
		"{fair-share: 1, fair_share: 2}": `"fair-share" is given twice`,
	} {
		err := Unmarshal([]byte("\n"+text), &sample{})
		if err == nil || !strings.Contains(err.Error(), "line 2: "+want) || strings.Contains(err.Error(), "secret") {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestASyntaxErrorNamesWhatCannotBeSeen(t *testing.T) {
	for text, want := range map[string]string{
		"nested:\r\n\tname: a\r\n":              "line 2 is indented with a tab",
		"\xff\xfea\x00:\x00\n\x00\t\x00b\x00":   "line 2 is indented with a tab",
		"# a\u00a0note\ncount:\u00a01\nname: a": "line 2 has a no-break space",
		"```yaml\nname: a\n```":                 "line 1 is a Markdown fence",
		"count: 1\nname: Zo\xeb\n":              "line 2 is not UTF-8",
	} {
		if err := Unmarshal([]byte(text), &sample{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}
