package telemetry

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// Fleet reads its metrics from the router at each scrape, so a worker that leaves takes its series with it.
type Fleet struct {
	Router        *router.Router
	NATSConnected func() bool
	BytesInFlight func() int64
}

type metric struct {
	description *prometheus.Desc
	kind        prometheus.ValueType
}

var fleetMetrics []metric

func declare(kind prometheus.ValueType, name, help string, labels ...string) metric {
	m := metric{prometheus.NewDesc(name, help, labels, nil), kind}
	fleetMetrics = append(fleetMetrics, m)
	return m
}

const gauge, counter = prometheus.GaugeValue, prometheus.CounterValue

var (
	ready          = declare(gauge, "kvrouter_ready", "1 while the router is ready.")
	natsConnected  = declare(gauge, "kvrouter_nats_connected", "1 while NATS is reachable.")
	peers          = declare(gauge, "kvrouter_peer_replicas", "Other router replicas that are alive.")
	activeRequests = declare(gauge, "kvrouter_active_requests", "Reservations open on this replica, queued ones included.")
	bytesInFlight  = declare(gauge, "kvrouter_body_bytes_in_flight", "Bytes held of request bodies, their tokens, and answers and events.")

	queueDepth = declare(gauge, "kvrouter_queue_depth", "Requests waiting in this replica's queue.", "model")
	queueWait  = declare(gauge, "kvrouter_queue_wait_seconds", "How long the oldest queued request has waited.", "model")
	indexNodes = declare(gauge, "kvrouter_index_nodes", "Runs in the radix trees of events and of predictions.", "model", "tree")

	healthy        = declare(gauge, "kvrouter_worker_healthy", "1 while the worker is healthy. model is empty for one whose engine has never named it.", "model", "worker")
	draining       = declare(gauge, "kvrouter_worker_draining", "1 while the worker is draining.", "model", "worker")
	role           = declare(gauge, "kvrouter_worker_role", "1, with the worker's role: prefill, decode or both.", "model", "worker", "role")
	prefillSpeed   = declare(gauge, "kvrouter_worker_prefill_tokens_per_second", "A rank's speed at the start of a prompt; 0 until this replica has seen it.", "model", "worker")
	decodeSpeed    = declare(gauge, "kvrouter_worker_decode_tokens_per_second", "A rank's speed for one short sequence; 0 until this replica has seen it.", "model", "worker")
	mode           = declare(gauge, "kvrouter_worker_mode", "1 for the worker's mode: exact, partial or predicted.", "model", "worker", "mode")
	problem        = declare(gauge, "kvrouter_worker_problem", "1 while the worker has this problem.", "model", "worker", "kind")
	workerRequests = declare(gauge, "kvrouter_worker_active_requests", "Requests that all replicas have booked on the worker.", "model", "worker")
	cachedBlocks   = declare(gauge, "kvrouter_worker_cached_blocks", "Blocks that the worker is known or predicted to hold.", "model", "worker")
	capacityBlocks = declare(gauge, "kvrouter_worker_capacity_blocks", "The size of the worker's cache; 0 if unknown.", "model", "worker")
	adapters       = declare(gauge, "kvrouter_worker_adapters", "Adapters that the worker has loaded.", "model", "worker")
	events         = declare(counter, "kvrouter_worker_events_total", "KV events that its agent read: applied, skipped, orphaned or undecodable.", "model", "worker", "outcome")
	gaps           = declare(counter, "kvrouter_worker_event_gaps_total", "Breaks in the engine's sequence of events.", "model", "worker")
	ejections      = declare(counter, "kvrouter_worker_ejections_total", "Times that this replica ejected the worker for failing what its peers serve.", "model", "worker")
	snapshots      = declare(counter, "kvrouter_worker_snapshots_total", "Snapshots that this replica fetched from the worker's agent.", "model", "worker")
)

// Describe implements prometheus.Collector.
func (Fleet) Describe(out chan<- *prometheus.Desc) {
	for _, m := range fleetMetrics {
		out <- m.description
	}
}

// Collect implements prometheus.Collector.
func (f Fleet) Collect(out chan<- prometheus.Metric) {
	emit := func(m metric, value float64, labels ...string) {
		if sample, err := prometheus.NewConstMetric(m.description, m.kind, value, labels...); err == nil {
			out <- sample
		}
	}
	isReady, _ := f.Router.Ready()
	emit(ready, one(isReady))
	emit(natsConnected, one(f.NATSConnected()))
	emit(peers, float64(len(f.Router.Peers())))
	emit(activeRequests, float64(f.Router.OpenReservations()))
	emit(bytesInFlight, float64(f.BytesInFlight()))
	for _, pool := range f.Router.Pools() {
		emit(queueDepth, float64(pool.Queued), pool.Model)
		emit(queueWait, pool.LongestWait.Seconds(), pool.Model)
		emit(indexNodes, float64(pool.IndexNodes), pool.Model, "events")
		emit(indexNodes, float64(pool.PredictionNodes), pool.Model, "predictions")
	}
	for _, w := range f.Router.KnownWorkers() {
		collectWorker(&w, func(m metric, value float64, labels ...string) {
			emit(m, value, append([]string{w.Model, w.ID}, labels...)...)
		})
	}
}

func collectWorker(w *router.WorkerState, emit func(m metric, value float64, labels ...string)) {
	emit(healthy, one(w.Healthy))
	emit(draining, one(w.Draining))
	emit(role, 1, w.Role.String())
	emit(prefillSpeed, w.Speeds.Prefill)
	emit(decodeSpeed, w.Speeds.Decode)
	for _, m := range []worker.Mode{worker.Exact, worker.Partial, worker.Predicted} {
		emit(mode, one(w.Mode == m), string(m))
	}
	for _, kind := range worker.ProblemKinds {
		emit(problem, one(worker.HasProblem(w.Problems, kind)), string(kind))
	}
	emit(workerRequests, float64(w.OwnRequests+w.PeerRequests))
	emit(cachedBlocks, float64(w.CachedBlocks))
	emit(capacityBlocks, float64(w.CacheBlocks*w.Ranks))
	emit(adapters, float64(len(w.ReadyAdapters())))
	emit(events, float64(w.Events.Applied), "applied")
	emit(events, float64(w.Events.Skipped), "skipped")
	emit(events, float64(w.Events.Orphaned), "orphaned")
	emit(events, float64(w.Events.Undecodable), "undecodable")
	emit(gaps, float64(w.Events.Gaps))
	emit(ejections, float64(w.Ejections))
	emit(snapshots, float64(w.Snapshots))
}

func one(set bool) float64 {
	if set {
		return 1
	}
	return 0
}
