// Package loratest makes adapters, and serves them from a mock of S3, for tests.
package loratest

import (
	"encoding/binary"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"testing"
)

// The names of an adapter's two files.
const (
	Config  = "adapter_config.json"
	Weights = "adapter_model.safetensors"
)

// Files returns a well-formed adapter whose one tensor holds the bytes of weights.
func Files(baseModel, weights string) map[string][]byte {
	header := fmt.Sprintf(`{"lora_A.weight":{"dtype":"U8","shape":[%d],"data_offsets":[0,%[1]d]}}`, len(weights))
	return map[string][]byte{
		Config:  fmt.Appendf(nil, `{"peft_type":"LORA","r":8,"base_model_name_or_path":%s}`, strconv.Quote(baseModel)),
		Weights: append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header+weights...),
	}
}

// Write puts files in dir, which it makes, and returns the folder's URI.
func Write(t testing.TB, dir string, files map[string][]byte) string {
	t.Helper()
	if err := os.MkdirAll(dir, 0o755); err != nil {
		t.Fatal(err)
	}
	for name, data := range files {
		if err := os.WriteFile(filepath.Join(dir, name), data, 0o644); err != nil {
			t.Fatal(err)
		}
	}
	return (&url.URL{Scheme: "file", Path: dir}).String()
}
