package app

import (
	"fmt"
	"slices"
	"strings"

	"github.com/kvrouter/kvrouter/internal/discovery"
	"github.com/kvrouter/kvrouter/internal/state"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// sources reads --discover. One variable must hold them all, so a semicolon parts them too.
func (o *ServeOptions) sources() (sources []discovery.Source, _ error) {
	for text := range strings.SplitSeq(strings.Join(o.Discover, ";"), ";") {
		if strings.TrimSpace(text) == "" {
			continue
		}
		source, err := discovery.ParseSource(text)
		if err != nil {
			return nil, err
		}
		if slices.ContainsFunc(sources, func(other discovery.Source) bool { return other.Name == source.Name }) {
			return nil, fmt.Errorf("%s is given twice; keep one", source.Name)
		}
		sources = append(sources, source)
	}
	return sources, nil
}

func (r *Router) openDiscovery() (err error) {
	config := discovery.Config{Log: r.log}
	if config.Sources, err = r.options.sources(); err != nil {
		return flagError("discover", err)
	}
	if config.Store, err = r.conn.WorkerList(); err != nil {
		return err
	}
	if r.options.StateDir != "" {
		config.Copy = state.NewWorkerList(r.stateDir, r.options.Cluster)
	}
	r.Discovery = discovery.NewFollower(config)
	return nil
}

func (r *Router) followWorkers(specs []worker.Spec) error {
	r.Discovery.Start(r.Agents, r.Core.Members.Has, specs)
	r.run(r.Discovery.Run)
	return nil
}
