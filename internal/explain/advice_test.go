package explain

import (
	"os"
	"regexp"
	"strings"
	"testing"
	"time"
)

func TestTheAdviceIsThatOfTheManual(t *testing.T) {
	page, err := os.ReadFile("../../docs/troubleshooting.md")
	if err != nil {
		t.Fatal(err)
	}
	_, table, _ := strings.Cut(strings.ReplaceAll(string(page), "`", ""), "| What helps |\n")
	table, _, _ = strings.Cut(table, "\n\n")
	advised := 0
	for _, row := range regexp.MustCompile(`(?m)^\| (\w+)[^|]*\|[^|]*\|([^|]*)\|$`).FindAllStringSubmatch(table, -1) {
		if written := strings.TrimSpace(row[2]); written != Advice(row[1]) {
			t.Errorf("for %s the manual says %q, and an explanation %q", row[1], written, Advice(row[1]))
		} else if written != "" {
			advised++
		}
	}
	if advised != len(advice) {
		t.Errorf("the manual has %d of %d pieces of advice", advised, len(advice))
	}
}

func TestTokensThatOnlyTheEngineCountsAreNotTheLastBlock(t *testing.T) {
	h, _ := newHistory()
	record := coldRecord(1, 680, time.Now())
	record.CachedTokens, record.AvailableTokens = 672, 672
	record.Usage.Prompt, record.Usage.HasPrompt = 1410, true
	h.Observe(record)
	if e := h.Explain(t.Context(), "1"); e.Cause != string(notTracked) || !strings.Contains(e.Summary, "counted 1410 tokens") {
		t.Errorf("it is explained as %v", e)
	}
}
