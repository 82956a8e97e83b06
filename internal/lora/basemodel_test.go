package lora

import (
	"testing"

	"github.com/kvrouter/kvrouter/internal/worker"
)

func TestServesComparesModelsAcrossSpellingsAndPrecisions(t *testing.T) {
	qwen := worker.Info{Model: "chat", Aliases: []string{"prod"}, Tokenizer: "/models/Qwen3-8B/"}
	llama := worker.Info{Model: "RedHatAI/Meta-Llama-3.1-8B-Instruct-FP8-dynamic"}
	for _, c := range []struct {
		info        worker.Info
		same, other []string
	}{
		{qwen, []string{
			"chat", "prod", "Qwen/Qwen3-8B", "unsloth/qwen3-8b", `C:\models\Qwen3-8B`, "/hub/models--Qwen--Qwen3-8B/snapshots/0123abc",
			"unsloth/Qwen3-8B-bnb-4bit", "unsloth/Qwen3-8B-unsloth-bnb-4bit", "Qwen/Qwen3-8B-AWQ", "Qwen/Qwen3-8B-GPTQ-Int4", "Qwen/Qwen3-8B-FP8",
			"RedHatAI/Qwen3-8B-quantized.w4a16", "mlx-community/Qwen3-8B-bf16", "nvidia/Qwen3-8B-NVFP4", "x/Qwen3-8B-Q4_K_M-GGUF",
			"Qwen/Qwen3-8B@main", "/mnt/qwen3_8b/final", "/data/Qwen--Qwen3-8B",
		}, []string{
			"Qwen/Qwen3-8B-Base", "Qwen/Qwen3-4B", "unsloth/Qwen3-4B-bnb-4bit", "Qwen/Qwen3-VL-8B", "Qwen/Qwen2-8B", "models", "", "x/bnb-4bit",
		}},
		{llama, []string{"meta-llama/Llama-3.1-8B-Instruct", "unsloth/Meta-Llama-3.1-8B-Instruct-bnb-4bit"},
			[]string{"meta-llama/Llama-3.1-8B", "meta-llama/Meta-Llama-3-8B-Instruct"}},
	} {
		for _, model := range c.same {
			if !Serves(c.info, model) {
				t.Errorf("%s does not serve %q", c.info.Model, model)
			}
		}
		for _, model := range c.other {
			if Serves(c.info, model) {
				t.Errorf("%s serves %q", c.info.Model, model)
			}
		}
	}
}

func TestTheBaseCheckRefusesOnlyAnotherModel(t *testing.T) {
	info := worker.Info{Model: "Qwen/Qwen3-8B"}
	for model, want := range map[string]struct{ alone, withBaseModel bool }{
		"":                               {true, true},
		".":                              {true, true},
		"/workspace/model":               {true, true},
		"./base_model":                   {true, true},
		"/home/ana/out/checkpoint-500/":  {true, true},
		"outputs/merged":                 {true, true},
		"/opt/ml/input/data/model":       {true, true},
		"/models/our-tuned-copy":         {false, true},
		"acme/model":                     {false, true},
		"Qwen/Qwen3-8B-Base":             {false, true},
		"Qwen/Qwen3-0.6B":                {false, false},
		"/models/Llama-3-70B/checkpoint": {false, false},
	} {
		if err := (Version{TrainedOn: model}).CheckBase(info); (err == nil) != want.alone {
			t.Errorf("trained on %q: %v", model, err)
		}
		if err := (Version{Overruled: model}).CheckBase(info); (err == nil) != want.withBaseModel {
			t.Errorf("trained on %q, with base_model: %v", model, err)
		}
	}
}
