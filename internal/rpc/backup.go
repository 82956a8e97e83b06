package rpc

import (
	"context"
	"encoding/json"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/lora"
)

// BackUpRegistry implements pb.RouterServer.
func (s *adapterCalls) BackUpRegistry(ctx context.Context, _ *pb.BackUpRegistryRequest) (*pb.BackUpRegistryResponse, error) {
	records, err := s.Backups.Take(ctx)
	if err != nil {
		return nil, err
	}
	out := &pb.BackUpRegistryResponse{}
	for _, record := range records {
		text, err := json.Marshal(record)
		if err != nil {
			return nil, err
		}
		out.Records = append(out.Records, string(text))
	}
	return out, nil
}

// RestoreRegistry implements pb.RouterServer.
func (s *adapterCalls) RestoreRegistry(ctx context.Context, in *pb.RestoreRegistryRequest) (*pb.RestoreRegistryResponse, error) {
	out := &pb.RestoreRegistryResponse{}
	for i, text := range in.Records {
		var record lora.Record
		if err := json.Unmarshal([]byte(text), &record); err != nil {
			return nil, apierror.Invalid("records", "record %d is not from a backup: %v", i, err)
		}
		changed, err := s.Backups.Restore(ctx, record)
		if err != nil {
			return nil, err
		}
		if changed {
			out.Changed = append(out.Changed, record.Name)
		}
	}
	if !in.More {
		s.Restored()
	}
	return out, nil
}
