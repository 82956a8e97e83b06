package app

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"path/filepath"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/access/quota"
	"github.com/kvrouter/kvrouter/internal/call"
	"github.com/kvrouter/kvrouter/internal/discovery"
	"github.com/kvrouter/kvrouter/internal/doctor"
	"github.com/kvrouter/kvrouter/internal/explain"
	"github.com/kvrouter/kvrouter/internal/extproc"
	"github.com/kvrouter/kvrouter/internal/fleet"
	"github.com/kvrouter/kvrouter/internal/frontend"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/rpc"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/state"
	"github.com/kvrouter/kvrouter/internal/telemetry"
)

// Router is a running router.
type Router struct {
	process
	// Ports are the addresses that it listens on, with any port 0 filled in.
	Ports Ports
	// NATSAddress is where agents reach its embedded NATS, if anywhere.
	NATSAddress string
	// PickerAddress is where a gateway reaches it, if anywhere.
	PickerAddress string
	// Core is the router itself.
	Core *router.Router
	// Agents are those that run inside it, and Discovery decides which those are.
	Agents    *AgentSet
	Discovery *discovery.Follower
	// Doctor examines its workers.
	Doctor *doctor.Doctor
	// Frontend is the handler of its client port.
	Frontend *frontend.Server
	// Registry has its metrics.
	Registry *prometheus.Registry

	options ServeOptions
	given   ServeOptions // before any was fitted to the machine
	tenants *access.Tenants
	tokens  *access.Tokens
	tls     *tls.Config

	listeners struct{ http, admin, grpc net.Listener }
	link      *fleet.RouterLink
	gate      *call.Gate
	history   *explain.History
	requests  *telemetry.Requests
	observers []func(*call.Record)
	service   *rpc.Service

	adapterStore *state.Registry
	records      *lora.Table
	catalog      *lora.Catalog
	aliases      *lora.Aliases
	finder       *lora.Finder
	sourceWatch  *lora.SourceWatch

	logFiles []*logFile
	reloads  *telemetry.Reloads

	clientServer, adminServer *http.Server
	grpcServer                *rpc.GRPCServer
	picker                    *extproc.Server // nil without --ext-proc
}

// StartRouter returns once every port is open. Core.Started tells when it is ready.
func StartRouter(options ServeOptions, log *zap.Logger) (*Router, error) {
	r := &Router{options: options, given: options}
	if err := r.start(log); err != nil {
		r.Close()
		return nil, err
	}
	log.Info("serving", zap.String("http", r.Ports.HTTP), zap.String("admin", r.Ports.Admin), zap.String("grpc", r.Ports.GRPC),
		zap.String("ext_proc", r.PickerAddress), zap.String("nats_listen", r.NATSAddress),
		zap.String("policy", options.Policy), zap.String("replica", r.Core.Replica()))
	return r, nil
}

