package main

import (
	"cmp"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/alecthomas/kong"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

var rewrite = flag.Bool("rewrite", false, "write the generated parts of the docs")

const root = "../.."

func read(t *testing.T, path string) string {
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// requireGenerated checks that a page ends in text, after its marker.
func requireGenerated(t *testing.T, page, text string) {
	const marker = "<!-- make docs writes the rest of this page -->\n"
	path := filepath.Join(root, "docs", page)
	written, generated, found := strings.Cut(read(t, path), marker)
	switch {
	case found && generated == text:
	case found && *rewrite:
		if err := os.WriteFile(path, []byte(written+marker+text), 0o600); err != nil {
			t.Fatal(err)
		}
	default:
		t.Errorf("docs/%s is out of date; run make docs", page)
	}
}

func TestTheFlagReferenceIsCurrent(t *testing.T) {
	byCommand := map[string][]*kong.Flag{}
	for _, command := range kong.Must(&commands{}).Model.Children {
		byCommand[command.Name] = command.Flags
	}
	isIn := func(command string, f *kong.Flag) bool {
		return slices.ContainsFunc(byCommand[command], func(other *kong.Flag) bool { return other.Name == f.Name && other.Help == f.Help })
	}
	var titles []string
	rows := map[string]string{}
	for _, command := range []string{"serve", "agent"} {
		for _, f := range byCommand[command] {
			title, users := "General", command
			if f.Group != nil {
				title = f.Group.Title
			}
			if isIn("serve", f) && isIn("agent", f) {
				if users = "both"; command == "agent" {
					continue
				}
			}
			if rows[title] == "" {
				titles = append(titles, title)
			}
			usage := strings.ReplaceAll(strings.TrimSpace("--"+f.Name+" "+f.PlaceHolder), "|", `\|`)
			rows[title] += fmt.Sprintf("| `%s` | %s | %s | %s |\n", usage, users, f.Default, f.Help)
		}
	}
	text := ""
	for _, title := range titles {
		text += "\n### " + title + "\n\n| Flag | Of | Default | Meaning |\n|---|---|---|---|\n" + rows[title]
	}
	requireGenerated(t, "configuration.md", text)
}

type describedMetric struct {
	name, help string
	labels     []string
}

func describeMetrics(r *rig.Router) (metrics []describedMetric) {
	descriptions := make(chan *prometheus.Desc, 1000)
	r.Registry.Describe(descriptions)
	close(descriptions)
	pattern := regexp.MustCompile(`fqName: "(kvrouter_\w+)", help: "(.*?)", .*constLabels: \{(.*?)\}, variableLabels: \{(.*)\}\}`)
	labelName := regexp.MustCompile(`(\w+)(?:="[^"]*")?`)
	for description := range descriptions {
		if parts := pattern.FindStringSubmatch(description.String()); parts != nil {
			metric := describedMetric{name: parts[1], help: parts[2]}
			for _, label := range labelName.FindAllStringSubmatch(parts[3]+","+parts[4], -1) {
				metric.labels = append(metric.labels, label[1])
			}
			metrics = append(metrics, metric)
		}
	}
	return metrics
}

func TestTheMetricReferenceIsCurrent(t *testing.T) {
	var rows []string
	for _, m := range describeMetrics(rig.Start(t, "--request-log", filepath.Join(t.TempDir(), "log"))) {
		rows = append(rows, fmt.Sprintf("| `%s` | %s | %s |\n", m.name, strings.Join(m.labels, ", "), m.help))
	}
	slices.Sort(rows)
	rows = slices.Compact(rows) // a metric is described once for each value of a constant label
	requireGenerated(t, "metrics.md", "\n| Metric | Labels | Meaning |\n|---|---|---|\n"+strings.Join(rows, ""))
}

// pages returns every Markdown file's text by its path.
func pages(t *testing.T) map[string]string {
	texts := map[string]string{}
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && path != root && strings.HasPrefix(entry.Name(), ".") {
			return filepath.SkipDir
		}
		if err == nil && strings.HasSuffix(path, ".md") {
			texts[path] = read(t, path)
		}
		return err
	})
	if err != nil || len(texts) == 0 {
		t.Fatal("no pages: ", err)
	}
	return texts
}

