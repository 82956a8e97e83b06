package rpc

import (
	"bytes"
	"encoding/json"
	"math"
	"testing"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/protobuf/encoding/protojson"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
)

// A field that is added to the answer fails this, since protojson writes zero values too.
func FuzzAnAnswerIsWrittenAsProtojsonWritesIt(f *testing.F) {
	for _, text := range []string{"", "http://a:1/<&>", `"`, `\`, "\n", "\x7f", "é", "\xff"} {
		f.Add(text, 0.125, uint32(7), uint8(2))
	}
	for i, number := range []float64{0, math.Copysign(0, -1), -1.5, 1e-6, 9e-7, 1.0 / 3, 1<<53 - 1, 1 << 53, 1e21, math.Inf(1), math.NaN()} {
		f.Add("a", number, uint32(math.MaxUint32), uint8(i))
	}
	gateway := &runtime.JSONPb{MarshalOptions: protojson.MarshalOptions{UseProtoNames: true, EmitUnpopulated: true}}
	f.Fuzz(func(t *testing.T, text string, number float64, count uint32, candidates uint8) {
		answer := &pb.QueryResponse{
			Worker:       &pb.WorkerAddress{Id: "id" + text, InstanceId: number, Url: "url" + text, DpRank: count / 2},
			PromptTokens: count, CachedTokens: count / 3, EngineModel: "model" + text, CacheSalt: text,
		}
		for i := range candidates {
			answer.Candidates = append(answer.Candidates, &pb.Candidate{Worker: answer.Worker, CachedTokens: uint32(i), Cost: number * float64(i+2)})
		}
		for _, answer := range []*pb.QueryResponse{answer, {}} {
			var compact [2]bytes.Buffer
			for i, m := range []runtime.Marshaler{promptJSON{gateway}, gateway} {
				if data, err := m.Marshal(answer); err == nil && json.Compact(&compact[i], data) != nil {
					t.Errorf("%s is not JSON", data)
				}
			}
			if got, want := compact[0].String(), compact[1].String(); got != want {
				t.Errorf("got  %s\nwant %s", got, want)
			}
		}
	})
}
