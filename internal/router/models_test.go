package router

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/metrics"
	"slices"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router/tokens"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// largeTokenizer returns the path of Qwen 3's tokenizer.json if that is at hand, or else of a made-up one with 60,000 tokens.
func largeTokenizer(t *testing.T) string {
	if dir := os.Getenv("KVROUTER_PARITY_DIR"); dir != "" {
		return filepath.Join(dir, "tokenizers", "qwen3", "tokenizer.json")
	}
	const letters = "abcdefghijklmnopqrstuvwxyz"
	words, vocabulary, merges := []string{""}, map[string]int{}, []string{}
	for i := 0; len(words) < 60_000; i++ {
		for _, letter := range letters {
			word := words[i] + string(letter)
			words, vocabulary[word] = append(words, word), len(vocabulary)
			if i > 0 {
				merges = append(merges, words[i]+" "+string(letter))
			}
		}
	}
	path := filepath.Join(t.TempDir(), "tokenizer.json")
	writeJSON(t, path, map[string]any{
		"model": map[string]any{"type": "BPE", "vocab": vocabulary, "merges": merges}, "pre_tokenizer": map[string]any{"type": "WhitespaceSplit"},
	})
	return path
}

func writeJSON(t *testing.T, path string, value any) {
	data, err := json.Marshal(value)
	if err == nil {
		err = os.WriteFile(path, data, 0o600)
	}
	if err != nil {
		t.Fatal(err)
	}
}

// heapMiB counts garbage too.
func heapMiB() float64 {
	sample := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
	metrics.Read(sample)
	return float64(sample[0].Value.Uint64()) / (1 << 20)
}

func liveMiB() float64 {
	runtime.GC()
	runtime.GC() // the second empties the pools
	return heapMiB()
}

// serveModels has a worker join for each folder, all at once. It returns the largest heap that it saw while they loaded.
func (b *bench) serveModels(folders []string) (peakMiB float64) {
	for _, folder := range folders {
		b.Members.Heartbeat(worker.Status{
			Info:  worker.Info{ID: filepath.Base(folder), URL: b.url, Engine: "vllm", Model: filepath.Base(folder), Tokenizer: folder, BlockSize: 16},
			Agent: folder, Ranks: []worker.Rank{{Epoch: 1, Mode: worker.Exact}},
		})
	}
	for slices.ContainsFunc(b.Members.models(), func(m *model) bool { return m.tokenizer.Loading() }) {
		peakMiB = max(peakMiB, heapMiB())
		time.Sleep(time.Millisecond)
	}
	return max(peakMiB, heapMiB())
}

func (b *bench) retireModels(folders []string) {
	for _, folder := range folders {
		b.Members.Goodbye(filepath.Base(folder), folder)
	}
	b.pass(2*modelRetention, 2*modelRetention)
}

func TestFortyModelsShareOneTokenizer(t *testing.T) {
	file, folders := largeTokenizer(t), make([]string, 40)
	for i := range folders {
		folders[i] = t.TempDir()
		if err := os.Symlink(file, filepath.Join(folders[i], "tokenizer.json")); err != nil {
			t.Fatal(err)
		}
		// Half are copies of one model, and each of the others has a template of its own.
		template := fmt.Sprintf("{{ 'a ' * %d }}{{ messages[0].content }}", max(i, 20))
		writeJSON(t, filepath.Join(folders[i], "tokenizer_config.json"), map[string]string{"chat_template": template})
	}
	b := newBench(t, scheduler.Config{})
	empty := liveMiB()
	awaitFreed := func(withinMiB float64) {
		t.Helper()
		for deadline := time.Now().Add(time.Minute); liveMiB()-empty > withinMiB; time.Sleep(50 * time.Millisecond) {
			if time.Now().After(deadline) {
				t.Fatalf("%.1f MiB are still held when the last model has gone", liveMiB()-empty)
			}
		}
	}
	peakOfOne := b.serveModels(folders[:1]) - empty
	one := liveMiB() - empty
	b.retireModels(folders[:1])
	awaitFreed(one / 3)

	peakOfAll := b.serveModels(folders) - empty
	chat, err := openai.Parse(openai.Chat, []byte(`{"messages":[{"role":"user","content":"b"}]}`))
	if err != nil {
		t.Fatal(err)
	}
	for i, folder := range folders {
		decision, err := b.query(t.Context(), Request{Model: filepath.Base(folder), Body: chat})
		if err != nil || decision.TokenSource != tokens.FromTokenizer || len(decision.Tokens) != max(i, 20)+1 {
			t.Fatalf("model %d makes %d tokens, by the %s: %v", i, len(decision.Tokens), decision.TokenSource, err)
		}
	}
	further := (liveMiB() - empty - one) / float64(len(folders)-1)
	t.Logf("one model holds %.1f MiB, and each further one %.3f; the peak is %.0f MiB for one, and %.0f for all", one, further, peakOfOne, peakOfAll)
	if further > 0.1 || peakOfAll > 4*peakOfOne {
		t.Error("the models do not share their tokenizer, or its loading")
	}
	b.retireModels(folders)
	awaitFreed(one / 3)
}
