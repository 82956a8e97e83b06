package rpc

import (
	"context"
	"sync"
	"time"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/explain"
)

// peerTimeout keeps a replica that has hung from holding up an answer that the others can give.
const peerTimeout = 3 * time.Second

// askedPeers is none for a call that a peer has forwarded.
func (s *Service) askedPeers(ctx context.Context) []string {
	if ctx.Value(forwardedKey{}) != nil {
		return nil
	}
	return s.Router.Peers()
}

// ExplainRequest implements pb.RouterServer.
func (s *Service) ExplainRequest(ctx context.Context, in *pb.ExplainRequestRequest) (*pb.ExplainRequestResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, peerTimeout)
	defer cancel()
	// A client may choose the id, or send one of ours again, so any replica may have it.
	replicas := s.askedPeers(ctx)
	type answer struct {
		found *pb.ExplainRequestResponse
		err   error
	}
	answers := make(chan answer, 1+len(replicas))
	go func() { answers <- answer{found: s.History.Explain(ctx, in.RequestId)} }()
	for _, replica := range replicas {
		go func() {
			out := &pb.ExplainRequestResponse{}
			forwarded, err := s.forward(ctx, replica, pb.Router_ExplainRequest_FullMethodName, in, out)
			if !forwarded || err != nil {
				out = nil
			}
			answers <- answer{out, err}
		}()
	}
	var failure error
	for range cap(answers) {
		switch a := <-answers; {
		case a.found != nil:
			return a.found, nil
		case a.err != nil && apierror.From(a.err).Kind != apierror.NotFound:
			failure = a.err
		}
	}
	if failure != nil {
		return nil, apierror.New(apierror.Unavailable, "replica_unreachable",
			"request %.200q is unknown here, and another replica that may have served it does not answer", in.RequestId)
	}
	return nil, apierror.New(apierror.NotFound, "request_not_found",
		"request %.200q is unknown; give the x-request-id or trace id of a response that has ended, among a replica's last %d", in.RequestId, explain.RequestsKept)
}

// SummarizeMisses implements pb.RouterServer.
func (s *Service) SummarizeMisses(ctx context.Context, in *pb.SummarizeMissesRequest) (*pb.SummarizeMissesResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, peerTimeout)
	defer cancel()
	summaries := []*pb.SummarizeMissesResponse{s.History.Summary(time.Now())}
	var asking sync.WaitGroup
	for _, replica := range s.askedPeers(ctx) {
		out := &pb.SummarizeMissesResponse{}
		summaries = append(summaries, out)
		asking.Go(func() {
			if forwarded, err := s.forward(ctx, replica, pb.Router_SummarizeMisses_FullMethodName, in, out); !forwarded || err != nil {
				out.Reset()
				out.MissingReplicas = 1
			}
		})
	}
	asking.Wait()
	return explain.Merge(summaries...), nil
}
