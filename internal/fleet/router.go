package fleet

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/nats-io/nats.go"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/fleet/fleetpb"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/router/peers"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const callTimeout = 5 * time.Second

// RouterLink is one router's end of the fleet. It implements router.Fleet.
type RouterLink struct {
	conn    *Conn
	replica string
	twins   Twins // may be nil
}

// Twins is a router's own agents, which must hear of their workers' others.
type Twins interface {
	HearTwin(*worker.Status)
	TwinLeft(workerID, agent string)
}

var _ router.Fleet = (*RouterLink)(nil)

// NewRouterLink returns a link that hears nothing until Serve.
func NewRouterLink(conn *Conn, replica string) *RouterLink {
	return &RouterLink{conn: conn, replica: replica}
}

// Tell has every agent's status and goodbye passed on. Call it before Serve.
func (l *RouterLink) Tell(twins Twins) { l.twins = twins }

// Answerer answers an RPC that another replica forwards.
type Answerer func(ctx context.Context, method string, request []byte) ([]byte, error)

// Serve feeds a router with what agents and other replicas say, until the connection closes.
func (l *RouterLink) Serve(r *router.Router, answer Answerer) error {
	c, calls := l.conn, make(semaphore, 1024)
	deliver := func(report *fleetpb.Report) { l.deliverReport(r, report) }
	if embedded := c.config.Embedded; embedded != nil && embedded.Address() == "" {
		c.soleRouter.Store(&deliver)
	}
	_, err1 := subscribe(c, c.subject("report", "*"), func(report *fleetpb.Report, _ string) { deliver(report) })
	_, err2 := subscribe(c, c.subject("gossip"), func(gossip *fleetpb.Gossip, _ string) { l.deliverGossip(r, gossip) })
	_, err3 := subscribe(c, c.idSubject("replica", l.replica), func(call *fleetpb.Call, replyTo string) {
		if replyTo != "" && !calls.start(c, func() {
			ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
			defer cancel()
			response, err := answer(ctx, call.Method, call.Request)
			c.publish(replyTo, &fleetpb.CallReply{Response: response, Refusal: encodeRefusal(err)})
		}) {
			c.publish(replyTo, &fleetpb.CallReply{Refusal: encodeRefusal(errBusy)})
		}
	})
	_, err4 := subscribe(c, c.subject("rollcall"), func(*emptypb.Empty, string) { r.Replicas.RollCall() })
	rollCall := func() { c.publish(c.subject("rollcall"), &emptypb.Empty{}) }
	c.onConnect(rollCall)
	rollCall()
	return errors.Join(err1, err2, err3, err4)
}

func (l *RouterLink) deliverReport(r *router.Router, report *fleetpb.Report) {
	switch kind := report.Kind.(type) {
	case *fleetpb.Report_Status:
		l.deliverStatus(r, decodeStatus(kind.Status))
	case *fleetpb.Report_LegStatus:
		l.deliverStatus(r, decodeStatus(kind.LegStatus))
	case *fleetpb.Report_Waiting:
		w := kind.Waiting
		r.Absent.Heartbeat(worker.Waiting{ID: w.Worker, URL: w.Url, Model: w.Model, Agent: w.Agent, Cause: w.Cause, InRouter: w.InRouter})
	case *fleetpb.Report_Goodbye:
		r.Members.Goodbye(kind.Goodbye.Worker, kind.Goodbye.Agent)
		if l.twins != nil {
			l.twins.TwinLeft(kind.Goodbye.Worker, kind.Goodbye.Agent)
		}
	case *fleetpb.Report_Update:
		u := kind.Update
		changes, err := appendChanges(make([]index.Change, 0, len(u.Changes.GetShapes())/shapeLength), u.Changes)
		if err != nil {
			l.conn.complain("an agent's update cannot be read, so it counts as lost", err)
			return
		}
		r.Members.Update(u.Agent, index.Update{
			RankID: index.RankID{Worker: u.Worker, Rank: int(u.Rank)}, Epoch: u.Epoch, Sequence: u.Sequence, Changes: changes,
		})
	}
}

func (l *RouterLink) deliverStatus(r *router.Router, status worker.Status) {
	r.Members.Heartbeat(status)
	if l.twins != nil {
		l.twins.HearTwin(&status)
	}
}

