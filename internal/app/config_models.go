package app

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/yamlfile"
)

func readModels(list *yaml.Node, dir string) ([]router.ModelConfig, error) {
	items, err := yamlfile.Items(list, "models")
	if err != nil {
		return nil, err
	}
	var models []router.ModelConfig
	taken := map[string]bool{}
	for _, item := range items {
		model, err := readModel(item, dir)
		if err != nil {
			return nil, err
		}
		for _, name := range append([]string{model.Name}, model.Aliases...) {
			if taken[name] {
				return nil, yamlfile.At(item, "the name %q is used twice", name)
			}
			taken[name] = true
		}
		models = append(models, model)
	}
	return models, nil
}

func readModel(item *yaml.Node, dir string) (model router.ModelConfig, err error) {
	nodes, err := fields(item, "name", "aliases", "tokenizer", "chat-template", "template-variables")
	if err != nil {
		return model, err
	}
	if nodes["name"] == nil {
		return model, yamlfile.At(item, "a model needs a name")
	}
	for key, field := range map[string]*string{"name": &model.Name, "tokenizer": &model.Source.Tokenizer, "chat-template": &model.Source.ChatTemplate} {
		if nodes[key] != nil {
			if *field, err = yamlfile.Text(nodes[key], key); err != nil {
				return model, err
			}
		}
	}
	model.Source.Tokenizer, model.Source.ChatTemplate = beside(dir, model.Source.Tokenizer), beside(dir, model.Source.ChatTemplate)
	if variables := nodes["template-variables"]; variables != nil {
		if variables.Kind != yaml.MappingNode {
			return model, yamlfile.At(variables, "template-variables must be a mapping")
		}
		if model.Source.Variables, err = appendJSON(nil, variables); err != nil {
			return model, err
		}
	}
	model.Aliases, err = texts(nodes["aliases"], "aliases")
	return model, err
}

// beside finds a relative path next to the config file, if there is such a thing there.
func beside(dir, path string) string {
	if path == "" || filepath.IsAbs(path) {
		return path
	}
	near, err := filepath.Abs(filepath.Join(dir, path))
	if _, missing := os.Stat(near); err != nil || missing != nil {
		return path
	}
	return near
}

// appendJSON keeps the order of keys and the spelling of numbers, both of which a template can print.
func appendJSON(dst []byte, node *yaml.Node) (_ []byte, err error) {
	switch node.Kind {
	case yaml.AliasNode:
		return nil, yamlfile.At(node, "an alias is not supported here; write the value out")
	case yaml.MappingNode, yaml.SequenceNode:
		brackets := map[yaml.Kind]string{yaml.MappingNode: "{}", yaml.SequenceNode: "[]"}[node.Kind]
		dst = append(dst, brackets[0])
		for i, child := range node.Content {
			isKey := node.Kind == yaml.MappingNode && i%2 == 0
			if i > 0 && (isKey || node.Kind == yaml.SequenceNode) {
				dst = append(dst, ',')
			}
			if isKey {
				dst = append(append(dst, openai.Quote(child.Value)...), ':')
			} else if dst, err = appendJSON(dst, child); err != nil {
				return nil, err
			}
		}
		return append(dst, brackets[1]), nil
	}
	switch tag := node.ShortTag(); {
	case tag == "!!null":
		return append(dst, "null"...), nil
	case tag == "!!bool":
		return append(dst, strings.ToLower(node.Value)...), nil
	case (tag == "!!int" || tag == "!!float") && json.Valid([]byte(node.Value)):
		return append(dst, node.Value...), nil
	}
	return append(dst, openai.Quote(node.Value)...), nil
}
