package frontend

import (
	"maps"
	"net/http"
	"sync"
	"time"
)

// keepalive sends comments while a stream waits for its first token, for load balancers that end a silent connection.
// It writes from a timer, so the handler stops it before it touches the response. The zero value is stopped.
type keepalive struct {
	mu    sync.Mutex
	timer *time.Timer
}

func (x *exchange) startKeepalive() {
	k, interval := &x.keepalive, x.server.StreamKeepalive
	// A gateway can pass nothing on before a worker has answered.
	if interval <= 0 || x.call.HasBegun() || x.via != nil {
		return
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	limits := http.Header{} // read here, since the call belongs to the handler's goroutine
	x.call.SetRateLimitHeaders(limits)
	var timer *time.Timer
	timer = time.AfterFunc(interval, func() {
		k.mu.Lock()
		defer k.mu.Unlock()
		if k.timer != timer {
			return
		}
		if x.status == 0 { // no worker is named, since it may yet be any
			header := x.writer.Header()
			header.Set("Content-Type", "text/event-stream")
			header.Set("X-Accel-Buffering", "no")
			maps.Copy(header, limits)
			x.status = http.StatusOK
			x.writer.WriteHeader(x.status)
		}
		if x.write([]byte(": keepalive\n\n")) == nil && x.flush() == nil {
			timer.Reset(interval)
		}
	})
	k.timer = timer
}

// stop returns once no comment is being written.
func (k *keepalive) stop() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.timer != nil {
		k.timer.Stop()
		k.timer = nil
	}
}
