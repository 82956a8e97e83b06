package lora

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"strings"
	"unicode"
)

const (
	maxConfigBytes = 1 << 20
	maxHeaderBytes = 64 << 20 // a mixture of experts lists tens of thousands of tensors
	maxModelBytes  = 1024
)

// fileHead keeps as much of a file's start as its check needs.
type fileHead struct {
	name string
	data []byte
}

func (h *fileHead) Write(chunk []byte) (int, error) {
	want := uint64(maxConfigBytes)
	if len(h.data) >= 8 && strings.HasSuffix(h.name, ".safetensors") {
		want = 8 + min(binary.LittleEndian.Uint64(h.data), maxHeaderBytes)
	}
	if uint64(len(h.data)) < want {
		h.data = append(h.data, chunk...)
	}
	return len(chunk), nil
}

// checkConfig returns the base model that adapter_config.json names.
func checkConfig(data []byte, size int64) (string, error) {
	if size > maxConfigBytes {
		return "", fmt.Errorf("is over %d bytes", maxConfigBytes)
	}
	if bytes.HasPrefix(data, []byte("\ufeff")) {
		return "", errors.New("starts with a byte order mark, which engines refuse; save it as plain UTF-8")
	}
	var config struct {
		Type      string  `json:"peft_type"`
		Rank      float64 `json:"r"`
		BaseModel string  `json:"base_model_name_or_path"`
	}
	switch err := json.Unmarshal(data, &config); {
	case err != nil:
		return "", fmt.Errorf("is not a valid config: %w", err)
	case config.Type != "" && !strings.EqualFold(config.Type, "LORA"):
		return "", fmt.Errorf("has peft_type %.40q, and only LORA can be served", config.Type)
	case config.Rank < 0 || (config.Rank == 0 && config.Type == ""):
		return "", errors.New("does not describe a LoRA: it needs peft_type LORA and a positive rank r")
	case !plainModel(config.BaseModel):
		return "", errors.New("has a base_model_name_or_path that is not a model's name")
	}
	return config.BaseModel, nil
}

func plainModel(model string) bool {
	return len(model) <= maxModelBytes && !strings.ContainsFunc(model, unicode.IsControl)
}

// checkSafetensors catches an upload that was cut short, and a file of another kind.
// The format is the header's length, the header in JSON, then the tensors' bytes.
func checkSafetensors(head []byte, size int64) error {
	if len(head) < 8 {
		return errors.New("is too short to be a safetensors file")
	}
	length := binary.LittleEndian.Uint64(head)
	if length > uint64(len(head)-8) {
		return errors.New("is cut short, or is not a safetensors file")
	}
	var header map[string]json.RawMessage
	if err := json.Unmarshal(head[8:8+length], &header); err != nil {
		return errors.New("is not a safetensors file: its header is not JSON")
	}
	delete(header, "__metadata__")
	if len(header) == 0 {
		return errors.New("holds no tensors")
	}
	var end int64
	for entry := range maps.Values(header) {
		var tensor struct {
			Offsets [2]int64 `json:"data_offsets"`
		}
		if err := json.Unmarshal(entry, &tensor); err != nil {
			return errors.New("is not a safetensors file: its header does not describe tensors")
		}
		end = max(end, tensor.Offsets[1])
	}
	if held := size - 8 - int64(length); held != end {
		return fmt.Errorf("is damaged: its header promises %d bytes of tensors, and it holds %d", end, held)
	}
	return nil
}
