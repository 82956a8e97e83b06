package rpc

import (
	"context"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
)

// ListSides implements pb.RouterServer.
func (s *Service) ListSides(ctx context.Context, in *pb.ListSidesRequest) (*pb.ListSidesResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, peerTimeout)
	defer cancel()
	out := &pb.ListSidesResponse{}
	for _, row := range s.Router.Sides.Totals() {
		out.Sides = append(out.Sides, &pb.ReplicaSide{
			Replica: s.Router.Replica(), Name: row.Name, Side: row.Side.Side, Since: timestamppb.New(row.Since),
			Totals: &pb.SideTotals{
				Requests: float64(row.Requests), Errors: float64(row.Errors), DurationSecondsSum: row.DurationSeconds,
				FirstTokenSecondsSum: row.FirstTokenSeconds, FirstTokens: float64(row.FirstTokens),
			},
		})
	}
	replicas := s.askedPeers(ctx)
	answers := make([]pb.ListSidesResponse, len(replicas))
	var asking sync.WaitGroup
	for i, replica := range replicas {
		asking.Go(func() { _, _ = s.forward(ctx, replica, pb.Router_ListSides_FullMethodName, in, &answers[i]) }) // the rest still compare
	}
	asking.Wait()
	for i := range answers {
		out.Sides = append(out.Sides, answers[i].Sides...)
	}
	return out, nil
}

// sideTotals returns a function that sums a side's figures over the replicas. They are asked at its first call.
func (s *adapterCalls) sideTotals(ctx context.Context) func(name, side string, since time.Time) *pb.SideTotals {
	ask := sync.OnceValues(func() (*pb.ListSidesResponse, error) { return s.listSides(ctx, &pb.ListSidesRequest{}) })
	return func(name, side string, since time.Time) *pb.SideTotals {
		all, _ := ask() // it does not fail
		sum := &pb.SideTotals{}
		for _, row := range all.Sides {
			if row.Name == name && row.Side == side && row.Since.AsTime().Equal(since) {
				sum.Requests += row.Totals.GetRequests()
				sum.Errors += row.Totals.GetErrors()
				sum.DurationSecondsSum += row.Totals.GetDurationSecondsSum()
				sum.FirstTokenSecondsSum += row.Totals.GetFirstTokenSecondsSum()
				sum.FirstTokens += row.Totals.GetFirstTokens()
			}
		}
		return sum
	}
}
