package app

import (
	"context"
	"errors"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/extproc"
)

// PickerOptions are the flags of the endpoint picker.
type PickerOptions struct {
	ExtProc           string `group:"Gateway" placeholder:"ADDR" help:"Address for a gateway, to which the router is the endpoint picker. By default none."`
	ExtProcSelfSigned bool   `group:"Gateway" help:"Serve --ext-proc with TLS and a certificate made at start, unless --tls-cert gives one."`
	ExtProcClientCA   string `group:"Gateway" name:"ext-proc-client-ca" placeholder:"FILE" help:"Admit to --ext-proc only a gateway whose certificate one of these authorities has signed."`
}

func (r *Router) startPicker() error {
	o := &r.options
	if o.ExtProc == "" {
		if o.ExtProcSelfSigned || o.ExtProcClientCA != "" {
			return errors.New("--ext-proc-self-signed and --ext-proc-client-ca need --ext-proc")
		}
		return nil
	}
	// Unlike the admin port it is not refused: many gateways can show no certificate, and a network policy guards it instead.
	if isExposed(o.ExtProc) && o.ExtProcClientCA == "" {
		r.log.Warn("--ext-proc is not on loopback, and anyone who reaches it could get the workers' key and tenants' salts; "+
			"set --ext-proc-client-ca, or make sure that the network admits only the gateway", zap.String("address", o.ExtProc))
	}
	listener, err := r.listen("ext-proc", o.ExtProc)
	if err != nil {
		return err
	}
	config := extproc.Config{
		Handler: r.Frontend, Authorize: r.engines.authorize, TLS: r.tls, BodyBytes: int64(o.MaxBodyBytes), Patience: o.SlowClientTimeout,
	}
	if config.TLS == nil && o.ExtProcSelfSigned {
		if config.TLS, err = access.SelfSignedTLS(); err != nil {
			return flagError("ext-proc-self-signed", err)
		}
	}
	if config.TLS, err = access.RequireClientCertificates(config.TLS, o.ExtProcClientCA); err != nil {
		return flagError("ext-proc-client-ca", err)
	}
	r.picker, r.PickerAddress = extproc.New(config), listener.Addr().String()
	r.serve(func() error { return r.picker.Serve(listener) }, r.picker.Stop)
	r.run(func(ctx context.Context) {
		select {
		case <-r.Core.Started():
			r.picker.SetReady()
		case <-ctx.Done():
		}
	})
	return nil
}

// finishRequests closes both doors for clients, and waits for their open requests.
func (r *Router) finishRequests(ctx context.Context) error {
	var doors errgroup.Group
	doors.Go(func() error { return r.clientServer.Shutdown(ctx) })
	if r.picker != nil {
		doors.Go(func() error { return r.picker.Shutdown(ctx) })
	}
	return doors.Wait()
}