func (r *Router) start(log *zap.Logger) error {
	specs, err := r.options.workerSpecs()
	if err != nil {
		return err
	}
	r.options.fitBudget(log)
	for _, step := range []func() error{
		r.options.check,
		func() error { return r.open(&r.options.CommonOptions, log) },
		r.loadAccess, r.openPorts, r.openRegistryCopy, r.joinNATS,
		r.openDiscovery, r.startRegistry, r.startCore,
		r.restoreState, r.startObservers, r.startTraces,
		r.startService,
		func() error { return r.followWorkers(specs) },
		r.startServers, r.startPicker,
	} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func (r *Router) openPorts() (err error) {
	l := &r.listeners
	if l.http, err = r.listen("http", r.options.HTTP); err != nil {
		return err
	}
	if l.admin, err = r.listen("admin", r.options.Admin); err != nil {
		return err
	}
	if l.grpc, err = r.listen("grpc", r.options.GRPC); err != nil {
		return err
	}
	r.Ports = Ports{HTTP: l.http.Addr().String(), Admin: l.admin.Addr().String(), GRPC: l.grpc.Addr().String()}
	return nil
}

func (r *Router) joinNATS() error {
	embedded, err := r.startEmbeddedNATS()
	if err != nil {
		return err
	}
	if err := r.connect("kvrouter", embedded); err != nil {
		return err
	}
	r.adapterStore.Store = r.conn.Registry()
	return nil
}

// startEmbeddedNATS returns nil if --nats names an outside server.
func (r *Router) startEmbeddedNATS() (*fleet.Embedded, error) {
	if r.options.NATS != "" {
		return nil, nil
	}
	config := fleet.EmbeddedConfig{
		Listen: r.options.NATSListen, TLS: r.tls.Clone(), Log: r.log,
		StoreDir: filepath.Join(r.stateDir, "nats"), Cluster: r.options.Cluster, Salvage: r.adapterStore.Salvage,
	}
	if r.natsToken != nil {
		config.Token = r.natsToken.Value
	}
	embedded, err := fleet.StartEmbedded(config)
	if err != nil {
		return nil, fmt.Errorf("the embedded NATS server (--nats-listen, --state-dir): %w", err)
	}
	r.onClose(embedded.Close)
	r.NATSAddress = embedded.Address()
	if r.options.StateDir == "" {
		r.log.Info("no --state-dir, so registered adapters are forgotten when the router stops")
	}
	return embedded, nil
}

func (r *Router) startRegistry() error {
	resolvers, err := lora.ParseResolvers(r.options.LoraResolver, r.sources)
	if err != nil {
		return flagError("lora-resolver", err)
	}
	r.records = lora.NewTable(lora.TableConfig{Store: r.adapterStore, Log: r.log})
	r.catalog, r.aliases = lora.NewCatalog(r.records), lora.NewAliases(r.records)
	r.finder = lora.NewFinder(r.records, r.sources, resolvers, r.log)
	r.sourceWatch = lora.NewSourceWatch(r.catalog, r.finder, r.options.LoraRefresh, r.log)
	r.run(r.records.Run)
	r.onClose(r.finder.Close)
	return nil
}

func (r *Router) startCore() error {
	o := &r.options
	models, err := o.modelConfigs()
	if err != nil {
		return err
	}
	warnOfEmptyTemplates(models, r.log)
	replica := router.NewReplica()
	r.link = fleet.NewRouterLink(r.conn, replica)
	r.Core = router.New(router.Config{
		Replica: replica, Fleet: r.link, HTTP: r.engines.client, Log: r.log,
		Records: r.records, Catalog: r.catalog, Aliases: r.aliases, Finder: r.finder,
		Pool: pool.Config{
			Scheduler: scheduler.Config{
				Policy: scheduler.Policy(o.Policy), OverlapWeight: o.OverlapWeight, OverlapCredit: &o.OverlapCredit, Temperature: o.Temperature,
			},
			QueueLength: o.QueueLength, QueueWait: o.QueueWait,
		},
		Split:  scheduler.SplitMode(o.Split),
		Models: models, ForwardUnknown: o.LoraForwardUnknown, BytesInFlight: int64(o.MaxBytesInFlight),
		MaxReservations: o.MaxReservations, ReadyTimeout: o.ReadyTimeout, AdapterTimeout: o.LoraLoadTimeout, ProbeInterval: o.ProbeInterval,
	})
	r.Core.ExpectWorkers(r.Discovery.Lacking)
	r.run(r.Core.Run)
	r.gate = &call.Gate{
		Router: r.Core, Tenants: r.tenants, Observe: r.observe, ResumeStreams: o.ResumeStreams, Log: r.log,
		Workers: r.engines.pooled, Fresh: r.engines.fresh,
		Timeouts: call.Timeouts{FirstEvent: o.FirstByteTimeout, Response: o.ResponseTimeout, StreamIdle: o.StreamIdleTimeout},
	}
	return r.startLedger()
}

func (r *Router) startTraces() error {
	traces := telemetry.StartTraces(r.Core.Replica(), r.Registry, r.log)
	r.onClose(traces.Close)
	r.gate.Tracer = traces.Tracer
	return nil
}

// startLedger shares what tenants spend with the other replicas. The file may gain a limit at any time.
func (r *Router) startLedger() error {
	if r.options.Tenants == "" {
		return nil
	}
	r.gate.Ledger = quota.NewLedger(r.Core.Replica(), r.link)
	if err := r.link.ServeQuota(r.gate.Ledger); err != nil {
		return err
	}
	r.run(func(ctx context.Context) {
		for ticks := time.Tick(quota.ShareInterval); ; {
			r.gate.Ledger.Share(time.Now())
			select {
			case <-ctx.Done():
				return
			case <-ticks:
			}
		}
	})
	return nil
}

func (r *Router) startService() error {
	r.Doctor = doctor.New(doctor.Config{Router: r.Core, Gate: r.gate, Catalog: r.catalog, HTTP: r.engines.client, Expected: r.Discovery.Specs})
	r.service = rpc.New(rpc.Config{
		Router: r.Core, Replicas: r.link, Gate: r.gate, Tokens: r.tokens,
		Records: r.records, Catalog: r.catalog, Canaries: lora.NewCanaries(r.records), Aliases: r.aliases, Backups: lora.NewBackups(r.records),
		Sources: r.sources, SourceWatch: r.sourceWatch,
		Discovery: r.Discovery, SayGoodbye: r.conn.SayGoodbye,
		History: r.history, Doctor: r.Doctor.Examine, Restored: r.adapterStore.ForgetLoss, Log: r.log,
		MaxBytes: int64(r.options.MaxBodyBytes), BytesInFlight: int64(r.options.MaxBytesInFlight),
	})
	r.Agents = r.newAgentSet(r.Core.Members, "")
	if r.options.NATS != "" || r.options.NATSListen != "" {
		r.Agents.takesTurns = true
		r.link.Tell(r.Agents)
	}
	return r.link.Serve(r.Core, r.service.Answer)
}

func (r *Router) startServers() error {
	o := &r.options
	routes, err := frontend.NewRoutes(o.PassRoute)
	if err != nil {
		return flagError("pass-route", err)
	}
	cors, err := frontend.NewCORS(o.CORSOrigin)
	if err != nil {
		return flagError("cors-origin", err)
	}
	r.Frontend = frontend.New(frontend.Config{
		Routes: routes, CORS: cors,
		Gate: r.gate, Workers: r.engines.pooled, Fresh: r.engines.fresh, StreamKeepalive: o.StreamKeepalive, Log: r.log,
		Limits: frontend.Limits{BodyBytes: int64(o.MaxBodyBytes), BytesInFlight: int64(o.MaxBytesInFlight), SlowClient: o.SlowClientTimeout},
	})
	r.onClose(r.Frontend.Close)
	admin, err := r.adminHandler()
	if err != nil {
		return err
	}
	r.grpcServer = r.service.NewGRPCServer(r.tls)
	r.serve(func() error { return r.grpcServer.Serve(r.listeners.grpc) }, r.grpcServer.Stop)
	r.run(func(ctx context.Context) {
		select {
		case <-r.Core.Started():
			r.grpcServer.SetServing()
		case <-ctx.Done():
		}
	})
	r.adminServer = r.serveHTTP(r.listeners.admin, admin, r.tls)
	r.clientServer = r.serveHTTP(r.listeners.http, r.Frontend, r.tls)
	return nil
}

// Drain stops the router in the order that loses no request: it turns unready, keeps
// accepting while load balancers notice, lets open requests finish, and closes.
func (r *Router) Drain(pause time.Duration) {
	defer r.Close()
	wasReady, _ := r.Core.Ready()
	r.Core.Leave()
	r.grpcServer.SetLeaving()
	if r.picker != nil {
		r.picker.SetLeaving()
	}
	r.log.Info("draining", zap.Int("open_requests", r.Core.OpenReservations()), zap.Duration("timeout", r.options.DrainTimeout))
	if wasReady {
		time.Sleep(pause)
	}
	ctx, cancel := context.WithTimeout(context.Background(), r.options.DrainTimeout)
	defer cancel()
	if r.finishRequests(ctx) != nil {
		r.log.Warn("--drain-timeout has passed, so the open requests are cut off", zap.Int("open_requests", r.Core.OpenReservations()))
	}
	// A gRPC client may keep a health watch open for ever.
	ctx, cancel = context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	defer context.AfterFunc(ctx, r.grpcServer.Stop)()
	r.grpcServer.GracefulStop()
	_ = r.adminServer.Shutdown(ctx) // Close cuts off what is left
}
