package rpc

import (
	"context"
	"net/http"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
)

const queryPath = "/v1/router/query"

// servePlainQuery answers the call that a scheduler makes for every request, without the gateway,
// which would take longer than the routing. It reports false, having done nothing, for any other.
func (s *Service) servePlainQuery(w http.ResponseWriter, r *http.Request, body []byte) bool {
	in := new(pb.QueryRequest)
	if r.Method != http.MethodPost || r.RequestURI != queryPath || r.Header["Grpc-Timeout"] != nil || !decodePlain(body, in, &in.TokenIds) {
		return false
	}
	out, err := s.guard(r.Context(), r.Header.Get("Authorization"), pb.Router_Query_FullMethodName, in,
		func(ctx context.Context, _ any) (any, error) { return s.Query(ctx, in) })
	var answer []byte
	if err == nil {
		answer, err = restJSON.Marshal(out)
	}
	if err != nil {
		writeError(w, err)
		return true
	}
	writeJSON(w, http.StatusOK, answer)
	return true
}
