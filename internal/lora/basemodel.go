package lora

import (
	"cmp"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/worker"
)

var (
	// packaging is the end of a name that tells how the weights are stored, and not which they are.
	packaging = regexp.MustCompile(`(?:[-.](?:unsloth|bnb|awq|gptq|gguf|mlx|hqq|exl\d|hf|marlin|autoround|quantized|dynamic|static|kv|` +
		`\d+-?bits?|[\d.]+bpw|int\d+|[bn]f\d+|(?:nv|mx)?fp?\d+|b?float\d+|w\d+a\d+|g\d+|\d+g|i?q\d(?:-[01kmsl])*))+$`)
	// anonymous is the name of a folder that could hold any model.
	anonymous = regexp.MustCompile(`^(?:(?:models?|base|basemodel|llm|local|checkpoints?|ckpts?|weights|pretrained|merged|final|best|last|latest|` +
		`outputs?|results?|saved|snapshots?|step|epoch|run|sft|main|hf|dir|data|input|cache|tmp|workspace|v?\d+|[0-9a-f]{7,})(?:[-.]|$))*\.*$`)
	parameterCount = regexp.MustCompile(`(?:^|-)((?:\d+x)?\d+(?:\.\d+)?[bm])(?:-|$)`)
)

// ownName returns a model's name without its owner, folder, revision or case. Trainers and engines spell one model
// as a hub id, a folder or a hub cache entry. It is empty for a folder that names no model, such as /workspace/model.
func ownName(model string) string {
	model = strings.NewReplacer(`\`, "/", "_", "-").Replace(strings.ToLower(model))
	parts := strings.Split(strings.TrimSuffix(model, "/"), "/")
	isHubID := len(parts) == 2 && parts[0] != "" && !anonymous.MatchString(parts[0])
	for i, part := range slices.Backward(parts) {
		part, _, _ = strings.Cut(part, "@")
		if at := strings.LastIndex(part, "--"); at >= 0 {
			return part[at+len("--"):]
		}
		// A folder further up may as well be a user's or a project's, unless it states a size.
		if isHubID || parameterCount.MatchString(part) || i == len(parts)-1 && !anonymous.MatchString(part) {
			return part
		}
	}
	return ""
}

// plainName is ownName without what differs between copies of one model.
func plainName(model string) string {
	return strings.TrimPrefix(packaging.ReplaceAllString(ownName(model), ""), "meta-")
}

// NamesModel reports whether a name or a path tells which model it is.
func NamesModel(model string) bool { return ownName(model) != "" }

func namesOf(info worker.Info) []string {
	return append([]string{info.Model, info.Tokenizer}, info.Aliases...)
}

func serves(info worker.Info, model string, reduce func(string) string) bool {
	want := reduce(model)
	return model != "" && slices.ContainsFunc(namesOf(info), func(served string) bool {
		return served == model || want != "" && reduce(served) == want
	})
}

// ServesExactly reports whether a worker serves a model in the precision that its name states.
func ServesExactly(info worker.Info, model string) bool {
	return serves(info, model, func(name string) string { return cmp.Or(ownName(name), path.Base(name)) })
}

// Serves reports whether a worker serves a model, from any owner and in any precision.
func Serves(info worker.Info, model string) bool { return serves(info, model, plainName) }

// CheckBase refuses a version that was trained on another model than the worker's.
func (v Version) CheckBase(info worker.Info) error {
	if NamesModel(v.TrainedOn) && !Serves(info, v.TrainedOn) {
		return apierror.New(apierror.BadInput, "wrong_base_model",
			"adapter %q was trained on %q, says its adapter_config.json, but the worker's base model is %q; "+
				"if they are the same model, say so with base_model (lora add --base-model)", v.Name, v.TrainedOn, info.Model)
	}
	// Weights of another shape can crash an engine at their first use.
	var sizes []string
	for _, name := range namesOf(info) {
		if size := sizeOf(name); size != "" {
			sizes = append(sizes, size)
		}
	}
	if size := sizeOf(v.Overruled); size != "" && len(sizes) > 0 && !slices.Contains(sizes, size) {
		return apierror.New(apierror.BadInput, "wrong_base_model",
			"adapter %q was trained on %q, says its adapter_config.json, and the worker's base model %q is of another size; "+
				"if they are the same model, correct base_model_name_or_path or pass --lora-skip-base-check", v.Name, v.Overruled, info.Model)
	}
	return nil
}

func sizeOf(model string) string {
	if match := parameterCount.FindStringSubmatch(ownName(model)); match != nil {
		return match[1]
	}
	return ""
}
