package app

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/alecthomas/kong"
	"go.uber.org/zap"
	"go.yaml.in/yaml/v3"

	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/yamlfile"
)

func (o *CommonOptions) common() *CommonOptions { return o }

// warnOfConfig says what Parse could not, since the file chooses the logger.
func (o *CommonOptions) warnOfConfig(log *zap.Logger) {
	if o.configWarning != "" {
		log.Warn(o.configWarning, zap.String("file", o.Config))
	}
}

func (o *ServeOptions) takeConfig(models []router.ModelConfig, empty bool) {
	o.Models, o.emptyConfig = models, empty
}

// Parse fills in a kong grammar from flags, then KVROUTER_* variables, then the config file, then defaults.
func Parse(grammar any, args []string, options ...kong.Option) (*kong.Context, error) {
	options = append(options, kong.DefaultEnvars("KVROUTER"), kong.PostBuild(ignoreEmptyVariables),
		kong.TypeMapper(reflect.TypeFor[time.Duration](), kong.MapperFunc(decodeTime)))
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
	configured, ok := command.(interface{ common() *CommonOptions })
	if !ok || configured.common().Config == "" {
		return parsed, nil
	}
	common := configured.common()
	file, err := readConfig(common, parsed.Flags(), command)
	if err != nil {
		return nil, fmt.Errorf("--config %s: %w", common.Config, err)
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
func readConfig(common *CommonOptions, flags []*kong.Flag, command any) (kong.ResolverFunc, error) {
	path := common.Config
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	root, err := yamlfile.Root(data)
	if err != nil {
		return nil, err
	}
	common.configWarning = yamlfile.Warning(data)
	flags = slices.DeleteFunc(flags, func(flag *kong.Flag) bool { return flag.Name == "help" || flag.Name == "config" })
	keys := []string{}
	for _, flag := range flags {
		keys = append(keys, flag.Name)
	}
	withModels, takesModels := command.(interface {
		takeConfig([]router.ModelConfig, bool)
	})
	if takesModels {
		keys = append(keys, "models")
	}
	nodes, err := topLevel(root, keys)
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
		withModels.takeConfig(models, root == nil)
	}
	return func(_ *kong.Context, _ *kong.Path, flag *kong.Flag) (any, error) {
		value := values[flag.Name]
		if value == nil || slices.ContainsFunc(flag.Envs, func(name string) bool { return os.Getenv(name) != "" }) {
			return nil, nil
		}
		if err := checkValue(flag, value); err != nil {
			return nil, fmt.Errorf("%s: %w", path, yamlfile.At(nodes[flag.Name], "%v", err))
		}
		return value, nil
	}, nil
}

// checkValue tries a value before kong does, whose error would not say that it came from the file.
func checkValue(flag *kong.Flag, value any) error {
	if text, _ := value.(string); flag.Enum != "" && !slices.Contains(flag.EnumSlice(), text) {
		return fmt.Errorf("%q is not one of %s", text, strings.Join(flag.EnumSlice(), ", "))
	}
	return errors.Unwrap(flag.Parse(kong.Scan().PushTyped(value, kong.FlagValueToken), reflect.New(flag.Target.Type()).Elem()))
}

// topLevel returns the file's values by key. It takes "workers" for "worker".
func topLevel(root *yaml.Node, keys []string) (map[string]*yaml.Node, error) {
	if root == nil {
		return nil, nil
	}
	for pair := range slices.Chunk(root.Content, 2) {
		if pair[0].Value == "workers" {
			pair[0].Value = "worker"
		}
	}
	return yamlfile.Fields(root, keys...)
}

// flagValue returns a node as text, the way that it would be typed, or nil if it sets nothing.
func flagValue(flag *kong.Flag, node *yaml.Node) (any, error) {
	switch {
	case node == nil || yamlfile.IsNull(node):
		return nil, nil
	case flag.IsSlice():
		if flag.Name == "worker" && slices.ContainsFunc(node.Content, func(item *yaml.Node) bool { return item.Kind == yaml.MappingNode }) {
			return nil, yamlfile.At(node, `a worker is one line of text, such as "- http://gpu-1:8000,name=a"`)
		}
		var list []string
		err := yamlfile.Decode(node, flag.Name, &list)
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

// DefaultServeOptions returns what serve runs with when it is given nothing.
func DefaultServeOptions() (options ServeOptions, err error) {
	err = kong.ApplyDefaults(&options)
	return options, err
}