var shellBlock = regexp.MustCompile("(?s)```(?:sh|console)\n(.*?)```")

func TestEveryCommandInTheDocsParses(t *testing.T) {
	invocation := regexp.MustCompile(`(?m)^(?:.*\| |\$ )?(?:bin/|go run \./cmd/)?kvrouter ([^|<>&#\n]*)`)
	word := regexp.MustCompile(`(?:[^\s'"]|'[^']*'|"[^"]*")+`)
	parsed := 0
	for path, text := range pages(t) {
		for _, block := range shellBlock.FindAllStringSubmatch(text, -1) {
			for _, command := range invocation.FindAllStringSubmatch(strings.ReplaceAll(block[1], "\\\n", " "), -1) {
				parser := kong.Must(&commands{})
				// Tracing checks the names and types of flags, and opens none of the files that they name.
				traced, err := kong.Trace(parser, word.FindAllString(command[1], -1))
				if err == nil {
					err = traced.Error
				}
				if parsed++; err != nil && !strings.Contains(err.Error(), "no such file") {
					t.Errorf("%s: kvrouter %s: %v", path, command[1], err)
				}
			}
		}
	}
	if parsed < 10 {
		t.Errorf("only %d commands were found", parsed)
	}
}

func TestEveryLinkAndMakeTargetInTheDocsExists(t *testing.T) {
	makefiles, _ := filepath.Glob(root + "/mk/*.mk")
	rules := ""
	for _, path := range append(makefiles, root+"/Makefile") {
		rules += "\n" + read(t, path)
	}
	link, target := regexp.MustCompile(`\]\(([^):#]+)(?:#[^)]*)?\)`), regexp.MustCompile("(?m)(?:^|`)make ([a-z0-9-]+)")
	for path, text := range pages(t) {
		for _, match := range link.FindAllStringSubmatch(text, -1) {
			if _, err := os.Stat(filepath.Join(filepath.Dir(path), match[1])); err != nil {
				t.Errorf("%s links to %s, which does not exist", path, match[1])
			}
		}
		for _, match := range target.FindAllStringSubmatch(text, -1) {
			if !strings.Contains(rules, "\n"+match[1]+":") {
				t.Errorf("%s names make %s, which does not exist", path, match[1])
			}
		}
	}
}

func TestEveryLinkToAHeadingFindsIt(t *testing.T) {
	texts, anchors := pages(t), map[string]bool{}
	heading, punctuation := regexp.MustCompile(`(?m)^#+ (.*)`), regexp.MustCompile(`[^\w -]`)
	for path, text := range texts {
		for _, match := range heading.FindAllStringSubmatch(text, -1) {
			anchors[path+"#"+strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-")] = true
		}
	}
	link := regexp.MustCompile(`\]\(([^):#]*)(#[^)]*)\)`)
	for path, text := range texts {
		for _, match := range link.FindAllStringSubmatch(text, -1) {
			page := filepath.Join(filepath.Dir(path), cmp.Or(match[1], filepath.Base(path)))
			if !anchors[page+match[2]] {
				t.Errorf("%s links to %s%s, which is no heading", path, match[1], match[2])
			}
		}
	}
}

func TestTheAPIPagesExamplesRun(t *testing.T) {
	if _, err := exec.LookPath("curl"); err != nil {
		t.Skip("curl is not installed")
	}
	router := rig.Serve(t, rig.Workers(t, 2, sim.Config{}))
	ports := strings.NewReplacer("127.0.0.1:8080", router.Ports.HTTP, "127.0.0.1:8081", router.Ports.Admin, "curl ", "curl --fail-with-body --noproxy '*' ")
	ran := 0
	for _, block := range shellBlock.FindAllStringSubmatch(read(t, root+"/docs/api.md")+read(t, root+"/docs/admin-api.md"), -1) {
		if !strings.Contains(block[1], "curl ") || strings.Contains(block[1], "grpcurl") {
			continue
		}
		ran++
		if output, err := exec.CommandContext(t.Context(), "sh", "-ec", ports.Replace(block[1])).CombinedOutput(); err != nil {
			t.Errorf("%s\n%v: %s", block[1], err, output)
		}
	}
	if ran == 0 {
		t.Error("no example was found")
	}
}
