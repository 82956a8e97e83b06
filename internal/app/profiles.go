package app

import (
	"net/http"
	"net/http/pprof"
	"strconv"
)

const maxProfileSeconds = 300

// profiles serves Go's profiles under /debug/pprof/. It leaves out the command line, which may hold a password for NATS.
func profiles() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /debug/pprof/", pprof.Index)
	mux.HandleFunc("GET /debug/pprof/profile", pprof.Profile)
	mux.HandleFunc("GET /debug/pprof/trace", pprof.Trace)
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if seconds, _ := strconv.ParseFloat(request.URL.Query().Get("seconds"), 64); seconds > maxProfileSeconds {
			http.Error(w, "seconds must be at most "+strconv.Itoa(maxProfileSeconds), http.StatusBadRequest)
			return
		}
		mux.ServeHTTP(w, request)
	})
}
