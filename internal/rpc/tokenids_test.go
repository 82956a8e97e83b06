package rpc

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/protobuf/proto"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
)

// decodeAsGateway returns the message, or the text of the error that the caller would get.
func decodeAsGateway(m runtime.Marshaler, body io.Reader, into proto.Message) (proto.Message, string) {
	decoder := m.NewDecoder(body)
	if err := decoder.Decode(into); err != nil {
		return nil, err.Error()
	}
	token, err := decoder.(interface{ Token() (json.Token, error) }).Token()
	return into, fmt.Sprint("then ", token, err)
}

func FuzzShortCutReadsAsProtojsonDoes(f *testing.F) {
	for _, list := range []string{
		"1,2,3", "1, 22, 333", "0", "", " ", "1,", ",1", "1,,2", "1 2", "1 ,2", "1,  2", "01", "00", "-1", "-0", "1.0", "1e2", `"7"`, "null", "[1]",
		"4294967295", "4294967296", "18446744073709551617", "1234567,12345678,123456789,5", "12345678x,1111111", "1,2,3,4,5,06,7,8,9,10", "1:2,3/4,5,6,7",
		"7,86,975,8642,97531,864209,9999999,1", "1\xff2,3333333", "\xb1,2222222", "12\xba,3333333",
	} {
		f.Add(`{"model":"m","token_ids":[` + list + `],"cache_salt":"s"}`)
	}
	for _, body := range []string{
		``, `{"token_ids": [1]}`, `{"token_ids" : [1]}`, `{"tokenIds":[1]}`, `{"token_ids":null}`, `{"token_ids":[1`, `{"token_ids":[1]`,
		`{"token_ids":[1],"token_ids":[2]}`, `{"tokenIds":[1],"token_ids":[2]}`, `{"token_ids":[1],"tokenIds":[]}`, `{"token_ids":[1],"ttl_seconds":5}`,
		`{"token_ids":[1]} {}`, `{"model":"m"} "token_ids":[1]`, `{"a\"token_ids":[1]}`, `{"prompt":"\"token_ids\":[1]"}`, `{"prompt":"\"token_ids":[1]}`,
		`{"model":"m","token_ids":[1]}`, `{"model": "m", "token_ids": [1]}`, `{"model":"","token_ids":[1]}`, `{"model":"\u006d","token_ids":[1]}`,
		`{"model":"m","tenant":"t","token_ids":[1]}`, `{"model":","token_ids":[1]}`, `{"model":"m","token_ids":[01]}`,
		`{"model":{"token_ids":[1]}}`, `[{"token_ids":[1]}]`, `{"token_ids":[1],"salt":"s"}`, `{"worker_ids":["a"],"token_ids":[x]}`, "{\"model\":\"\xff\",\"token_ids\":[1]}",
	} {
		f.Add(body)
	}
	f.Fuzz(func(t *testing.T, body string) {
		for _, empty := range []proto.Message{&pb.QueryRequest{}, &pb.ReserveRequest{}, &pb.ReleaseRequest{}} {
			want, wantText := decodeAsGateway(&runtime.JSONPb{}, strings.NewReader(body), proto.Clone(empty))
			got, gotText := decodeAsGateway(restJSON, heldBody{bytes.NewBufferString(body)}, proto.Clone(empty))
			if gotText != wantText || !proto.Equal(got, want) {
				t.Errorf("%q as %T: got %v, %s; want %v, %s", body, empty, got, gotText, want, wantText)
			}
		}
	})
}

func TestListsFromGoAndPythonTakeTheShortCut(t *testing.T) {
	for _, body := range []string{`{"model":"m","token_ids":[0,17,151643,9999999]}`, `{"token_ids": [0, 17, 151643, 9999999], "model": "m"}`} {
		var in pb.QueryRequest
		if !decodePlain([]byte(body), &in, &in.TokenIds) || in.Model != "m" || !slices.Equal(in.TokenIds, []uint32{0, 17, 151643, 9999999}) {
			t.Errorf("%s gave %v", body, &in)
		}
	}
}

func BenchmarkDecodeQuery(b *testing.B) {
	random := rand.New(rand.NewPCG(1, 1))
	bodies := make([][]byte, 64) // too many for the processor to learn their numbers' lengths
	for i := range bodies {
		ids := make([]uint32, 1000)
		for j := range ids {
			ids[j] = random.Uint32N(2 << (4 + random.IntN(13)))
		}
		bodies[i], _ = json.Marshal(map[string]any{"model": "Qwen/Qwen3-8B", "token_ids": ids})
	}
	for i := 0; b.Loop(); i++ {
		if in := new(pb.QueryRequest); !decodePlain(bodies[i%len(bodies)], in, &in.TokenIds) {
			b.Fatal("the short cut was not taken")
		}
	}
}