func (l *RouterLink) deliverGossip(r *router.Router, gossip *fleetpb.Gossip) {
	if gossip.Replica == l.replica {
		return
	}
	switch kind := gossip.Kind.(type) {
	case *fleetpb.Gossip_State:
		r.Replicas.ReceiveState(decodeState(gossip.Replica, kind.State))
	case *fleetpb.Gossip_Prediction:
		p := kind.Prediction
		r.Replicas.ReceivePrediction(index.RankID{Worker: p.Worker, Rank: int(p.Rank)}, asKeys(p.Keys), p.Guessed)
	case *fleetpb.Gossip_Sides:
		r.Sides.Receive(decodeSides(kind.Sides))
	case *fleetpb.Gossip_StoredResponse:
		stored := kind.StoredResponse
		r.Responses.Receive(stored.Key, router.StoredResponse{Worker: stored.Worker, Tokens: int(stored.Tokens), Preamble: stored.Preamble})
	}
}

// Connected implements router.Fleet.
func (l *RouterLink) Connected() bool { return l.conn.Connected() }

// LoadAdapter implements router.Fleet.
func (l *RouterLink) LoadAdapter(ctx context.Context, agent string, version lora.Version) (worker.Adapter, error) {
	encoded, err := json.Marshal(version)
	if err != nil {
		return worker.Adapter{}, err
	}
	var reply fleetpb.LoadReply
	order := &fleetpb.Order{Kind: &fleetpb.Order_Load{Load: &fleetpb.LoadOrder{Version: encoded}}}
	if err := l.conn.request(ctx, l.conn.idSubject("agent", agent), order, &reply); err != nil {
		return worker.Adapter{}, err
	}
	return decodeAdapter(reply.Adapter), decodeRefusal(reply.Refusal)
}

// Distrust implements router.Fleet.
func (l *RouterLink) Distrust(agent string, rank int) {
	distrust := &fleetpb.Distrust{Rank: uint32(rank), KnowsWindows: true}
	l.conn.publish(l.conn.idSubject("agent", agent), &fleetpb.Order{Kind: &fleetpb.Order_Distrust{Distrust: distrust}})
}

// Pin implements router.Fleet.
func (l *RouterLink) Pin(workerID string, engineNames []string) {
	pins := &fleetpb.Pins{Replica: l.replica, EngineNames: engineNames}
	l.conn.publish(l.conn.idSubject("worker", workerID), &fleetpb.Order{Kind: &fleetpb.Order_Pins{Pins: pins}})
}

// Hint implements router.Fleet.
func (l *RouterLink) Hint(workerID string, hint worker.ScopeHint) {
	encoded := &fleetpb.ScopeHint{Seed: hint.Seed, AdapterId: hint.AdapterID, SaltIds: hint.SaltIDs, Root: hint.Root}
	l.conn.publish(l.conn.idSubject("worker", workerID), &fleetpb.Order{Kind: &fleetpb.Order_Hint{Hint: encoded}})
}

// ShareState implements router.Fleet. Of a state too large for one message, it shares what matters most.
func (l *RouterLink) ShareState(state peers.State) {
	gossip := &fleetpb.Gossip{Replica: l.replica, Kind: &fleetpb.Gossip_State{State: encodeState(state)}}
	l.conn.publishOr(l.conn.subject("gossip"), gossip, func(limit int) proto.Message {
		shortenState(gossip.GetState(), limit-envelopeBytes)
		return gossip
	})
}

// SharePrediction implements router.Fleet. Of a prompt too long for one message, it shares the start.
func (l *RouterLink) SharePrediction(source index.RankID, keys []block.Key, guessed bool) {
	l.gossip(&fleetpb.Gossip{Kind: &fleetpb.Gossip_Prediction{Prediction: &fleetpb.Prediction{
		Worker: source.Worker, Rank: uint32(source.Rank), Keys: asNumbers(keys[:min(len(keys), l.conn.maxKeys())]), Guessed: guessed,
	}}})
}

// ShareStoredResponse implements router.Fleet.
func (l *RouterLink) ShareStoredResponse(key uint64, response router.StoredResponse) {
	stored := &fleetpb.StoredResponse{Key: key, Worker: response.Worker, Tokens: uint32(response.Tokens), Preamble: response.Preamble}
	l.gossip(&fleetpb.Gossip{Kind: &fleetpb.Gossip_StoredResponse{StoredResponse: stored}})
}

func (l *RouterLink) gossip(gossip *fleetpb.Gossip) {
	gossip.Replica = l.replica
	l.conn.publish(l.conn.subject("gossip"), gossip)
}

// Call has another replica answer an RPC. found is false if no such replica runs.
func (l *RouterLink) Call(ctx context.Context, replica, method string, request []byte) (response []byte, found bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var reply fleetpb.CallReply
	err = l.conn.request(ctx, l.conn.idSubject("replica", replica), &fleetpb.Call{Method: method, Request: request}, &reply)
	if errors.Is(err, nats.ErrNoResponders) {
		return nil, false, nil
	}
	if err != nil {
		return nil, true, err
	}
	return reply.Response, true, decodeRefusal(reply.Refusal)
}
