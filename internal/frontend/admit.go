package frontend

import "github.com/kvrouter/kvrouter/internal/openai"

func (x *exchange) serveInference() error {
	leave, err := x.tenant.Enter()
	if err != nil {
		return err
	}
	defer leave()
	data, err := x.server.Limits.body().Read(x.client, x.controller, &x.share, nil)
	if err != nil {
		return err
	}
	if x.body, err = openai.Parse(x.record.Endpoint, data); err != nil {
		return err
	}
	request, err := x.routerRequest()
	if err != nil {
		return err
	}
	if x.body.QueryOnly {
		return x.answerQuery(request)
	}
	reservation, err := x.server.Router.Route(x.client.Context(), request)
	if err != nil {
		return err
	}
	return x.relay(reservation)
}
