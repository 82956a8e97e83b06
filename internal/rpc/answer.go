package rpc

import (
	"math"
	"slices"
	"strconv"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
)

// Marshal writes a query's answer by hand, unless it is split, or something in it needs an escape or an exponent.
func (m promptJSON) Marshal(v any) ([]byte, error) {
	if answer, ok := v.(*pb.QueryResponse); ok && answer.Prefill == nil {
		w := plainWriter{out: make([]byte, 0, 256+160*len(answer.Candidates))}
		w.answer(answer)
		if !w.unusual {
			return w.out, nil
		}
	}
	return m.JSONPb.Marshal(v)
}

// plainWriter's methods each write some literal JSON, and then a value.
type plainWriter struct {
	out     []byte
	unusual bool
}

func (w *plainWriter) answer(a *pb.QueryResponse) {
	w.address(`{"worker":`, a.Worker)
	w.number(`,"prompt_tokens":`, float64(a.PromptTokens))
	w.number(`,"cached_tokens":`, float64(a.CachedTokens))
	w.text(`,"engine_model":`, a.EngineModel)
	w.text(`,"cache_salt":`, a.CacheSalt)
	w.out = append(w.out, `,"candidates":[`...)
	for i, c := range a.Candidates {
		if i > 0 {
			w.out = append(w.out, ',')
		}
		w.address(`{"worker":`, c.Worker)
		w.number(`,"cached_tokens":`, float64(c.CachedTokens))
		w.number(`,"cost":`, c.Cost)
		w.out = append(w.out, '}')
	}
	w.out = append(w.out, "]}"...)
}

func (w *plainWriter) address(before string, a *pb.WorkerAddress) {
	w.out, w.unusual = append(w.out, before...), w.unusual || a == nil
	w.text(`{"id":`, a.GetId())
	w.number(`,"instance_id":`, a.GetInstanceId())
	w.text(`,"url":`, a.GetUrl())
	w.number(`,"dp_rank":`, float64(a.GetDpRank()))
	w.out = append(w.out, '}')
}

func (w *plainWriter) text(before, text string) {
	w.unusual = w.unusual || slices.ContainsFunc([]byte(text), mayNeedEscape)
	w.out = append(append(append(append(w.out, before...), '"'), text...), '"')
}

func (w *plainWriter) number(before string, n float64) {
	w.out = append(w.out, before...)
	switch {
	case math.Signbit(n) || !(n < 1<<53):
		w.unusual = true
	case n == math.Trunc(n):
		w.out = strconv.AppendInt(w.out, int64(n), 10)
	default:
		w.out, w.unusual = strconv.AppendFloat(w.out, n, 'f', -1, 64), w.unusual || n < 1e-6
	}
}

// mayNeedEscape reports a byte that is not plain ASCII, or that JSON escapes.
func mayNeedEscape(c byte) bool { return c < ' ' || c > '~' || c == '"' || c == '\\' }
