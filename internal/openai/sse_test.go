package openai

import (
	"bytes"
	"encoding/json"
	"io"
	"slices"
	"testing"
	"testing/iotest"
)

func readEvents(source io.Reader) (events []string, rest string) {
	var splitter EventSplitter
	for chunk := make([]byte, 64); ; {
		n, err := source.Read(chunk)
		_ = splitter.Push(chunk[:n])
		for event := splitter.Next(); event != nil; event = splitter.Next() {
			events = append(events, string(event))
		}
		if err != nil {
			return events, string(splitter.Rest())
		}
	}
}

func TestAStreamIsCutIntoWholeEvents(t *testing.T) {
	want := []string{": ping\n\n", "event: a\r\ndata: {}\r\n\r\n", "data:[DONE]\n\n"}
	events, rest := readEvents(bytes.NewBufferString(want[0] + want[1] + want[2] + "data: hal"))
	if !slices.Equal(events, want) || rest != "data: hal" {
		t.Fatalf("events %q, rest %q", events, rest)
	}
	for i, data := range []string{"", "{}", "[DONE]"} {
		if start, end := EventData([]byte(want[i])); want[i][start:end] != data {
			t.Errorf("the data of %q is %q", want[i], want[i][start:end])
		}
	}
}

func TestUsageIsReadFromEveryAPI(t *testing.T) {
	for data, want := range map[string]Usage{
		`{"usage":{"prompt_tokens":40,"completion_tokens":3,"prompt_tokens_details":{"cached_tokens":0}}}`: {Prompt: 40, Output: 3, HasPrompt: true, HasCached: true},
		`{"usage" : {"prompt_tokens":40,"prompt_tokens_details":null}}`:                                    {Prompt: 40, HasPrompt: true},
		`{"response":{"usage":{"input_tokens":40,"input_tokens_details":{"cached_tokens":32}}}}`:           {Prompt: 40, Cached: 32, HasPrompt: true, HasCached: true},
		`{"message":{"usage":{"input_tokens":8,"cache_read_input_tokens":32,"output_tokens":1}}}`:          {Prompt: 40, Cached: 32, Output: 1, HasPrompt: true, HasCached: true},
		`{"choices":[{"text":"\"usage\":{\"prompt_tokens\":9}"}],"usage":null}`:                            {},
		`{"content":[{"input":{"usage":{"prompt_tokens":9}}}]}`:                                            {},
	} {
		var got Usage
		if got.Read([]byte(data)); got != want {
			t.Errorf("%s gives %+v, want %+v", data, got, want)
		}
	}
}

func TestOnlyModelMembersAreRenamed(t *testing.T) {
	data := `{"model": "a-1","text":"\"model\":\"a-1\" a-1","base_model":"a-1","response":{"model":"a-1"},"x":{"model":"a-12"}}`
	want := `{"model": "a","text":"\"model\":\"a-1\" a-1","base_model":"a-1","response":{"model":"a"},"x":{"model":"a-12"}}`
	if got := AppendRenamed(nil, []byte(data), []byte(`"a-1"`), []byte(`"a"`)); string(got) != want {
		t.Errorf("got %s", got)
	}
}

// How the bytes arrive must not matter, none may be lost, and valid JSON must stay valid.
func FuzzEventStream(f *testing.F) {
	for _, seed := range []string{
		"data: {\"usage\":{\"prompt_tokens\":1},\"choices\":[ ]}\n\ndata: [DONE]\n\n", "\n\r\n\ndata\n\ndata:\r\n\r\n",
		"data: {\"model\":\"a\",\"usage\":{},\"finish_reason\":", "event: x\ndata: {\"type\":\"x\",\"usage\":{}}\n\n", "data: usage\"model\":\n\n",
		"data: {\"choices\":[{}],\"error\":{}}\n\ndata: {\"object\": \"error\"}\n\ndata: {\"type\":\"error\"}\n\n",
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, stream []byte) {
		events, rest := readEvents(bytes.NewReader(stream))
		trickled, trickledRest := readEvents(iotest.DataErrReader(iotest.OneByteReader(bytes.NewReader(stream))))
		if !slices.Equal(events, trickled) || rest != trickledRest {
			t.Fatalf("whole: %q %q; by the byte: %q %q", events, rest, trickled, trickledRest)
		}
		var joined []byte
		for _, event := range append(events, rest) {
			joined = append(joined, event...)
			start, end := EventData([]byte(event))
			data := []byte(event[start:end])
			_, _, _, _ = new(Usage).Read(data), IsUsageOnly(data), EndsChoice(data), EventType(data)
			if json.Valid(data) && !bytes.Contains(data, []byte(`\u`)) && ReportsError(data) && !ReadChunk(data).MayBeError {
				t.Fatalf("%s is an error that would be passed over", data)
			}
			if edited := AppendRenamed(nil, AppendWithoutUsage(nil, data), []byte(`"a"`), []byte(`"b"`)); json.Valid(data) && !json.Valid(edited) {
				t.Fatalf("%s became %s", data, edited)
			}
		}
		if !bytes.Equal(joined, stream) {
			t.Fatalf("the events join to %q", joined)
		}
	})
}
