package rpc

import (
	"context"
	"errors"

	"google.golang.org/protobuf/proto"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/router"
)

// Replicas reaches the other routers of the fleet.
type Replicas interface {
	// Call has a replica Answer an RPC. found is false if no such replica runs.
	Call(ctx context.Context, replica, method string, request []byte) (response []byte, found bool, err error)
}

type forwardedKey struct{}

// forwardToMaker passes a call to the replica that made an id. If that is this one,
// or one that has gone and taken its state with it, the call is left to the caller.
func (s *Service) forwardToMaker(ctx context.Context, id, method string, in, out proto.Message) (forwarded bool, err error) {
	return s.forward(ctx, router.ReplicaOf(id), method, in, out)
}

func (s *Service) forward(ctx context.Context, replica, method string, in, out proto.Message) (forwarded bool, err error) {
	if replica == "" || replica == s.Router.Replica() || ctx.Value(forwardedKey{}) != nil {
		return false, nil
	}
	request, err := proto.Marshal(in)
	if err != nil {
		return true, apierror.Invalid("", "%v", err)
	}
	response, found, err := s.Replicas.Call(ctx, replica, method, request)
	if _, explained := errors.AsType[*apierror.Error](err); err != nil && !explained {
		err = apierror.New(apierror.Unavailable, "replica_unreachable", "the replica that made this id cannot be reached: %v", err)
	}
	if !found || err != nil {
		return found, err
	}
	return true, proto.Unmarshal(response, out)
}

// forwardable lists what other replicas may ask. They have checked the caller's token themselves.
var forwardable = map[string]bool{
	pb.Router_PrefillDone_FullMethodName: true,
	pb.Router_Renew_FullMethodName:       true,
	pb.Router_Release_FullMethodName:     true,

	pb.Router_ExplainRequest_FullMethodName:  true,
	pb.Router_SummarizeMisses_FullMethodName: true,
	pb.Router_ListSides_FullMethodName:       true,
}

// Answer runs an RPC that another replica forwarded.
func (s *Service) Answer(ctx context.Context, method string, request []byte) ([]byte, error) {
	if !forwardable[method] {
		return nil, apierror.New(apierror.Unimplemented, "not_forwardable", "this replica does not answer %.100q for another", method)
	}
	decode := func(in any) error { return proto.Unmarshal(request, in.(proto.Message)) }
	out, err := handlers[method](s, context.WithValue(ctx, forwardedKey{}, true), decode, nil)
	if err != nil {
		return nil, err
	}
	return proto.Marshal(out.(proto.Message))
}
