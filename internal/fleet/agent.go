package fleet

import (
	"context"
	"encoding/json"
	"errors"

	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/fleet/fleetpb"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// Agent is what an AgentLink needs of a worker's agent.
type Agent interface {
	ID() string
	Instance() string
	Notify()
	Snapshot(rank int) (index.Snapshot, error)
	Hint(worker.ScopeHint)
	Distrust(rank int, knowsWindows bool)
}

// AdapterLoader is what an AgentLink needs of the agent's adapter loader.
type AdapterLoader interface {
	Load(ctx context.Context, version lora.Version) (worker.Adapter, error)
	Pin(replica string, engineNames []string)
}

// AgentLink is one agent's end of the fleet. It implements agent.Uplink.
type AgentLink struct {
	conn *Conn

	// Serve sets these before the agent runs.
	agent     Agent
	loader    AdapterLoader
	reports   string // the subject
	snapshots semaphore
	loads     semaphore
}

// NewAgentLink returns a link that must Serve before its agent runs.
func NewAgentLink(conn *Conn) *AgentLink {
	return &AgentLink{conn: conn, snapshots: make(semaphore, 16), loads: make(semaphore, 4096)}
}

// Serve takes routers' orders for an agent until leave is called, which also says goodbye.
func (l *AgentLink) Serve(agent Agent, loader AdapterLoader) (leave func(), err error) {
	c := l.conn
	l.agent, l.loader, l.reports = agent, loader, c.idSubject("report", agent.Instance())
	ctx, cancel := context.WithCancel(context.Background())
	obey := func(order *fleetpb.Order, replyTo string) { l.obey(ctx, order, replyTo) }
	own, err1 := subscribe(c, c.idSubject("agent", agent.Instance()), obey)
	shared, err2 := subscribe(c, c.idSubject("worker", agent.ID()), obey)
	rollCall, err3 := subscribe(c, c.subject("rollcall"), func(*emptypb.Empty, string) { agent.Notify() })
	stopNotifying := c.onConnect(agent.Notify)
	leave = func() {
		cancel()
		for _, stop := range []func(){stopNotifying, own, shared, rollCall} {
			stop()
		}
		c.SayGoodbye(agent.ID(), agent.Instance())
	}
	if err := errors.Join(err1, err2, err3); err != nil {
		leave()
		return nil, err
	}
	return leave, nil
}

// SayGoodbye tells every router that an agent has stopped. A router may say it for one that died.
func (c *Conn) SayGoodbye(workerID, agent string) {
	goodbye := &fleetpb.Goodbye{Worker: workerID, Agent: agent}
	c.report(c.idSubject("report", agent), &fleetpb.Report{Kind: &fleetpb.Report_Goodbye{Goodbye: goodbye}})
}

// PublishStatus implements agent.Uplink.
func (l *AgentLink) PublishStatus(status worker.Status) {
	l.conn.report(l.reports, statusReport(&status))
}

// PublishWaiting implements agent.Uplink.
func (l *AgentLink) PublishWaiting(w worker.Waiting) {
	waiting := &fleetpb.Waiting{Worker: w.ID, Agent: w.Agent, Url: w.URL, Model: w.Model, Cause: validText(w.Cause), InRouter: w.InRouter}
	l.conn.report(l.reports, &fleetpb.Report{Kind: &fleetpb.Report_Waiting{Waiting: waiting}})
}

// PublishUpdate implements agent.Uplink.
func (l *AgentLink) PublishUpdate(u index.Update) {
	l.conn.report(l.reports, &fleetpb.Report{Kind: &fleetpb.Report_Update{Update: &fleetpb.Update{
		Worker: u.Worker, Agent: l.agent.Instance(), Rank: uint32(u.Rank), Epoch: u.Epoch, Sequence: u.Sequence,
		Changes: encodeChanges(u.Changes),
	}}})
}

// MaxUpdateKeys implements agent.Uplink.
func (l *AgentLink) MaxUpdateKeys() int { return l.conn.maxKeys() }

func (l *AgentLink) obey(ctx context.Context, order *fleetpb.Order, replyTo string) {
	defer l.conn.exitOnPanic()
	switch kind := order.Kind.(type) {
	case *fleetpb.Order_Snapshot:
		if replyTo != "" && !l.snapshots.start(l.conn, func() { l.sendSnapshot(int(kind.Snapshot.Rank), replyTo) }) {
			l.conn.publish(replyTo, &fleetpb.SnapshotChunk{Error: errBusy.Message})
		}
	case *fleetpb.Order_Load:
		if replyTo != "" && !l.loads.start(l.conn, func() { l.conn.publish(replyTo, l.load(ctx, kind.Load)) }) {
			l.conn.publish(replyTo, &fleetpb.LoadReply{Refusal: encodeRefusal(errBusy)})
		}
	case *fleetpb.Order_Pins:
		l.loader.Pin(kind.Pins.Replica, kind.Pins.EngineNames)
	case *fleetpb.Order_Hint:
		l.agent.Hint(worker.ScopeHint{Seed: kind.Hint.Seed, AdapterID: kind.Hint.AdapterId, SaltIDs: kind.Hint.SaltIds, Root: kind.Hint.Root})
	case *fleetpb.Order_Distrust:
		l.agent.Distrust(int(kind.Distrust.Rank), kind.Distrust.KnowsWindows)
	}
}

func (l *AgentLink) load(ctx context.Context, order *fleetpb.LoadOrder) *fleetpb.LoadReply {
	var version lora.Version
	if err := json.Unmarshal(order.Version, &version); err != nil {
		return &fleetpb.LoadReply{Refusal: encodeRefusal(apierror.New(apierror.UpstreamFailed, "", "the agent cannot read the adapter's version: %v", err))}
	}
	adapter, err := l.loader.Load(ctx, version)
	return &fleetpb.LoadReply{Adapter: encodeAdapter(adapter), Refusal: encodeRefusal(err)}
}
