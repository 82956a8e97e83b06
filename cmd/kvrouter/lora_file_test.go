package main

import (
	"slices"
	"strings"
	"testing"
)

func TestAdapterFilesReadTheSameHoweverTheyWereSaved(t *testing.T) {
	const plain = "format: 1\nadapters:\n  - name: 007\n    uri: s3://b/a\n    base_model: m\n  - name: no\n    uri: my adapter\n"
	want := []adapterEntry{{Name: "007", URI: "s3://b/a", BaseModel: "m"}, {Name: "no", URI: "file:///files/my%20adapter"}}
	for form, text := range map[string]string{
		"plain":            plain,
		"empty base model": plain + "    base_model: \"\"\n",
		"Notepad":          "\ufeff" + strings.ReplaceAll(plain, "\n", "\r\n"),
		"PowerShell":       asPowerShellSaves(plain),
		"blank lines":      "\n# ours\n---\n" + strings.ReplaceAll(plain, "\n", "  \n\n") + "---\n",
		"JSON":             `{"adapters": [{"name": "007", "uri": "s3://b/a", "base_model": "m"}, {"name": "no", "uri": "/files/my adapter", "base_model": null}]}`,
	} {
		if got, err := readAdapterFile(strings.NewReader(text), "/files"); err != nil || !slices.Equal(got, want) {
			t.Errorf("%s: got %v, %v", form, got, err)
		}
	}
}

func TestAMistakeInAnAdapterFileIsNamed(t *testing.T) {
	for text, cause := range map[string]string{
		"":                                     "no list of adapters",
		"format: 1":                            "no list of adapters",
		"adapters:":                            "has no value",
		"format: 2\nadapters: []":              "reads only version 1",
		"adapters: [{name: a}]":                "needs a name and a uri",
		"adapters: [{name: a, url: s3://b/a}]": `did you mean "uri"`,
		"adapters: [{name: ../a, uri: a}]":     "starts with a dot",
		"adapters:\n- {name: a, uri: a}\n- {name: a, uri: b}": "also named on line 2",
	} {
		if _, err := readAdapterFile(strings.NewReader(text), "."); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%q: got %v, want %q", text, err, cause)
		}
	}
}
