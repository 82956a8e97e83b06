//go:build linux

// Command peers measures kvrouter beside Dynamo, SMG and vllm-router, and prints Markdown.
//
// It is the client and the simulated workers, on one core. Each router is a fresh
// process on another core. `make bench-peers` installs the routers and runs it.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/signal"
	"regexp"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"
)

// bench holds the settings of one run.
type bench struct {
	dir, tokenizer, text, trace string
	rounds                      int
	scale, rate, speedup        float64
	routers, cases              *regexp.Regexp
	routerCore                  int
	profile, sweep              bool
	baselines, variants         []string
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx)
	if stop(); err != nil {
		fmt.Fprintln(os.Stderr, "peers:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	b := &bench{routers: regexp.MustCompile(""), cases: regexp.MustCompile("")}
	flag.StringVar(&b.dir, "dir", "", "folder with the kvrouter binary and each peer's virtual environment")
	flag.StringVar(&b.tokenizer, "tokenizer", "", "folder with a model's tokenizer")
	flag.StringVar(&b.text, "text", "", "file of natural text to make prompts of")
	flag.StringVar(&b.trace, "trace", "", "trace in Mooncake's format")
	flag.IntVar(&b.rounds, "rounds", 0, "fresh processes of each router (default 7 for cost, whose rounds differ most, and otherwise 3)")
	flag.Float64Var(&b.scale, "scale", 1, "multiplies the number of requests")
	flag.Float64Var(&b.rate, "rate", 8, "the trace's requests in a simulated second")
	flag.Float64Var(&b.speedup, "speedup", 8, "for quality, simulated seconds in a real one; the default is what one idle core can simulate")
	flag.TextVar(b.routers, "routers", b.routers, "run only the routers whose names match")
	flag.TextVar(b.cases, "cases", b.cases, "run only the cases whose names match")
	flag.IntVar(&b.routerCore, "router-core", 1, "the core that routers run on")
	flag.BoolVar(&b.profile, "profile", false, "record each case with perf, under the folder's logs/")
	flag.BoolVar(&b.sweep, "sweep", false, "for quality, try a range of the peers' settings instead")
	flag.Func("baseline", "compare with this other build of kvrouter, in the folder, and not with the peers; may be repeated", func(name string) error {
		b.baselines = append(b.baselines, name)
		return nil
	})
	flag.Func("variant", "compare with kvrouter given this flag, and not with the peers; may be repeated", func(name string) error {
		b.variants = append(b.variants, name)
		return nil
	})
	flag.Parse()
	if err := checkIsolation(); err != nil {
		return err
	}
	debug.SetGCPercent(400) // this process's pauses would count as the routers' latency
	if b.rounds == 0 {
		if b.rounds = 3; flag.Arg(0) == "cost" {
			b.rounds = 7
		}
	}
	switch flag.Arg(0) {
	case "cost":
		return b.cost(ctx)
	case "query":
		return b.query(ctx)
	case "quality":
		return b.quality(ctx)
	case selectorProxyCommand:
		return serveSelectorProxy()
	}
	return errors.New("name a comparison: cost, query or quality")
}

// checkIsolation refuses a real network: some peers listen on every interface, with no authentication.
func checkIsolation() error {
	interfaces, err := net.Interfaces()
	for _, i := range interfaces {
		if i.Flags&net.FlagUp != 0 && i.Flags&net.FlagLoopback == 0 {
			return fmt.Errorf("the interface %s is up; run this in a network namespace that has only loopback, as make bench-peers does", i.Name)
		}
	}
	return err
}

func (b *bench) isOurs(name string) bool {
	return name == ours || slices.Contains(b.baselines, name) || slices.Contains(b.variants, name)
}

func (b *bench) scaled(count int) int { return max(1, int(float64(count)*b.scale)) }

// alternate gives each router its turn in each round, in another order each time.
// It returns those that got through every round, and prints why the others did not.
func (b *bench) alternate(ctx context.Context, all []contender, measure func(c contender, round int) error) ([]contender, error) {
	if len(b.baselines)+len(b.variants) > 0 {
		all = []contender{{name: ours, start: kvrouter()}}
		for _, name := range b.baselines {
			all = append(all, contender{name: name, start: kvrouterBuild(name)})
		}
		for _, flag := range b.variants {
			all = append(all, contender{name: flag, start: kvrouter(flag)})
		}
	}
	failures := map[string]error{}
	load := loadAverage()
	for round := range b.rounds {
		for _, i := range rand.New(rand.NewPCG(2, uint64(round))).Perm(len(all)) {
			c := all[i]
			if !b.routers.MatchString(c.name) || failures[c.name] != nil {
				continue
			}
			fmt.Fprintf(os.Stderr, "round %d of %d: %s\n", round+1, b.rounds, c.name)
			if failures[c.name] = measure(c, round); ctx.Err() != nil {
				return nil, ctx.Err()
			}
		}
	}
	fmt.Printf("\n%d rounds. Load average: %s before, %s after.\n", b.rounds, load, loadAverage())
	var finished []contender
	for _, c := range all {
		switch err, tried := failures[c.name]; {
		case err != nil && b.isOurs(c.name):
			return nil, fmt.Errorf("%s: %w", c.name, err)
		case err != nil:
			fmt.Printf("\n%s: not run, because %v\n", c.name, err)
		case tried:
			finished = append(finished, c)
		}
	}
	return finished, nil
}

func loadAverage() string {
	text, _ := os.ReadFile("/proc/loadavg") // it is only a remark
	lastMinute, _, _ := strings.Cut(string(text), " ")
	return lastMinute
}
