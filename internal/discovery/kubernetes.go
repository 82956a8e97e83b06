package discovery

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

const (
	// Each watch ends after watchTime, and a new list follows. That bounds how long a dead connection can hide a change.
	watchTime     = time.Minute
	apiTimeout    = 15 * time.Second
	apiPause      = time.Second
	maxReplyBytes = 64 << 20
)

var serviceAddress = regexp.MustCompile(`^([a-z0-9][-a-z0-9]*)/([a-z0-9][-a-z0-9]*)(?::([-a-z0-9]+))?$`)

// service follows the EndpointSlices of one Service.
type service struct {
	namespace, name string
	port            string // a name or a number; may be empty
	specs           template
	client          *http.Client
	server          *url.URL
}

func openKubernetes(address, keys string) (_ func(context.Context, report), err error) {
	parts := serviceAddress.FindStringSubmatch(address)
	if parts == nil {
		return nil, errors.New("write k8s://NAMESPACE/SERVICE, and :PORT after it if the Service has several")
	}
	s := &service{namespace: parts[1], name: parts[2], port: parts[3]}
	if s.specs, err = parseTemplate(keys, nil); err != nil {
		return nil, err
	}
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.MigrationRules = nil // they would write to the user's home
	config, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{}).ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, errors.New("there are no credentials for Kubernetes; in a pod, mount the service account's token, and elsewhere set KUBECONFIG")
	}
	if err != nil {
		return nil, err
	}
	config.UserAgent = "kvrouter"
	if s.server, _, err = rest.DefaultServerUrlFor(config); err != nil {
		return nil, err
	}
	s.client, err = rest.HTTPClientFor(config)
	return s.follow, err
}

func (s *service) follow(ctx context.Context, report report) {
	repeat(ctx, apiPause, func() {
		if err := s.listAndWatch(ctx, report); err != nil {
			report(nil, err)
		}
	})
}

func (s *service) listAndWatch(ctx context.Context, report report) error {
	byName, version, err := s.list(ctx)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, watchTime+apiTimeout)
	defer cancel()
	body, err := s.get(ctx, url.Values{"watch": {"1"}, "resourceVersion": {version}, "timeoutSeconds": {strconv.Itoa(int(watchTime.Seconds()))}})
	if err != nil {
		return err
	}
	defer body.Close()
	for events := json.NewDecoder(io.LimitReader(body, maxReplyBytes)); ; {
		report(s.merge(byName))
		var event struct {
			Type   string
			Object endpointSlice
		}
		err := events.Decode(&event)
		switch {
		case err == nil && (event.Type == "ADDED" || event.Type == "MODIFIED"):
			byName[event.Object.Metadata.Name] = event.Object
		case err == nil && event.Type == "DELETED":
			delete(byName, event.Object.Metadata.Name)
		default:
			return nil // watches end and versions expire as a matter of course, and the next list tells if more is wrong
		}
	}
}

func (s *service) list(ctx context.Context) (byName map[string]endpointSlice, version string, _ error) {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	body, err := s.get(ctx, url.Values{})
	if err != nil {
		return nil, "", err
	}
	defer body.Close()
	var list struct {
		Metadata struct{ ResourceVersion string }
		Items    []endpointSlice
	}
	if err := json.NewDecoder(io.LimitReader(body, maxReplyBytes)).Decode(&list); err != nil {
		return nil, "", fmt.Errorf("the API server's list cannot be read: %w", err)
	}
	byName = map[string]endpointSlice{}
	for _, slice := range list.Items {
		byName[slice.Metadata.Name] = slice
	}
	return byName, list.Metadata.ResourceVersion, nil
}

func (s *service) get(ctx context.Context, query url.Values) (io.ReadCloser, error) {
	target := s.server.JoinPath("apis/discovery.k8s.io/v1/namespaces", s.namespace, "endpointslices")
	query.Set("labelSelector", "kubernetes.io/service-name="+s.name)
	target.RawQuery = query.Encode()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, target.String(), nil)
	if err != nil {
		return nil, err
	}
	response, err := s.client.Do(request)
	if err != nil {
		return nil, fmt.Errorf("the API server does not answer: %w", errors.Unwrap(err))
	}
	if response.StatusCode == http.StatusOK {
		return response.Body, nil
	}
	defer response.Body.Close()
	var refusal struct{ Message string }
	_ = json.NewDecoder(io.LimitReader(response.Body, 1<<16)).Decode(&refusal) // the status is enough
	err = fmt.Errorf("the API server answers %s: %.500s", response.Status, refusal.Message)
	if response.StatusCode == http.StatusForbidden {
		err = fmt.Errorf("%w; the router needs a Role to list and watch endpointslices in %s", err, s.namespace)
	}
	return nil, err
}
