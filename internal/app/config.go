package app

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
	"go.yaml.in/yaml/v3"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/yamlfile"
)

// configurable is a command with a config file.
type configurable interface {
	configFile() string
}

func (o *CommonOptions) configFile() string { return o.Config }

// hasModels is a command whose config file may also list models.
type hasModels interface {
	setModels([]router.ModelConfig)
}

func (o *ServeOptions) setModels(models []router.ModelConfig) { o.Models = models }

// Parse fills in a kong grammar from flags, then KVROUTER_* variables, then the config file, then defaults.
func Parse(grammar any, args []string, options ...kong.Option) (*kong.Context, error) {
	options = append(options, kong.DefaultEnvars("KVROUTER"), kong.PostBuild(ignoreEmptyVariables))
	parse := func(more ...kong.Option) (*kong.Context, error) {
		parser, err := kong.New(grammar, slices.Concat(options, more)...)
		if err != nil {
			return nil, err
		}
		return parser.Parse(args)
	}
	// The first pass only finds the file.
	parsed, err := parse()
	if err != nil {
		return nil, err
	}
	command := grammar
	if node := parsed.Selected(); node != nil {
		command = node.Target.Addr().Interface()
	}
	configured, ok := command.(configurable)
	if !ok || configured.configFile() == "" {
		return parsed, nil
	}
	file, err := readConfig(configured.configFile(), parsed.Flags(), command)
	if err != nil {
		return nil, fmt.Errorf("--config %s: %w", configured.configFile(), err)
	}
	return parse(kong.Resolvers(file))
}

// ignoreEmptyVariables takes an empty variable for an absent one, as Compose files and templates mean it.
func ignoreEmptyVariables(parser *kong.Kong) error {
	return kong.Visit(parser.Model, func(node kong.Visitable, next kong.Next) error {
		if value, ok := node.(*kong.Value); ok {
			value.Tag.Envs = slices.DeleteFunc(slices.Clone(value.Tag.Envs), func(name string) bool {
				text, set := os.LookupEnv(name)
				return set && text == ""
			})
		}
		return next(nil)
	})
}

// readConfig hands a command its models, and returns a resolver of its flags.
func readConfig(path string, flags []*kong.Flag, command any) (kong.ResolverFunc, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	root, err := yamlfile.Root(data)
	if err != nil {
		return nil, err
	}
	flags = slices.DeleteFunc(flags, func(flag *kong.Flag) bool { return flag.Name == "help" || flag.Name == "config" })
	keys := []string{}
	for _, flag := range flags {
		keys = append(keys, flag.Name)
	}
	withModels, takesModels := command.(hasModels)
	if takesModels {
		keys = append(keys, "models")
	}
	nodes, err := fields(root, keys...)
	if err != nil {
		return nil, err
	}
	values := map[string]any{}
	for _, flag := range flags {
		if values[flag.Name], err = flagValue(flag, nodes[flag.Name]); err != nil {
			return nil, err
		}
	}
	if takesModels {
		models, err := readModels(nodes["models"], filepath.Dir(path))
		if err != nil {
			return nil, err
		}
		withModels.setModels(models)
	}
	return func(_ *kong.Context, _ *kong.Path, flag *kong.Flag) (any, error) {
		if slices.ContainsFunc(flag.Envs, func(name string) bool { return os.Getenv(name) != "" }) {
			return nil, nil
		}
		return values[flag.Name], nil
	}, nil
}

// fields also takes a key with underscores for dashes, and "workers" for "worker".
func fields(node *yaml.Node, keys ...string) (map[string]*yaml.Node, error) {
	if node == nil {
		return nil, nil
	}
	for i := 0; node.Kind == yaml.MappingNode && i < len(node.Content); i += 2 {
		key := strings.ReplaceAll(node.Content[i].Value, "_", "-")
		if key == "workers" {
			key = "worker"
		}
		if slices.Contains(keys, key) {
			node.Content[i].Value = key
		}
	}
	return yamlfile.Fields(node, keys...)
}

// flagValue returns a node as text, the way that it would be typed, or nil if it sets nothing.
func flagValue(flag *kong.Flag, node *yaml.Node) (any, error) {
	switch {
	case node == nil || yamlfile.IsNull(node):
		return nil, nil
	case flag.IsSlice():
		list, err := texts(node, flag.Name)
		values := make([]any, len(list))
		for i, text := range list {
			values[i] = text
		}
		return values, err
	case node.Kind != yaml.ScalarNode:
		return nil, yamlfile.At(node, "%s takes one value", flag.Name)
	}
	return node.Value, nil
}

func texts(node *yaml.Node, key string) ([]string, error) {
	items, err := yamlfile.Items(node, key)
	list := make([]string, len(items))
	for i := 0; err == nil && i < len(items); i++ {
		list[i], err = yamlfile.Text(items[i], "each item of "+key)
	}
	return list, err
}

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

// DefaultServeOptions returns what serve runs with when it is given nothing.
func DefaultServeOptions() (options ServeOptions, err error) {
	err = kong.ApplyDefaults(&options)
	return options, err
}
